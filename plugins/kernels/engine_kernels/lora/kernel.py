"""Launches LoRA's two kernels, in three forms: for a decode batch, a short prompt and a large step."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LoraKernel, LoraSpec, LoraWeights
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.lora import triton_kernels
from engine_kernels.tiles import SMALLEST_DOT, ceil_div, dot_size, next_power_of_two

_FEW_TOKENS = 64
_SOME_TOKENS = 1024
_FEWEST_STEPS = 4  # of a split of `shrink`, since `expand` must sum the splits
_MOST_RESIDENT_RANKS = 64
_ROW_BYTES = 256  # of a dot's operand, at most
_WIDEST_UNIT = 16  # rows; no load is wider
_SPANS = (64, 128, 256, 512, 1024)  # the rows that a program of `expand` may take
_PROGRAMS_PER_UNIT = 2  # that `expand` keeps busy, if it can
_LAUNCHED_PER_UNIT = 16  # programs of `expand`; up to so many, its grid also divides the groups of slots


@dataclass(frozen=True)
class Shape:
    """The constants of `expand`."""

    in_features: int
    out_features: int
    rows: int
    base_features: int
    rank: int
    width: int
    """modules × rank"""
    unit: int
    """Divides the number of rows in every run."""
    epsilon: float
    gated: bool
    up_module: int
    residual: bool
    first_slot: int
    """0 if the base model's tokens need the epilogue, and otherwise 1."""


class _Tiling(NamedTuple):
    """One compiled form of the two kernels."""

    split_k: int
    shrink: dict[str, int]
    expand: dict[str, int]
    """Each kernel's block sizes and compiler options."""


class _Packed(NamedTuple):
    weights: LoraWeights
    spans: list[Tensor]
    """`expand`'s table for each of `_SPANS`."""


