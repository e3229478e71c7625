"""Launches the operations on residual streams: two kernels for a hyper-connection, and one for each of the others."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Kernel, Spec
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.streams import triton_gated, triton_sinkhorn
from engine_kernels.tiles import ceil_div, dot_size, next_power_of_two
from engine_kernels.triton_layouts import same_register
from engine_ops.streams.gated import StreamGateKernel, StreamGateSpec, StreamNormKernel, StreamNormSpec
from engine_ops.streams.sinkhorn import HyperConnectionKernel, HyperConnectionSpec, HyperConnectionWeights

_MIX_TOKENS = 32
_MOST_SPLITS = 32
_MOST_SPLITS_OF_FEW = 128
_PROGRAMS_PER_UNIT = 4
_SINKHORN_TOKENS = 16
_VALUES_PER_THREAD = 32
_MANY_TOKENS = 65


def offer(spec: Spec, layout: None, chip: Chip) -> Kernel[Any] | None:
    if isinstance(spec, HyperConnectionSpec):
        return HyperConnection(spec, chip)
    if isinstance(spec, StreamNormSpec):
        return StreamNorm(spec, chip)
    return StreamGate(spec, chip) if isinstance(spec, StreamGateSpec) else None


def _warps_for(values: int, chip: Chip) -> int:
    """The warps of a program that holds so many values in registers."""
    return min(max(values // (_VALUES_PER_THREAD * chip.lanes), 4), 16)


@dataclass(frozen=True)
class _SinkhornShape:
    """A `HyperConnectionSpec`, as the kernels' constants. A block is the size before it, padded."""

    streams: int
    stream_block: int
    hidden_size: int
    mixes: int
    mix_block: int
    """It has room for one more column, the sum of squares."""
    mix_epsilon: float
    epsilon: float
    iterations: int
    same_register: str


