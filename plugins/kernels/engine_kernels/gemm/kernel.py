"""Chooses among the three ways to multiply: a few tokens, a tile of tokens, or the vendor's library."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LinearKernel, LinearSpec, LinearWeights
from engine_kernels.chip import Chip
from engine_kernels.gemm import triton_elementwise, triton_kernels
from engine_kernels.gemm.operand import Operand, Packed, Packing
from engine_kernels.launcher import launch
from engine_kernels.tiles import MatmulTile, MatvecTile, ceil_div
from engine_kernels.tuning import MANY_TOKENS, Tiled

_MOST_SPLITS = 8
_FEWEST_STEPS = 4  # of a split's loop; with fewer, its loads never overlap
_FINISH_BLOCK = 1024
_LONG_ROW = 1024
_MOST_STRETCH = 4  # in tiles of the last kind; the splits' parts grow with the tokens


class Weights(NamedTuple):
    matrix: Packed
    bias: Tensor | None
    norm: Tensor | None
    dealt_norm: Tensor | None


class _Tiling(NamedTuple):
    number: int
    """Of the tile, among the family's."""
    tile: MatmulTile
    packing: Packing
    slices: int
    splits: int
    most_tokens: int


class Linear(Tiled, LinearKernel):
    name = "linear"
    captures_prefill = True

    def __init__(self, spec: LinearSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        self._operand = operand = Operand(spec.weight_format, spec.in_features, spec.dtype, chip)
        self.rounds_inputs, self._options = operand.packing.fp8_inputs, chip.tiles.dot_options
        self._epsilon = spec.norm.epsilon if spec.norm else 0.0
        self._constants = {"OUTPUTS": spec.out_features, "GATED": spec.gated, "RESIDUAL": spec.residual}
        self._matvec = operand.matvec_tile(spec.weight_rows, gated=spec.gated)
        self._few = operand.few_tokens_tile(spec.weight_rows, gated=spec.gated)
        # The library rounds its result to `dtype`, which a wider output is there to avoid.
        suits_library = spec.output_dtype == spec.dtype and spec.weight_format.kind == "dense"
        self._library_from = chip.tiles.library_from if suits_library else None
        self._dies, self._matmuls = chip.dies, _plan_tiles(operand, spec, chip)
        self.variants = self._find_variants()
        parts = [each.most_tokens * each.splits for each in self._matmuls if each.splits > 1]
        self.workspace_bytes = 4 * spec.weight_rows * max(parts, default=0)

    def _way(self, count: int) -> MatvecTile | _Tiling | None:
        """None is the library."""
        if count == 1 and self._matvec:
            return self._matvec
        if self._few and count <= self._few.tokens:
            return self._few
        if self._library_from and count >= self._library_from:
            return None
        return next((each for each in self._matmuls if count <= each.most_tokens), self._matmuls[-1])

    def _find_variants(self) -> tuple[int, ...]:
        edges = {1, 2, self._library_from or 1, self._few.tokens + 1 if self._few else 1}
        edges |= {each.most_tokens + 1 for each in self._matmuls}
        return tuple(count for count in sorted(edges) if count == 1 or self._way(count) is not self._way(count - 1))

    def describe(self) -> str:
        parts = (self._operand.packing, self._matvec, self._few, self._matmuls, self._library_from, self._options)
        return " ".join(map(str, parts))

    def _tiles_in_use(self) -> dict[str, int]:
        used, operand = {}, self._operand
        for count, after in zip(self.variants, (*self.variants[1:], None), strict=True):
            most = after - 1 if after else max(count, MANY_TOKENS)
            if isinstance(way := self._way(count), _Tiling):
                used[f"{operand.matmul_setting}.{way.number}"] = min(most, way.tile.tokens) if after else most
            elif way:
                used["few_tokens" if way is self._few else operand.matvec_setting] = most
        return used

    def pack(self, weights: LinearWeights) -> Weights:
        norm = weights.norm if self.spec.norm else None
        return Weights(self._operand.pack(weights.matrix), weights.bias, norm, self._operand.deal(norm, self._matvec))

    def __call__(self, x: Tensor, packed: Weights, out: Tensor) -> None:
        way = self._way(x.shape[0])
        if way is not None and way is self._matvec:
            self._few_tokens(way, x, packed, packed.dealt_norm, out)
            return
        x, scales = self._operand.prepare(x, packed.norm, self._epsilon)
        if isinstance(way, _Tiling):
            self._tiled(way, x, scales, packed, out)
        elif way:
            self._few_tokens(way, x, packed, None, out)
        else:
            self._library(x, packed, out)

    def _few_tokens(self, tile: MatvecTile, x: Tensor, packed: Weights, norm: Tensor | None, out: Tensor) -> None:
        grid = (ceil_div(self.spec.weight_rows, tile.rows),)
        given = (x, *packed.matrix, packed.bias, norm, out, x.shape[0])
        constants = {"TOKENS": 1, "DEALT": self._operand.deals(tile), **self._constants, **tile.constants}
        launch(triton_kernels.matvec, grid, *given, EPSILON=self._epsilon, PACKING=self._operand.packing, **constants)

    def _tiled(self, tiling: _Tiling, x: Tensor, scales: Tensor | None, packed: Weights, out: Tensor) -> None:
        count, width = x.shape[0], self.spec.weight_rows
        _, tile, packing, slices, splits, _ = tiling
        parts = out if splits == 1 else x.new_empty(count, splits, width, dtype=torch.float32)
        grid = (ceil_div(count * slices, tile.tokens) * ceil_div(width * slices, tile.rows), splits)
        given = (x, scales, *packed.matrix, packed.bias, parts, count)
        constants = {**self._constants, **tile.constants, **self._options}
        launch(
            triton_kernels.matmul,
            grid,
            *given,
            PACKING=packing,
            SLICES=slices,
            SPLITS=splits,
            DIES=self._dies,
            **constants,
        )
        if splits > 1:
            finish(parts, splits, packed.bias, out, gated=self.spec.gated, residual=self.spec.residual)

    def _library(self, x: Tensor, packed: Weights, out: Tensor) -> None:
        spec, weight = self.spec, packed.matrix[0].T
        if spec.gated or (spec.residual and spec.bias):
            finish(x @ weight, 1, packed.bias, out, gated=spec.gated, residual=spec.residual)
        elif spec.residual:
            out.addmm_(x, weight)
        elif packed.bias is not None:
            torch.addmm(packed.bias, x, weight, out=out)
        else:
            torch.mm(x, weight, out=out)


def finish(parts: Tensor, splits: int, bias: Tensor | None, out: Tensor, *, gated: bool, residual: bool) -> None:
    count, outputs = out.shape
    launch(
        triton_elementwise.finish_product,
        (count, ceil_div(outputs, _FINISH_BLOCK)),
        *(parts, bias, out),
        OUTPUTS=outputs,
        SPLITS=splits,
        GATED=gated,
        RESIDUAL=residual,
        BLOCK=_FINISH_BLOCK,
    )


def _plan_tiles(operand: Operand, spec: LinearSpec, chip: Chip) -> list[_Tiling]:
    """With long rows, the last tile but one goes on until the last would occupy a third of the card."""
    *smaller, last = tiles = operand.matmul_tiles
    sparse = chip.target.compute_units // (3 * ceil_div(spec.weight_rows, last.rows))
    stretched = min(sparse, _MOST_STRETCH) * last.tokens if spec.in_features >= _LONG_ROW else 0
    tilings, first, slices = [], tiles[0], chip.tiles.slices
    if slices > 1 and (packing := operand.sliced(slices, first.depth)):
        splits = _count_splits(first, spec.weight_rows * slices, packing.inputs, chip)
        tilings.append(_Tiling(0, first, packing, slices, splits, first.tokens // slices))
    for number, tile in enumerate(tiles):
        splits = 1 if number == len(smaller) else _count_splits(tile, spec.weight_rows, spec.in_features, chip)
        most = max(tile.tokens, stretched if number == len(smaller) - 1 else 0)
        tilings.append(_Tiling(number, tile, operand.packing, 1, splits, most))
    return tilings


def _count_splits(tile: MatmulTile, rows: int, inputs: int, chip: Chip) -> int:
    steps = ceil_div(inputs, tile.depth)
    room = chip.target.compute_units * tile.programs_per_unit // ceil_div(rows, tile.rows)
    most = max(min(room, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    return next(splits for splits in range(most, 0, -1) if steps % splits == 0)
