"""Chooses among the three ways to multiply: one token, a tile of tokens, or the vendor's library."""

import dataclasses

import torch
from torch import Tensor

from engine.plugin import LinearKernel, LinearSpec, LinearWeights, Target
from engine_kernels.device import products, rows
from engine_kernels.launcher import launch
from engine_kernels.tiles import MatmulTile, MatvecTile, Tiles, ceil_div, next_power_of_two

_MOST_SPLITS = 8
_FEWEST_STEPS = 4  # of a split's loop; with fewer, its loads never overlap
_FINISH_BLOCK = 1024


class Linear(LinearKernel):
    name = "linear"

    def __init__(self, spec: LinearSpec, target: Target, tiles: Tiles) -> None:
        super().__init__(spec)
        self._options = tiles.dot_options
        self._shape = {"INPUTS": spec.in_features, "OUTPUTS": spec.out_features}
        self._epilogue = {"GATED": spec.gated, "RESIDUAL": spec.residual}
        self._matvec = _fit_matvec(tiles.matvec, spec)
        # The library rounds its result to `dtype`, which a wider output is there to avoid.
        self._library_from = tiles.library_from if spec.output_dtype == spec.dtype else None
        self._matmuls: list[tuple[MatmulTile, int]] = []
        variants = [1, 2]
        for tile in tiles.matmul:
            if self._library_from and variants[-1] >= self._library_from:
                break
            tile = dataclasses.replace(tile, depth=max(tile.depth * 2 // spec.dtype.itemsize, 16))
            last = tile.tokens == tiles.matmul[-1].tokens
            self._matmuls.append((tile, 1 if last else _count_splits(tile, spec, target)))
            variants.append(tile.tokens + 1)
        self.variants = (*variants[:-1], *([self._library_from] if self._library_from else []))
        parts = [tile.tokens * splits for tile, splits in self._matmuls if splits > 1]
        self.workspace_bytes = 4 * spec.weight_rows * max(parts, default=0)

    def describe(self) -> str:
        return f"{self._matvec} {self._matmuls} {self._library_from} {self._options}"

    def __call__(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        count = x.shape[0]
        if count == 1:
            self._one_token(x, packed, out)
            return
        if self.spec.norm and packed.norm is not None:
            x = normalize(x, packed.norm, self.spec.norm.epsilon, self.spec.dtype)
        if self._library_from and count >= self._library_from:
            self._library(x, packed, out)
        else:
            self._tiled(x, packed, out)

    def _one_token(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        spec, tile = self.spec, self._matvec
        launch(
            products.matvec,
            (ceil_div(spec.weight_rows, tile.rows),),
            *(x, packed.matrix.values, packed.bias, packed.norm, out),
            EPSILON=spec.norm.epsilon if spec.norm else 0.0,
            **self._shape,
            **self._epilogue,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _tiled(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        count, width = x.shape[0], self.spec.weight_rows
        tile, splits = next((each for each in self._matmuls if count <= each[0].tokens), self._matmuls[-1])
        parts = out if splits == 1 else x.new_empty(count, splits, width, dtype=torch.float32)
        launch(
            products.matmul,
            (ceil_div(count, tile.tokens) * ceil_div(width, tile.rows), splits),
            *(x, packed.matrix.values, packed.bias, parts, count),
            **self._shape,
            **self._epilogue,
            SPLITS=splits,
            TOKENS=tile.tokens,
            ROWS=tile.rows,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._options,
        )
        if splits > 1:
            self._finish(parts, splits, packed.bias, out)

    def _library(self, x: Tensor, packed: LinearWeights, out: Tensor) -> None:
        spec, weight = self.spec, packed.matrix.values.T
        if spec.gated or (spec.residual and spec.bias):
            self._finish(x @ weight, 1, packed.bias, out)
        elif spec.residual:
            out.addmm_(x, weight)
        elif packed.bias is not None:
            torch.addmm(packed.bias, x, weight, out=out)
        else:
            torch.mm(x, weight, out=out)

    def _finish(self, parts: Tensor, splits: int, bias: Tensor | None, out: Tensor) -> None:
        count, outputs = out.shape
        grid = (count, ceil_div(outputs, _FINISH_BLOCK))
        launch(
            rows.finish_product,
            grid,
            parts,
            bias,
            out,
            OUTPUTS=outputs,
            SPLITS=splits,
            **self._epilogue,
            BLOCK=_FINISH_BLOCK,
        )


def normalize(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    out, (count, width) = torch.empty_like(x, dtype=dtype), x.shape
    block = next_power_of_two(width)
    warps = min(max(block // 512, 1), 8)
    launch(rows.rms_norm, (count,), x, weight, out, EPSILON=epsilon, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


def _fit_matvec(tile: MatvecTile, spec: LinearSpec) -> MatvecTile:
    """Keeps the tile's size, in a shape that wastes little at the end of a row."""
    columns = min(tile.columns, next_power_of_two(spec.in_features))
    while columns > 256 and -spec.in_features % columns > spec.in_features // 8:
        columns //= 2
    rows = min(tile.rows * tile.columns // columns, 64)
    return dataclasses.replace(tile, rows=max(rows, 1 + spec.gated), columns=columns)


def _count_splits(tile: MatmulTile, spec: LinearSpec, target: Target) -> int:
    steps = ceil_div(spec.in_features, tile.depth)
    room = target.compute_units * tile.programs_per_unit // ceil_div(spec.weight_rows, tile.rows)
    most = max(min(room, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    return next(splits for splits in range(most, 0, -1) if steps % splits == 0)