class HyperConnection(HyperConnectionKernel):
    name = "hyper-connection"
    variants = (1, _MANY_TOKENS)
    captures_prefill = True

    def __init__(self, spec: HyperConnectionSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        self._shape = _SinkhornShape(
            streams=spec.streams,
            stream_block=next_power_of_two(spec.streams),
            hidden_size=spec.hidden_size,
            mixes=spec.mixes,
            mix_block=dot_size(spec.mixes + 1),
            mix_epsilon=spec.mix_norm.epsilon,
            epsilon=spec.epsilon,
            iterations=spec.iterations,
            same_register=same_register(chip),
        )
        self._block_h = 64 if spec.residual_dtype == torch.bfloat16 and chip.lanes == 64 else 32

    def describe(self) -> str:
        return f"{_MIX_TOKENS} × {self._block_h} {self._chip.tiles.dot_options}"

    def pack(self, weights: HyperConnectionWeights) -> HyperConnectionWeights:
        """The projection becomes [width, mix_block, terms]. For bf16 streams it is the sum of two bf16 terms."""
        if weights.projection is None:
            return weights
        terms = functional.pad(weights.projection.T, (0, self._shape.mix_block - self.spec.mixes))[..., None]
        if self.spec.residual_dtype == torch.bfloat16:
            rounded = terms.bfloat16()
            terms = torch.cat([rounded, (terms - rounded).bfloat16()], dim=2)
        return replace(weights, projection=terms.contiguous())

    def _blocks_per_split(self, token_blocks: int, most_splits: int) -> int:
        """The blocks of columns that a program of `mix_streams` takes. Few tokens need more splits to fill the card."""
        wanted = ceil_div(self._chip.target.compute_units * _PROGRAMS_PER_UNIT, token_blocks)
        return ceil_div(ceil_div(self.spec.hidden_size, self._block_h), min(wanted, most_splits))

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor, packed: HyperConnectionWeights) -> Tensor:
        spec = self.spec
        tokens = streams.shape[0]
        token_blocks = ceil_div(tokens, _MIX_TOKENS)
        most_splits, gate_tokens = (
            (_MOST_SPLITS_OF_FEW, 1) if tokens < _MANY_TOKENS else (_MOST_SPLITS, _SINKHORN_TOKENS)
        )
        blocks = self._blocks_per_split(token_blocks, most_splits)
        splits = ceil_div(spec.hidden_size, blocks * self._block_h)
        partials = gates.new_empty(tokens, splits, self._shape.mix_block) if spec.mixes else None
        launch(
            triton_sinkhorn.mix_streams,
            (splits, token_blocks),
            *(streams, update if spec.adds_update else None, gates, packed.projection, partials, tokens, blocks),
            SHAPE=self._shape,
            BLOCK_T=_MIX_TOKENS,
            BLOCK_H=self._block_h,
            num_warps=256 // self._chip.lanes,
            num_stages=1,
            **self._chip.tiles.dot_options,
        )
        if spec.reads == "nothing":
            return streams
        out = torch.empty_like(update, dtype=spec.result_dtype)
        new_gates = gates if spec.reads == "sublayer" else None
        block = next_power_of_two(spec.hidden_size)
        values = block * self._shape.stream_block
        # A small batch is bound by the latency of its reductions, which are faster over fewer warps.
        warps = _warps_for(values * streams.itemsize // 8 if gate_tokens == 1 else values, self._chip)
        launch(
            triton_sinkhorn.read_streams,
            (tokens + (0 if new_gates is None else ceil_div(tokens, gate_tokens)),),
            *(streams, partials, packed.scale, packed.base, packed.norm, new_gates, out, tokens, splits),
            SHAPE=self._shape,
            EPSILON=spec.norm.epsilon if spec.norm else 0.0,
            BLOCK=block,
            BLOCK_T=gate_tokens,
            MOST_SPLITS=most_splits,
            num_warps=warps,
            num_stages=1,
        )
        return out


class StreamNorm(StreamNormKernel):
    name = "stream norm"
    captures_prefill = True

    def __init__(self, spec: StreamNormSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip

    def __call__(self, streams: Tensor, update: Tensor, logits: Tensor | None, packed: Tensor | None) -> Tensor:
        spec = self.spec
        out = torch.empty_like(streams, dtype=spec.dtype) if spec.norm else None
        block_s, block_h = next_power_of_two(spec.streams), next_power_of_two(spec.hidden_size)
        launch(
            triton_gated.add_and_norm_streams,
            (streams.shape[0],),
            *(streams, update, logits if spec.adds_update else None, packed, out),
            STREAMS=spec.streams,
            HIDDEN_SIZE=spec.hidden_size,
            RANK=spec.rank,
            EPSILON=spec.norm.epsilon if spec.norm else 0.0,
            BLOCK_S=block_s,
            BLOCK_H=block_h,
            num_warps=_warps_for(block_s * block_h, self._chip),
        )
        return streams if out is None else out


class StreamGate(StreamGateKernel):
    name = "stream gate"
    variants = (1, _MANY_TOKENS)
    captures_prefill = True

    def __init__(self, spec: StreamGateSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._functions = chip.resolve()
        self._same_register = same_register(chip)
        block_s = next_power_of_two(spec.streams)
        shared = {"BLOCK_S": block_s, "num_stages": 1, **chip.tiles.dot_options}
        # Few tokens only stream the weight, so their tiles are narrow, to give every compute unit one.
        columns = max(64 // block_s, 1)
        depth = 128 // spec.dtype.itemsize
        self._few = {"BLOCK_T": 16, "BLOCK_H": columns, "BLOCK_K": depth, "num_warps": 4, **shared}
        if chip.lanes == 64 or chip.nvidia:
            columns *= 2
        self._many = {
            "BLOCK_T": 64,
            "BLOCK_H": columns,
            "BLOCK_K": depth // 2,
            "num_warps": 256 // chip.lanes,
            **shared,
        }

    def describe(self) -> str:
        return f"{self._few} {self._many}"

    def __call__(self, normed: Tensor, logits: Tensor, up: Tensor) -> Tensor:
        spec = self.spec
        tokens = normed.shape[0]
        tile = self._few if tokens < _MANY_TOKENS else self._many
        out = normed.new_empty(tokens, spec.hidden_size)
        launch(
            triton_gated.gate_streams,
            (ceil_div(spec.hidden_size, tile["BLOCK_H"]), ceil_div(tokens, tile["BLOCK_T"])),
            *(normed, logits, up, out, tokens),
            STREAMS=spec.streams,
            HIDDEN_SIZE=spec.hidden_size,
            RANK=spec.rank,
            LOGITS=spec.logits,
            FUNCTIONS=self._functions,
            SAME_REGISTER=self._same_register,
            **tile,
        )
        return out