class Lora(LoraKernel):
    name = "lora"
    features = ("shrunk",)
    captures_prefill = True
    variants = (1, _FEW_TOKENS + 1, _SOME_TOKENS + 1)

    def __init__(self, spec: LoraSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._compute_units = chip.target.compute_units
        self._shape = Shape(
            in_features=spec.in_features,
            out_features=spec.out_features,
            rows=spec.rows,
            base_features=spec.base_features,
            rank=spec.rank,
            width=spec.modules * spec.rank,
            unit=math.gcd(_WIDEST_UNIT, *(rows for rows, _ in spec.runs)),
            epsilon=spec.norm.epsilon if spec.norm else 0.0,
            gated=spec.gated,
            up_module=spec.runs[-1][1],
            residual=spec.residual,
            first_slot=int(spec.in_place),
        )
        self._tilings = [_choose_tiling(spec, chip, tokens) for tokens in self.variants]
        self.workspace_bytes = 4 * _SOME_TOKENS * self._tilings[1].split_k * (self._shape.width + 1)

    def describe(self) -> str:
        return str(self._tilings)

    def pack(self, weights: LoraWeights) -> _Packed:
        return _Packed(weights, [self._list_spans(length, weights.lora_b.device) for length in _SPANS])

    def _list_spans(self, length: int, device: torch.device) -> Tensor:
        """`expand`'s table of spans of up to `length` rows. No span crosses from one module's rows into another's."""
        runs = self.spec.runs[:1] if self.spec.gated else self.spec.runs
        unit = self._shape.unit
        spans = []
        for (rows, module), end in zip(runs, accumulate(rows for rows, _ in runs), strict=True):
            for first in range(end - rows, end, length):
                spans.append((first // unit, min(first + length, end) // unit, module))
        return torch.tensor(spans, dtype=torch.int32, device=device)

    def _shrink(
        self, tiling: _Tiling, x: Tensor, token_slots: Tensor, weights: LoraWeights
    ) -> tuple[Tensor, Tensor | None]:
        spec, shape = self.spec, self._shape
        tokens = x.shape[0]
        partials = x.new_empty(tokens, tiling.split_k, shape.width, dtype=torch.float32)
        squares = x.new_empty(tokens, tiling.split_k, dtype=torch.float32) if spec.norm else None
        shrink_tiles = ceil_div(tokens, tiling.shrink["BLOCK_M"]) * ceil_div(shape.width, tiling.shrink["BLOCK_R"])
        launch(
            triton_kernels.shrink,
            (shrink_tiles, tiling.split_k, spec.slots),
            *(x, token_slots, weights.lora_a, weights.norm, partials, squares, tokens),
            K=spec.in_features,
            WIDTH=shape.width,
            SPLIT_K=tiling.split_k,
            **tiling.shrink,
        )
        return partials, squares

    def __call__(self, x: Tensor, base: Tensor, token_slots: Tensor, packed: _Packed, out: Tensor) -> None:
        spec, shape, weights = self.spec, self._shape, packed.weights
        tokens = x.shape[0]
        tiling = self._tilings[bisect_right(self.variants, tokens) - 1]
        partials, squares = (None, None) if spec.shrunk else self._shrink(tiling, x, token_slots, weights)
        num_pid_m = ceil_div(tokens, tiling.expand["BLOCK_M"])
        wanted = ceil_div(_PROGRAMS_PER_UNIT * self._compute_units, num_pid_m)
        spans = next((each for each in reversed(packed.spans) if len(each) >= wanted), packed.spans[0])
        ways = ceil_div(_LAUNCHED_PER_UNIT * self._compute_units, len(spans) * num_pid_m)
        launch(
            triton_kernels.expand,
            (len(spans), num_pid_m, min(ways, ceil_div(spec.slots, tiling.expand["BLOCK_S"]))),
            *(partials, squares, token_slots, weights.lora_b, spans, base, out, tokens),
            SHAPE=shape,
            ACTIVATION=spec.activation,
            SPLIT_K=tiling.split_k,
            **tiling.expand,
        )


def _choose_tiling(spec: LoraSpec, chip: Chip, tokens: int) -> _Tiling:
    """The tiling for the variant that starts at `tokens`. The family's first GEMM tile gives BLOCK_K and the stages."""
    first = chip.tiles.matmul[0]
    depth = min(first.depth, _ROW_BYTES // spec.input_dtype.itemsize)
    if tokens <= _SOME_TOKENS:
        most_splits = 24 if tokens <= _FEW_TOKENS else 16
        shrink = {"BLOCK_M": 32, "BLOCK_R": SMALLEST_DOT, "BLOCK_K": depth, "num_warps": 4}
    else:
        most_splits = 4
        ranks = min(dot_size(spec.modules * spec.rank), 64)
        warps = 256 // chip.lanes
        shrink = {"BLOCK_M": 64, "BLOCK_R": ranks, "BLOCK_K": max(depth // 2, SMALLEST_DOT), "num_warps": warps}
    # A Radeon's dot keeps whole rows of its operands in every lane's registers.
    roomy = chip.lanes == 64 or chip.nvidia
    deepest = _ROW_BYTES // spec.dtype.itemsize if roomy else SMALLEST_DOT
    ranks = dot_size(spec.rank) if spec.rank <= min(deepest, _MOST_RESIDENT_RANKS) else SMALLEST_DOT * (1 + roomy)
    # Neighbours in a decode batch have different slots, and those in a prompt the same.
    slots = min(next_power_of_two(spec.slots), deepest // ranks) if tokens <= _FEW_TOKENS else 1
    expand = {"BLOCK_M": 32, "BLOCK_N": _SPANS[0], "BLOCK_R": ranks, "BLOCK_S": slots}
    expand["num_warps"] = 4 if roomy else 8
    expand["STAGES"] = first.stages if slots * ranks < deepest else min(first.stages, 2)
    steps = ceil_div(spec.in_features, shrink["BLOCK_K"])
    split_k = 1 if spec.shrunk else ceil_div(steps, max(ceil_div(steps, most_splits), _FEWEST_STEPS))
    shrink["num_stages"] = first.stages + (first.stages > 2 and tokens <= _SOME_TOKENS)  # a split's loads all at once
    options = chip.tiles.dot_options
    return _Tiling(split_k, {**shrink, **options}, {**expand, **options, "num_stages": 1})
