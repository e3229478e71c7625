"""The host's side of one weight format: packing it, fitting tiles to it, and preparing its inputs."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Matrix, WeightFormat
from engine_kernels.chip import Chip
from engine_kernels.gemm import triton_elementwise
from engine_kernels.launcher import launch
from engine_kernels.tiles import FP8_DEPTH, FewTokensTile, MatmulTile, MatvecTile, ceil_div, next_power_of_two

KINDS = ("dense", "fp8", "int4", "mxfp4")
Packed = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
M = TypeVar("M", bound=MatvecTile)

_CONVERTED_AT_ONCE = 2**26  # bytes
_ROW_BLOCK = 2048
_FEWEST_THREADS = 352  # on a compute unit; with fewer, nothing hides the wait for memory
_ROWS_WORTH_SHARING = 8  # the rows of a program share the work on x
_MOST_WARPS, _FEWEST_STAGED_STEPS = 8, 4


@dataclass(frozen=True)
class Packing:
    """A kernel's constants for a weight."""

    kind: str
    inputs: int
    each: int
    """Columns in a stored element."""
    line: int
    """Columns in the 128 bits that a thread loads."""
    row_length: int
    """In stored elements."""
    group: int
    groups: int
    unit: int
    """The largest power of two of columns that always share a scale."""
    block_rows: int
    fnuz: bool
    native: bool
    fp8_inputs: bool
    scaled_dot: bool
    pairs: bool
    cut: bool
    nvidia: bool
    slices: int = 1
    """So many rows in turn are slices of one, and each has its own part of that one's scales."""


