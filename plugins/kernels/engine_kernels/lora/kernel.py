"""Launches LoRA's two kernels, in one form for a decode batch and another for larger ones."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LoraKernel, LoraSpec, LoraWeights
from engine_kernels.chip import Chip
from engine_kernels.launcher import launch
from engine_kernels.lora import triton_kernels
from engine_kernels.tiles import SMALLEST_DOT, ceil_div, dot_size

_FEW_TOKENS = 128
_BLOCK_N = 128
_THREADS = 256  # in a program with a large tile
_ROW_BYTES = 256  # of a tile of x, at most
_WIDEST_UNIT = 16  # rows; no load is wider
_PROGRAMS_PER_UNIT = 16  # up to which `expand` gives slots programs of their own


@dataclass(frozen=True)
class Shape:
    """The constants of `expand`."""

    in_features: int
    out_features: int
    rows: int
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
    tiles: Tensor


class Lora(LoraKernel):
    name = "lora"
    captures_prefill = True
    variants = (1, _FEW_TOKENS + 1)

    def __init__(self, spec: LoraSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._compute_units = chip.target.compute_units
        self._shape = Shape(
            in_features=spec.in_features,
            out_features=spec.out_features,
            rows=spec.rows,
            rank=spec.rank,
            width=spec.modules * spec.rank,
            unit=math.gcd(_WIDEST_UNIT, *(rows for rows, _ in spec.runs)),
            epsilon=spec.norm.epsilon if spec.norm else 0.0,
            gated=spec.gated,
            up_module=spec.runs[-1][1],
            residual=spec.residual,
            first_slot=int(spec.in_place),
        )
        self._few = _choose_tiling(spec, chip, few=True)
        self._many = _choose_tiling(spec, chip, few=False)
        self.workspace_bytes = 4 * _FEW_TOKENS * self._few.split_k * (self._shape.width + 1)

    def describe(self) -> str:
        return f"{self._few} {self._many}"

    def pack(self, weights: LoraWeights) -> _Packed:
        """Adds the table of `expand`'s tiles, none of which crosses from one module's rows into another's."""
        runs = self.spec.runs[:1] if self.spec.gated else self.spec.runs
        unit = self._shape.unit
        tiles = []
        for (rows, module), end in zip(runs, accumulate(rows for rows, _ in runs), strict=True):
            tiles += [(first // unit, end // unit, module) for first in range(end - rows, end, _BLOCK_N)]
        return _Packed(weights, torch.tensor(tiles, dtype=torch.int32, device=weights.lora_a.device))

    def __call__(self, x: Tensor, base: Tensor, token_slots: Tensor, packed: _Packed, out: Tensor) -> None:
        spec, shape, weights = self.spec, self._shape, packed.weights
        tokens = x.shape[0]
        tiling = self._few if tokens <= _FEW_TOKENS else self._many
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
        num_pid_n = packed.tiles.shape[0]
        num_pid_m = ceil_div(tokens, tiling.expand["BLOCK_M"])
        ways = ceil_div(_PROGRAMS_PER_UNIT * self._compute_units, num_pid_n * num_pid_m)
        launch(
            triton_kernels.expand,
            (num_pid_n, num_pid_m, min(ways, spec.slots + 1 - shape.first_slot)),
            *(partials, squares, token_slots, weights.lora_b, packed.tiles, base, out, tokens),
            SHAPE=shape,
            ACTIVATION=spec.activation,
            SPLIT_K=tiling.split_k,
            **tiling.expand,
        )


def _choose_tiling(spec: LoraSpec, chip: Chip, *, few: bool) -> _Tiling:
    """The family's first GEMM tile gives the depth and the stages. Few tokens get more, smaller programs."""
    first = chip.tiles.matmul[0]
    depth = min(first.depth, _ROW_BYTES // spec.input_dtype.itemsize)
    wide = _THREADS // chip.lanes
    if few:
        most_splits = triton_kernels.MAX_SPLIT_K.value
        shrink = {"BLOCK_M": 32, "BLOCK_R": SMALLEST_DOT, "BLOCK_K": depth, "num_warps": 4}
    else:
        most_splits = 4
        ranks = min(dot_size(spec.modules * spec.rank), 64)
        shrink = {"BLOCK_M": 64, "BLOCK_R": ranks, "BLOCK_K": max(depth // 2, SMALLEST_DOT), "num_warps": wide}
    expand = {
        "BLOCK_M": shrink["BLOCK_M"],
        "BLOCK_N": _BLOCK_N,
        "BLOCK_R": SMALLEST_DOT,
        "num_warps": shrink["num_warps"],
    }
    if spec.gated:  # gate and up take twice the registers
        expand |= {"BLOCK_M": 32, "num_warps": wide}
    steps = ceil_div(spec.in_features, shrink["BLOCK_K"])
    split_k = ceil_div(steps, ceil_div(steps, most_splits))
    options = chip.tiles.dot_options
    return _Tiling(split_k, {**shrink, **options, "num_stages": first.stages}, {**expand, **options, "num_stages": 1})
