"""A linear layer. By the number of tokens, it runs a GEMV, a tiled GEMM or the vendor's GEMM."""

from bisect import bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LinearKernel, LinearSpec, LinearWeights
from engine_kernels.chip import Chip
from engine_kernels.gemm import triton_elementwise, triton_fp8, triton_kernels
from engine_kernels.gemm.operand import Operand, Packed
from engine_kernels.gemm.tiling import Tiling, plan_tilings, splits_off_rest, square_group_m
from engine_kernels.launcher import launch
from engine_kernels.tiles import MatvecTile, ceil_div
from engine_kernels.tuning import MANY_TOKENS, Tiled

_EPILOGUE_BLOCK = 1024
_DEQUANTIZE_ROWS = 16
_DEQUANTIZE_COLUMNS = 256
_MOST_SCRATCH_BYTES = 2**29


class Weights(NamedTuple):
    matrix: Packed
    bias: Tensor | None
    norm: Tensor | None
    swizzled_norm: Tensor | None


class Linear(Tiled, LinearKernel):
    name = "linear"
    features = ("weight_format.new_kind", "activation", "spare_rows")
    captures_prefill = True
    takes_strided_input = True

    def __init__(self, spec: LinearSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        self._operand = operand = Operand(spec.weight_format, spec.in_features, spec.dtype, chip)
        self.rounds_inputs = operand.packing.fp8_inputs
        if operand.packing.fp8_inputs:
            self._unused_fields = ()
        self._epsilon = spec.norm.epsilon if spec.norm else 0.0
        self._constants = {
            "N": spec.out_features,
            "GATED": spec.gated,
            "ACTIVATION": spec.activation,
            "RESIDUAL": spec.residual,
        }
        matvec = operand.matvec_tile(spec.weight_rows, gated=spec.gated)
        self._matvec = matvec and operand.finer(matvec, spec.weight_rows, normed=bool(spec.norm), gated=spec.gated)
        self._few_tokens = operand.few_tokens_tile(spec.weight_rows, gated=spec.gated)
        self._scratch_bytes = 0
        if spec.weight_format.kind != "dense":
            self._scratch_bytes = spec.weight_rows * spec.in_features * spec.dtype.itemsize
        self._library_from = self._find_library_from()
        self._tilings = plan_tilings(operand, spec, chip)
        self._splits_off_rest = splits_off_rest(self._tilings[-1], chip)
        self.variants = self._find_variants()
        self._paths = [self._choose_path(tokens) for tokens in self.variants]
        partials = [each.most_tokens * each.split_k for each in self._tilings if each.split_k > 1]
        self.workspace_bytes = 4 * spec.weight_rows * max(partials, default=0)
        if self._library_from:
            self.workspace_bytes = max(self.workspace_bytes, self._scratch_bytes)

    def _find_library_from(self) -> int | None:
        packing = self._operand.packing
        # The vendor's GEMM rounds its result to `dtype`, which a wider output is there to avoid.
        if self.spec.output_dtype != self.spec.dtype:
            return None
        if packing.kind == "dense":
            return self._chip.tiles.library_from
        if packing.fp8_inputs or self._operand.is_scaled or self._scratch_bytes > _MOST_SCRATCH_BYTES:
            return None
        return self._chip.tiles.dequantize_from

    def _choose_path(self, tokens: int) -> MatvecTile | Tiling | None:
        """How to multiply so many tokens. None is the vendor's GEMM."""
        if tokens == 1 and self._matvec:
            return self._matvec
        if self._few_tokens and tokens <= self._few_tokens.tokens:
            return self._few_tokens
        if self._library_from and tokens >= self._library_from:
            return None
        return next((each for each in self._tilings if tokens <= each.most_tokens), self._tilings[-1])

    def _find_variants(self) -> tuple[int, ...]:
        edges = {2, self._library_from or 2, self._few_tokens.tokens + 1 if self._few_tokens else 2}
        edges |= {each.most_tokens + 1 for each in self._tilings}
        return 1, *(edge for edge in sorted(edges) if self._choose_path(edge) is not self._choose_path(edge - 1))

    def _path(self, tokens: int) -> MatvecTile | Tiling | None:
        return self._paths[bisect_right(self.variants, tokens) - 1]

    def describe(self) -> str:
        paths = (self._matvec, self._few_tokens, self._tilings, self._library_from)
        return " ".join(map(str, (self._operand.describe(), *paths, self._chip.tiles.dot_options)))

    def _current_name(self, setting: str) -> str:
        return self._operand.current_name(setting)

    def _tiles_in_use(self) -> dict[str, int]:
        used = {}
        for first, after, path in zip(self.variants, (*self.variants[1:], None), self._paths, strict=True):
            most = after - 1 if after else max(first, MANY_TOKENS)
            if isinstance(path, Tiling):
                tokens = max(min(most, path.tile.tokens), first) if after else most
                used[f"{self._operand.matmul_setting}.{path.tile_index}"] = tokens
            elif path:
                used["few_tokens" if path is self._few_tokens else self._operand.matvec_setting] = most
        return used

    def pack(self, weights: LinearWeights) -> Weights:
        norm = weights.norm if self.spec.norm else None
        swizzled_norm = self._operand.swizzle(norm, self._matvec)
        return Weights(self._operand.pack(weights.matrix), weights.bias, norm, swizzled_norm)

    def __call__(self, x: Tensor, packed: Weights, out: Tensor) -> None:
        path = self._path(x.shape[0])
        if path is not None and path is self._matvec:
            self._gemv(path, x, packed, packed.swizzled_norm, out)
            return
        if path is self._tilings[-1] and (rest := self._short_rest(x.shape[0])):
            self(x[:-rest], packed, out[:-rest])
            self(x[-rest:], packed, out[-rest:])
            return
        x, scales = self._prepare(path, x, packed)
        if path is None:
            self._library_gemm(x, packed, out)
        elif not isinstance(path, Tiling):
            self._gemv(path, x, packed, None, out)
        elif path.in_halves:
            self._gemm_in_halves(path, x, scales, packed, out)
        elif path.split_k == 1:
            self._gemm(path, x, scales, packed, out)
        else:
            partials = x.new_empty(x.shape[0], path.split_k, self.spec.weight_rows, dtype=torch.float32)
            self._gemm(path, x, scales, packed, partials)
            self._epilogue(partials, path.split_k, packed.bias, out)

    def partials(self, x: Tensor, packed: Weights) -> Tensor:
        """The result as [tokens, split-K, out_features], for a consumer that sums it.

        The spec must have dense weights and an fp32 output, with no bias, gate or residual.
        """
        path = self._path(x.shape[0])
        split_k = path.split_k if isinstance(path, Tiling) else 1
        result = x.new_empty(x.shape[0], split_k, self.spec.out_features, dtype=torch.float32)
        if isinstance(path, Tiling):
            self._gemm(path, *self._prepare(path, x, packed), packed, result)
        else:
            self(x, packed, result[:, 0])
        return result

    def _short_rest(self, tokens: int) -> int:
        """The tokens after the last full BLOCK_M, if they should get a launch with a smaller tile. Otherwise 0."""
        if not self._splits_off_rest:
            return 0
        tiling = self._tilings[-1]
        full, rest = divmod(tokens, tiling.tile.tokens)
        return rest if full and 2 * rest <= tiling.tile.tokens and self._path(rest) is not tiling else 0

    def _prepare(self, path: MatvecTile | Tiling | None, x: Tensor, packed: Weights) -> tuple[Tensor, Tensor | None]:
        if not isinstance(path, Tiling):
            return self._operand.prepare(x, packed.norm, self._epsilon)
        if path.raw_input:
            return x, None
        return self._operand.prepare(x, packed.norm, self._epsilon, scales_by_group=path.scales_by_group)

    def _gemv(self, tile: MatvecTile, x: Tensor, packed: Weights, norm: Tensor | None, out: Tensor) -> None:
        launch(
            triton_kernels.matvec,
            (ceil_div(self.spec.weight_rows, tile.rows),),
            *(x, *packed.matrix, packed.bias, norm, out, x.shape[0]),
            EPSILON=self._epsilon,
            PACKING=self._operand.packing,
            SWIZZLED=self._operand.swizzles(tile),
            **{"TOKENS": 1, **self._constants, **tile.constants},
        )

    def _gemm(self, tiling: Tiling, x: Tensor, scales: Tensor | None, packed: Weights, out: Tensor) -> None:
        tokens = x.shape[0]
        launch(
            triton_kernels.matmul,
            (ceil_div(tokens * tiling.slices, tiling.tile.tokens) * tiling.num_pid_n, tiling.split_k),
            *(x, scales, *packed.matrix, packed.bias, packed.norm if tiling.raw_input else None, out),
            *(tokens, x.stride(0) if tiling.raw_input else None),
            EPSILON=self._epsilon if tiling.raw_input else 0.0,
            PACKING=tiling.packing,
            SLICES=tiling.slices,
            SPLIT_K=tiling.split_k,
            SCALES_BY_GROUP=tiling.scales_by_group,
            NUM_XCDS=self._chip.num_xcds,
            **self._constants,
            **self._chip.gemm_constants(tiling.tile),
        )

    def _gemm_in_halves(self, tiling: Tiling, x: Tensor, scales: Tensor | None, packed: Weights, out: Tensor) -> None:
        tile = tiling.tile
        constants = self._chip.gemm_constants(tile)
        del constants["BLOCK_K"], constants["STAGES"]
        launch(
            triton_fp8.matmul_in_halves,
            (ceil_div(x.shape[0], tile.tokens) * tiling.num_pid_n,),
            *(x, scales, packed.matrix.values, packed.matrix.scales, packed.bias, out, x.shape[0]),
            PACKING=tiling.packing,
            NUM_XCDS=self._chip.num_xcds,
            GROUP_M=square_group_m(tile, self._chip),
            **self._constants,
            **constants,
        )

    def _library_gemm(self, x: Tensor, packed: Weights, out: Tensor) -> None:
        spec = self.spec
        weight = (self._dequantize(packed.matrix) if self._scratch_bytes else packed.matrix.values).T
        if spec.gated or (spec.residual and spec.bias):
            self._epilogue(x @ weight, 1, packed.bias, out)
        elif spec.residual:
            out.addmm_(x, weight)
        elif packed.bias is not None:
            torch.addmm(packed.bias, x, weight, out=out)
        else:
            torch.mm(x, weight, out=out)

    def _dequantize(self, matrix: Packed) -> Tensor:
        spec = self.spec
        weight = matrix.values.new_empty(spec.weight_rows, spec.in_features, dtype=spec.dtype)
        launch(
            triton_kernels.dequantize_weight,
            (ceil_div(spec.weight_rows, _DEQUANTIZE_ROWS), ceil_div(spec.in_features, _DEQUANTIZE_COLUMNS)),
            *(*matrix, weight),
            PACKING=self._operand.packing,
            NUM_ROWS=spec.weight_rows,
            BLOCK_N=_DEQUANTIZE_ROWS,
            BLOCK_K=_DEQUANTIZE_COLUMNS,
        )
        return weight

    def _epilogue(self, partials: Tensor, split_k: int, bias: Tensor | None, out: Tensor) -> None:
        grid = (out.shape[0], ceil_div(self.spec.out_features, _EPILOGUE_BLOCK))
        constants = {"SPLIT_K": split_k, "BLOCK": _EPILOGUE_BLOCK, **self._constants}
        launch(triton_elementwise.epilogue, grid, partials, bias, out, **constants)
