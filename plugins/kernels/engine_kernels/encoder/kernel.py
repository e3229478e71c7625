"""Launches an encoder's kernels. Each has one compiled form, whatever the number of tokens."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from engine.plugin import Activation, Kernel, KVLayout, Refusal, Spec
from engine_kernels.attention.options import compiler_options
from engine_kernels.chip import Chip
from engine_kernels.encoder import triton_attention, triton_rows
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div, dot_size, next_power_of_two, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled
from engine_ops.encoder import (
    AddNormSpec,
    AddNormWeights,
    EncoderAttentionSpec,
    EncoderGeluSpec,
    EncoderPoolSpec,
    Sequences,
)

_TILE_HEAD_BYTES = 256  # a prefill tile is stated for heads of 128, in 16 bits
_ROPE_PAIRS = 1024  # in a program
_GELU_BLOCK = 1024
_POOL_ROWS, _POOL_COLUMNS = 32, 128
_ELEMENTS_PER_LANE = 16  # of a row that a norm holds


@dataclass(frozen=True)
class HeadShape:
    """The attention kernel's constants. It takes a head as `main` columns and then `rest`, which may be 0."""

    heads: int
    size: int
    main: int
    rest: int
    qk_scale: float
    """For scores in base 2."""


def _split_head(size: int) -> tuple[int, int]:
    """Two sizes of a dot's side that hold a head between them, unless one is as short."""
    main = dot_size(size) // 2
    rest = dot_size(size - main)
    return (main, rest) if rest < main else (dot_size(size), 0)


class EncoderAttention(Tiled, Kernel[EncoderAttentionSpec]):
    name = "encoder attention"
    captures_prefill = True

    def __init__(self, spec: EncoderAttentionSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        factor = dot_size(spec.head_size) * spec.dtype.itemsize // _TILE_HEAD_BYTES
        self._tile = shrunk(replace(chip.tiles.prefill, fixed_max=False), factor)  # so that `tune` does not time it
        # Triton 3.6 compiles a dot of 16 columns wrongly for Hopper in a loop that it does not pipeline.
        whole = chip.nvidia and self._tile.stages == 1
        columns = (dot_size(spec.head_size), 0) if whole else _split_head(spec.head_size)
        self._shape = HeadShape(spec.heads, spec.head_size, *columns, spec.scale / math.log(2))
        self._options = compiler_options(self._tile, chip)
        self._pairs = next_power_of_two(ceil_div(spec.head_size, 2))
        self._heads = min(next_power_of_two(spec.heads), max(_ROPE_PAIRS // self._pairs, 1))

    def describe(self) -> str:
        return f"{self._shape} {self._tile} {self._chip.tiles.dot_options}"

    def _tiles_in_use(self) -> dict[str, int]:
        return {"prefill": MANY_TOKENS}

    def __call__(self, qkv: Tensor, sequences: Sequences, rope: Tensor | None, head_norm: Tensor | None) -> Tensor:
        spec, tile = self.spec, self._tile
        if spec.rope_stride or spec.head_norm:
            launch(
                triton_attention.prepare_heads,
                (len(qkv), 3 if spec.head_norm else 2, ceil_div(spec.heads, self._heads)),
                *(qkv, rope, head_norm),
                HEADS=spec.heads,
                SIZE=spec.head_size,
                STRIDE=spec.rope_stride or spec.head_size // 2,
                EPSILON=spec.head_norm.epsilon if spec.head_norm else 0.0,
                BLOCK_HEADS=self._heads,
                BLOCK_PAIRS=self._pairs,
            )
        out = qkv.new_empty(len(qkv), spec.width)
        launch(
            triton_attention.attention,
            (ceil_div(sequences.max_seqlen, tile.queries), spec.heads, len(sequences.cu_seqlens) - 1),
            *(qkv, sequences.cu_seqlens, out),
            SHAPE=self._shape,
            BLOCK_M=tile.queries,
            BLOCK_N=tile.keys,
            **self._options,
        )
        return out


class AddNorm(Kernel[AddNormSpec]):
    name = "add and norm"
    captures_prefill = True

    def __init__(self, spec: AddNormSpec, chip: Chip) -> None:
        super().__init__(spec)
        block = next_power_of_two(spec.size)
        self._constants = {
            "SIZE": spec.size,
            "EPSILON": spec.epsilon,
            "POST_EPSILON": spec.post_norm.epsilon if spec.post_norm else 0.0,
            "UPDATE_SCALE": spec.update_scale,
            "BLOCK": block,
            "num_warps": min(max(block // (_ELEMENTS_PER_LANE * chip.lanes), 1), 16),
        }

    def __call__(self, residual: Tensor, update: Tensor | None, weights: AddNormWeights) -> Tensor:
        out = torch.empty_like(residual, dtype=self.spec.dtype)
        launch(triton_rows.add_norm, (len(residual),), residual, update, *weights, out, **self._constants)
        return out


class Gelu(Kernel[EncoderGeluSpec]):
    name = "gelu"
    captures_prefill = True

    def __call__(self, x: Tensor) -> Tensor:
        spec = self.spec
        out = x.new_empty(len(x), spec.size)
        launch(
            triton_rows.gelu,
            (len(x), ceil_div(spec.size, _GELU_BLOCK)),
            *(x, out),
            SIZE=spec.size,
            GATED=spec.gated,
            TANH=Activation("gelu_tanh") if spec.tanh else None,
            BLOCK=_GELU_BLOCK,
        )
        return out


class Pool(Kernel[EncoderPoolSpec]):
    name = "pool"
    captures_prefill = True

    def __call__(self, hidden_states: Tensor, sequences: Sequences, out: Tensor) -> None:
        spec = self.spec
        launch(
            triton_rows.pool,
            (len(sequences.cu_seqlens) - 1, ceil_div(spec.size, _POOL_COLUMNS)),
            *(hidden_states, sequences.cu_seqlens, out),
            SIZE=spec.size,
            MODE=spec.mode,
            BLOCK_M=_POOL_ROWS,
            BLOCK_N=_POOL_COLUMNS,
        )


def offer(spec: Spec, layout: KVLayout | None, chip: Chip) -> Kernel[Any] | Refusal | None:
    if isinstance(spec, EncoderAttentionSpec):
        if spec.head_norm and spec.head_size % 2:
            return Refusal(EncoderAttention.name, "its head norm needs an even head size")
        return EncoderAttention(spec, chip)
    if isinstance(spec, AddNormSpec):
        return AddNorm(spec, chip)
    if isinstance(spec, EncoderPoolSpec):
        return Pool(spec)
    return Gelu(spec) if isinstance(spec, EncoderGeluSpec) else None
