"""Launches the n-gram lookup and its mixing. They work token by token, so one build serves every kind of batch."""

from typing import Any

import torch
from torch import Tensor

from engine.plugin import Batch, Kernel, Spec
from engine_kernels.attention.layout import any_size
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.ngram import triton_kernels
from engine_kernels.tiles import ceil_div, next_power_of_two
from engine_ops.ngram.lookup import NgramLookupKernel, NgramLookupSpec, NgramLookupWeights
from engine_ops.ngram.mix import NgramMixKernel, NgramMixSpec, NgramMixWeights

_ELEMENTWISE_BLOCK = 2048
_LONG_ROW = 2048


def offer(spec: Spec, layout: None, chip: Chip) -> Kernel[Any] | None:
    if isinstance(spec, NgramLookupSpec):
        return NgramLookup(spec)
    return NgramMix(spec) if isinstance(spec, NgramMixSpec) else None


def _rows(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    """What a kernel needs to find a token's row."""
    return batch.positions, batch.cu_seqlens_q, batch.req_indices, batch.req_indices.shape[0]


def _remember(entries: Tensor, rings: Tensor, batch: Batch) -> None:
    """A launch of its own, because a long row's last entries replace those that its first tokens read."""
    _, ring_size, size = rings.shape
    block = min(next_power_of_two(size), _ELEMENTWISE_BLOCK)
    grid = (entries.shape[0], ceil_div(size, block))
    launch(triton_kernels.remember, grid, entries, rings, *_rows(batch), RING_SIZE=ring_size, SIZE=size, BLOCK=block)


class NgramLookup(NgramLookupKernel):
    name = "n-gram lookup"
    verifies = True
    captures_prefill = True

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return any_size(super().allocate(slots, device))

    def __call__(self, token_ids: Tensor, weights: NgramLookupWeights, states: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        out = token_ids.new_empty(token_ids.shape[0], spec.heads * spec.head_size, dtype=spec.dtype)
        launch(
            triton_kernels.look_up_ngrams,
            (token_ids.shape[0],),
            *(token_ids, states, weights.multipliers, weights.sizes, weights.offsets),
            *(weights.table.directory, weights.scale, out, *_rows(batch)),
            ORDER=spec.order,
            HEADS_PER_ORDER=spec.heads_per_order,
            HEAD_SIZE=spec.head_size,
            BOUNDARY=spec.boundary,
            RING_SIZE=spec.ring_size,
            BLOCK_HEADS=next_power_of_two(spec.heads),
            BLOCK_D=next_power_of_two(spec.head_size),
        )
        _remember(token_ids, states, batch)
        return out


class NgramMix(NgramMixKernel):
    name = "n-gram mix"
    verifies = True
    captures_prefill = True

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return any_size(super().allocate(slots, device))

    def __call__(
        self, streams: Tensor, projected: Tensor, weights: NgramMixWeights, states: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        tokens = streams.shape[0]
        gates = streams.new_empty(tokens, spec.streams, dtype=torch.float32)
        inputs = torch.empty_like(streams, dtype=spec.dtype)
        sizes = {"STREAMS": spec.streams, "HIDDEN_SIZE": spec.hidden_size}
        block = next_power_of_two(spec.hidden_size)
        launch(
            triton_kernels.gate_ngrams,
            (tokens, spec.streams),
            *(streams, projected, weights.score, weights.norm, gates, inputs),
            EPSILON=spec.norm.epsilon,
            BLOCK=block,
            num_warps=8 if block > _LONG_ROW else 4,
            **sizes,
        )
        block = min(block, _ELEMENTWISE_BLOCK // 2)
        launch(
            triton_kernels.add_ngrams,
            (tokens, spec.streams, ceil_div(spec.hidden_size, block)),
            *(streams, projected, gates, inputs, weights.convolution, states, *_rows(batch)),
            TAPS=spec.taps,
            DILATION=spec.dilation,
            RING_SIZE=spec.ring_size,
            BLOCK=block,
            **sizes,
        )
        _remember(inputs, states, batch)
        return streams