class Operand:
    def __init__(self, form: WeightFormat, inputs: int, dtype: torch.dtype, chip: Chip) -> None:
        self._dtype, self._chip = dtype, chip
        group = form.group or next_power_of_two(inputs)
        fp8, half = form.kind == "fp8", dtype.itemsize == 2
        whole_steps = inputs % FP8_DEPTH == 0 and (group % FP8_DEPTH == 0 or not fp8)
        unit = 1 if form.scattered else group & -group
        scaled_dot = form.kind == "mxfp4" and chip.tiles.scaled_dot and half and group == 32
        each = 1 if form.kind in ("dense", "fp8") else 2 if scaled_dot else 8
        self.packing = Packing(
            kind=form.kind,
            inputs=inputs,
            each=each,
            line={"dense": 16 // dtype.itemsize, "fp8": 16}.get(form.kind, 32),
            row_length=ceil_div(inputs, each),
            group=group,
            groups=ceil_div(inputs, group),
            unit=unit,
            block_rows=form.block_rows,
            fnuz=fp8 and chip.fnuz,
            native=fp8 and chip.native_fp8,
            fp8_inputs=(fp8 or scaled_dot) and chip.native_fp8 and form.fp8_inputs and half and whole_steps,
            scaled_dot=scaled_dot,
            pairs=chip.tiles.pair_dot and dtype == torch.float16 and unit > 1,
            cut=chip.tiles.cut_bf16 and form.kind != "dense",
            nvidia=chip.nvidia,
        )
        self.matvec_setting = "matvec" if form.kind == "dense" else "packed_matvec"
        self.matmul_setting = "fp8_matmul" if self.packing.fp8_inputs else "matmul"
        self._fp8 = torch.float8_e4m3fnuz if chip.fnuz else torch.float8_e4m3fn

    def pack(self, matrix: Matrix) -> Packed:
        values, scales, zero_points, groups = matrix.tensors
        if self.packing.kind == "fp8" and scales is not None:
            values = values.view(torch.uint8)
            if self.packing.fnuz and not values.is_meta:
                # The same bits mean half as much in e4m3fnuz, and those of -0 mean NaN.
                for part in values.view(-1).split(_CONVERTED_AT_ONCE):
                    part.masked_fill_(part == 0x80, 0)
                scales = scales * 2
            if self.packing.native:
                values = values.view(self._fp8)
        elif self.packing.each == 8:
            values = _in_words(values, floats=self.packing.kind == "mxfp4")
        return values, scales, zero_points, groups

    def sliced(self, slices: int, depth: int) -> Packing | None:
        """The same weight, seen as `slices` times as many rows. None unless those hold whole steps and groups."""
        whole = self.packing
        inputs, grouped = whole.inputs // slices, whole.groups > 1
        if whole.inputs % (slices * depth) or whole.unit == 1 or (grouped and inputs % whole.group):
            return None
        shorter = dataclasses.replace(whole, inputs=inputs, row_length=whole.row_length // slices)
        if grouped:
            return dataclasses.replace(shorter, groups=whole.groups // slices, slices=slices)
        return dataclasses.replace(shorter, block_rows=whole.block_rows * slices)

    def deals(self, tile: MatvecTile) -> bool:
        """Whether each thread loads its own part of x. It pays if that is long, and no other thread has the same."""
        packing, threads = self.packing, tile.warps * self._chip.lanes
        if packing.kind == "dense" or isinstance(tile, FewTokensTile):
            return False
        return packing.inputs % packing.line == 0 and tile.columns >= packing.line * threads

    def deal(self, gains: Tensor | None, tile: MatvecTile | None) -> Tensor | None:
        """A norm's gains for the tile: the first four of each thread's, then the next four, so that loads coalesce."""
        if gains is None or tile is None or not self.deals(tile):
            return gains
        return gains.view(-1, self.packing.line // 4, 4).transpose(0, 1).flatten()

    def matvec_tile(self, weight_rows: int, *, gated: bool) -> MatvecTile | None:
        """None if the weight is packed for matrix instructions alone."""
        tiles, kind = self._chip.tiles, self.packing.kind
        tile = tiles.matvec if kind == "dense" else tiles.packed_matvec
        if kind in ("fp8", "mxfp4"):
            tile = dataclasses.replace(tile, rows=max(tile.rows // 2, 1), stages=1)
        return self._fitted(tile, weight_rows, gated)

    def few_tokens_tile(self, weight_rows: int, *, gated: bool) -> FewTokensTile | None:
        tile, kind = self._chip.tiles.few_tokens, self.packing.kind
        # Without `pair_dot`, decoding a weight and then multiplying it by each token takes longer than reading it.
        if tile is None or (kind != "dense" and not self.packing.pairs):
            return None
        return self._fitted(tile, weight_rows, gated)

    def _fitted(self, tile: M, weight_rows: int, gated: bool) -> M | None:
        """Keeps the family's size, in a shape that wastes little at the end of a row and occupies the card."""
        if self.packing.scaled_dot:
            return None
        inputs, rows, warps = self.packing.inputs, tile.rows, tile.warps
        columns = max(min(tile.columns, next_power_of_two(inputs)), 32)
        while columns > 256 and not _wastes_little(inputs, columns):
            columns //= 2
        rows = min(rows * tile.columns // columns, 64)
        if self.packing.unit == 1:  # each weight then has a scale and a sum of its own in registers
            rows = min(rows, warps)
        while weight_rows * warps * self._chip.lanes < _FEWEST_THREADS * rows * self._chip.target.compute_units:
            if rows <= _ROWS_WORTH_SHARING and warps < _MOST_WARPS and _wastes_little(inputs, 2 * columns):
                columns, warps = 2 * columns, 2 * warps
            elif rows > 2 and columns >= 512:
                rows //= 2
            else:
                break
        stages = tile.stages if inputs > _FEWEST_STAGED_STEPS * columns else 1
        return dataclasses.replace(tile, rows=max(rows, 1 + gated), columns=columns, warps=warps, stages=stages)

    @property
    def matmul_tiles(self) -> list[MatmulTile]:
        if self.packing.fp8_inputs:
            return list(self._chip.tiles.fp8_matmul)
        more = 1 if self.packing.kind == "dense" else 2  # programs, to decode while others wait
        return [
            dataclasses.replace(tile, depth=self._depth(tile), programs_per_unit=more * tile.programs_per_unit)
            for tile in self._chip.tiles.matmul
        ]

    def _depth(self, tile: MatmulTile) -> int:
        least = 64 if self.packing.scaled_dot else 16
        if self.packing.each > 1 and self.packing.unit > 1 and tile is self._chip.tiles.matmul[0]:
            least = 64  # or a thread has less than 128 bits to load
        return max(tile.depth * 2 // self._dtype.itemsize, least)

    def prepare(
        self, x: Tensor, norm: Tensor | None = None, epsilon: float = 0.0, *, keep: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """A tiled product's input and, if that is FP8, its scales. `keep` also gets it, not rounded to FP8."""
        (count, width), codes, scales = x.shape, None, None
        if self.packing.fp8_inputs:
            codes = torch.empty_like(x, dtype=self._fp8)
            scales = x.new_empty(count, width // FP8_DEPTH, dtype=torch.float32)
        elif norm is None:
            return x, None
        elif keep is None:
            keep = torch.empty_like(x, dtype=self._dtype)
        block = next_power_of_two(width) if norm is not None else min(next_power_of_two(width), _ROW_BLOCK)
        launch(
            triton_elementwise.prepare_input,
            (count, ceil_div(width, block)),
            *(x, norm, keep, codes, scales),
            EPSILON=epsilon,
            WIDTH=width,
            BLOCK=block,
            GROUP=FP8_DEPTH,
            LARGEST=torch.finfo(self._fp8).max,
            num_warps=min(max(block // 512, 1), 8),
        )
        return next(each for each in (codes, keep) if each is not None), scales


def _wastes_little(inputs: int, columns: int) -> bool:
    return -inputs % columns <= inputs // 7


def _in_words(values: Tensor, *, floats: bool) -> Tensor:
    """From bytes of two neighbours to words of eight, as `device.weights` describes them."""
    if spare := -values.shape[-1] % 4:
        values = functional.pad(values, (0, spare))
    words = values.view(torch.int32)
    for part in () if words.is_meta else words.view(-1).split(_CONVERTED_AT_ONCE // 4):
        for distance, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
            difference = (part ^ part >> distance) & mask
            part ^= difference | difference << distance
        if floats:
            codes = part.view(torch.uint8)
            codes.copy_(codes & 0x70 | (codes & 7) << 1 | (codes & 8) << 4 | codes >> 7)
    return words
