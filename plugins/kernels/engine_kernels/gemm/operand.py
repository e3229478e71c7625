"""The host's side of one weight format: packing it, fitting tiles to it, and preparing its activations."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Matrix, WeightFormat
from engine_kernels.chip import Chip
from engine_kernels.functions import Resolved
from engine_kernels.gemm import triton_elementwise
from engine_kernels.launcher import launch
from engine_kernels.tiles import FP8_GROUP, FewTokensTile, MatmulTile, MatvecTile, ceil_div, next_power_of_two

KINDS = {kind: kind for kind in ("dense", "fp8", "int4", "int8", "mxfp4")} | {"mxfp8": "fp8", "nvfp4": "mxfp4"}
"""Each kind of weight, with the kind of its codes. Two differ from another only in their scales."""
M = TypeVar("M", bound=MatvecTile)

_CONVERTED_AT_ONCE = 2**26  # bytes
_ROW_BLOCK = 2048
_FEWEST_THREADS = 352  # on a compute unit; with fewer, nothing hides the latency of memory
_ROWS_WORTH_SHARING = 8  # the rows of a program share the work on x
_MOST_WARPS = 8
_FEWEST_STAGED_STEPS = 4
_NEVER = 2**30
_SCALES_AT_ONCE = 8  # rows of MXFP4 scales are padded to a multiple of this, so a step loads its own aligned
_E8M0_ONE = 127


class Packed(NamedTuple):
    """A weight in the layout that `triton_weights` describes."""

    values: Tensor
    scales: Tensor | None
    g_idx: Tensor | None
    """For act-order weights: each column's group."""


@dataclass(frozen=True)
class Packing:
    """A weight's layout and the functions to use on it, as a kernel's constants."""

    kind: str
    """That of the codes: see `KINDS`."""
    K: int
    pack_factor: int
    """Columns in a stored element."""
    thread_columns: int
    """Columns in the 128 bits that a thread loads."""
    row_stride: int
    """In stored elements."""
    k_width: int
    """Consecutive columns in a word of 4-bit codes: 8, or 2. See `Tiles.int4_k_width`."""
    group_size: int
    num_groups: int
    """The scales in a row, with any padding."""
    scale_run: int
    """The largest power of two of columns that always share a scale."""
    block_rows: int
    zero_points: bool
    fnuz: bool
    fp8_inputs: bool
    """Whether the dot takes activations in FP8."""
    fp8_words: bool
    """Whether it takes FP8 weights four to a word."""
    x_left_from: int
    """From this BLOCK_M on, x is the dot's left operand."""
    functions: Resolved
    global_scale_at: int
    """For NVFP4, the offset of the global scale in a row of scales. Otherwise 0."""
    slices: int = 1
    """So many consecutive rows are slices of one real row, and each has its own part of that row's scales."""


class Operand:
    """One weight matrix's format on one chip."""

    def __init__(self, form: WeightFormat, in_features: int, dtype: torch.dtype, chip: Chip) -> None:
        self._form = form
        self._dtype = dtype
        self._chip = chip
        self._fp8 = torch.float8_e4m3fnuz if chip.fnuz else torch.float8_e4m3fn
        self.packing = _choose_packing(form, in_features, dtype, chip)
        self.matvec_setting = "matvec" if form.kind == "dense" else "packed_matvec"
        self.is_scaled = self.packing.pack_factor == 2
        """Whether the weight is packed for `Functions.scaled_dot` alone."""
        plain_int4 = form.kind == "int4" and _has_whole_blocks(self.packing.scale_run, in_features, dtype)
        self.matmul_setting = "matmul"
        """The field of `Tiles` that has this weight's tiles."""
        if self.packing.fp8_inputs:
            self.matmul_setting = "fp8_matmul"
        elif plain_int4 and chip.tiles.int4_matmul:
            self.matmul_setting = "int4_matmul"
        elif _has_mxfp4_tiles(form, in_features, dtype, chip) and not self.is_scaled:
            self.matmul_setting = "mxfp4_matmul"

    def describe(self) -> str:
        return str(self.packing)

    def without_fp8_inputs(self) -> "Operand":
        """The same packed weight, for 16-bit activations."""
        return Operand(msgspec.structs.replace(self._form, fp8_inputs=False), self.packing.K, self._dtype, self._chip)

    def current_name(self, setting: str) -> str:
        """The name that a stored setting has today. Older tuning tables say `matmul` for the tiles of 4-bit weights."""
        if self.matmul_setting in ("int4_matmul", "mxfp4_matmul") and setting.startswith("matmul."):
            return self.matmul_setting + setting.removeprefix("matmul")
        return setting

    def pack(self, matrix: Matrix) -> Packed:
        """Converts a weight, in place where it can."""
        values = matrix.values
        scales = matrix.scales
        packing = self.packing
        if packing.kind == "fp8" and scales is not None:
            values = values.view(torch.uint8)
            if packing.fnuz and not values.is_meta:
                # The same bits mean half as much in e4m3fnuz, and those of -0 mean NaN.
                for part in values.view(-1).split(_CONVERTED_AT_ONCE):
                    part.masked_fill_(part == 0x80, 0)
                scales = scales + 1 if scales.dtype == torch.uint8 else scales * 2
            if self._chip.casts_fp8:
                values = values.view(self._fp8)
        elif packing.pack_factor == 8:
            values = _pack_words(values, packing)
        return Packed(values, None if scales is None else self._pack_scales(scales, matrix), matrix.groups)

    def _pack_scales(self, scales: Tensor, matrix: Matrix) -> Tensor:
        packing = self.packing
        if matrix.zero_points is not None:
            room = 256 if packing.kind == "int8" else 32
            return scales.float().view(torch.int32) + room // 2 & -room | matrix.zero_points
        if packing.global_scale_at:
            padded = functional.pad(scales.view(torch.uint8), (0, packing.global_scale_at - packing.num_groups))
            return torch.cat([padded, matrix.extras["global_scale"].view(torch.uint8)], dim=-1)
        if packing.kind == "int4" and packing.group_size >= 128:
            return scales.float()  # a step may need one scale a row, and loads under 4 bytes are not prefetched
        if packing.num_groups > scales.shape[-1]:
            return functional.pad(scales, (0, packing.num_groups - scales.shape[-1]), value=_E8M0_ONE)
        return scales

    def sliced(self, slices: int, block_k: int) -> Packing | None:
        """The same weight, seen as `slices` times as many rows. None unless those hold whole steps and groups."""
        whole = self.packing
        length = whole.K // slices
        grouped = whole.num_groups > 1
        if whole.K % (slices * block_k) or whole.scale_run == 1 or (grouped and length % whole.group_size):
            return None
        if whole.global_scale_at or whole.num_groups > ceil_div(whole.K, whole.group_size):
            return None
        shorter = dataclasses.replace(whole, K=length, row_stride=whole.row_stride // slices)
        if grouped:
            return dataclasses.replace(shorter, num_groups=whole.num_groups // slices, slices=slices)
        return dataclasses.replace(shorter, block_rows=whole.block_rows * slices)

    def swizzles(self, tile: MatvecTile) -> bool:
        """Whether each thread of a GEMV loads its own part of x. That pays if no other thread has the same part."""
        packing = self.packing
        if packing.kind == "dense" or isinstance(tile, FewTokensTile):
            return False
        threads = tile.warps * self._chip.lanes
        return packing.K % packing.thread_columns == 0 and tile.columns >= packing.thread_columns * threads

    def swizzle(self, norm_weight: Tensor | None, tile: MatvecTile | None) -> Tensor | None:
        """A norm weight in the order in which a GEMV's loads coalesce: each thread's first four, then its next four."""
        if norm_weight is None or tile is None or not self.swizzles(tile):
            return norm_weight
        return norm_weight.view(-1, self.packing.thread_columns // 4, 4).transpose(0, 1).flatten()

    def matvec_tile(self, weight_rows: int, *, gated: bool) -> MatvecTile | None:
        """The GEMV tile for one token. None if the weight is packed for matrix instructions alone."""
        tiles = self._chip.tiles
        kind = self.packing.kind
        tile = tiles.matvec if kind == "dense" else tiles.packed_matvec
        if kind in ("fp8", "int8", "mxfp4"):
            tile = dataclasses.replace(tile, rows=max(tile.rows // 2, 1), stages=1)
        return self._fitted(tile, weight_rows, gated)

    def finer(self, tile: MatvecTile, weight_rows: int, *, normed: bool, gated: bool) -> MatvecTile:
        """A linear layer's GEMV tile with half the rows, for the shapes where more programs were faster on Hopper."""
        tiles = self._chip.tiles
        halved = dataclasses.replace(tile, rows=max(tile.rows // 2, 1))
        loads = tile.columns // (tile.warps * self._chip.lanes * self.packing.thread_columns)  # a thread's, in a row
        if self.packing.kind != "dense":
            many_warps = not normed and tile.warps >= 4 * tiles.packed_matvec.warps
            pays = many_warps and loads > 1 and tile.rows > 2
            return dataclasses.replace(halved, columns=tile.columns // 2) if pays else tile
        if tile.rows == 2:  # few long rows, as in a router: one to a program, in half the steps
            few = not gated and weight_rows < 4 * self._chip.target.compute_units
            longer = _wastes_little(self.packing.K, 2 * tile.columns)
            return dataclasses.replace(halved, columns=2 * tile.columns) if few and longer else tile
        if tile == tiles.matvec:
            return dataclasses.replace(halved, columns=tile.columns // 2) if normed and loads > 1 else tile
        short_rows = tile.columns >= self.packing.K and tile.rows > tiles.matvec.rows
        return halved if short_rows else tile

    def few_tokens_tile(self, weight_rows: int, *, gated: bool) -> FewTokensTile | None:
        tile = self._chip.tiles.few_tokens
        # By FMAs, unpacking a weight and then multiplying it by each token takes longer than reading it.
        own_gemv = _own_gemv(self._chip, self.packing.kind, self._dtype, self.packing.scale_run)
        if tile is None or (self.packing.kind != "dense" and not own_gemv):
            return None
        return self._fitted(tile, weight_rows, gated)

    def _fitted(self, tile: M, weight_rows: int, gated: bool) -> M | None:
        """A GEMV tile of the family's size, in a shape that wastes little at the end of a row and fills the GPU."""
        if self.is_scaled:
            return None
        inputs = self.packing.K
        rows = tile.rows
        warps = tile.warps
        columns = max(min(tile.columns, next_power_of_two(inputs)), 32)
        while columns > 256 and not _wastes_little(inputs, columns):
            columns //= 2
        rows = min(rows * tile.columns // columns, 64)
        if self.packing.scale_run == 1:  # each weight then has a scale and a sum of its own in registers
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
        """The family's tiles for this weight, by rising `tokens`."""
        tiles = self._chip.tiles
        if self.matmul_setting == "fp8_matmul":
            return list(tiles.fp8_matmul)
        if self.matmul_setting != "matmul":
            return [self._fitting_k(tile) for tile in getattr(tiles, self.matmul_setting)]
        return [self._for_this_format(tile) for tile in tiles.matmul]

    def _for_this_format(self, tile: MatmulTile) -> MatmulTile:
        more = 1 if self.packing.kind == "dense" else 2  # programs, to dequantize while others wait for memory
        return dataclasses.replace(tile, depth=self._block_k(tile), programs_per_unit=more * tile.programs_per_unit)

    @property
    def expert_tiles(self) -> dict[str, MatmulTile]:
        """The same for an expert's weight, each under the name of its setting."""
        named = {f"{self.matmul_setting}.{index}": tile for index, tile in enumerate(self.matmul_tiles)}
        tiles = self._chip.tiles
        if self.matmul_setting == "fp8_matmul" and tiles.fp8_experts:
            named.popitem()
            named["fp8_experts"] = tiles.fp8_experts
        elif self.matmul_setting == "int4_matmul" and tiles.int4_experts:
            named.popitem()
            named["int4_experts"] = self._fitting_k(tiles.int4_experts)
        elif self.matmul_setting == "matmul" and tiles.experts:
            named.popitem()
            named["experts"] = self._for_this_format(tiles.experts)
        return named

    def _fitting_k(self, tile: MatmulTile) -> MatmulTile:
        """A 4-bit tile whose BLOCK_K fits K, if one of at least 64 does. Padded scales allow a ragged last step."""
        block_k, inputs, ragged = tile.depth, self.packing.K, self.packing.kind == "mxfp4"
        while block_k > 64 and inputs % block_k and not (ragged and _wastes_little(inputs, block_k)):
            block_k //= 2
        return dataclasses.replace(tile, depth=max(block_k, 32))

    def _block_k(self, tile: MatmulTile) -> int:
        packing = self.packing
        least = 32 if packing.k_width == 2 else 16
        if self.is_scaled:
            least = 64
        if packing.pack_factor > 1 and packing.scale_run > 1 and tile is self._chip.tiles.matmul[0]:
            least = 64  # or a thread has less than 128 bits to load
        return max(tile.depth * 2 // self._dtype.itemsize, least)

    def prepare(
        self,
        x: Tensor,
        norm_weight: Tensor | None = None,
        epsilon: float = 0.0,
        *,
        normed: Tensor | None = None,
        counters: Tensor | None = None,
        scales_by_group: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A tiled GEMM's activations and, if they are FP8, their scales.

        The rows of x need not be adjacent. `normed` also gets them, not quantized. `counters`, a power of two of
        them, are zeroed in the same launch.
        """
        tokens, width = x.shape
        quantized = scales = None
        if self.packing.fp8_inputs:
            result = quantized = x.new_empty(x.shape, dtype=self._fp8)
            scales = x.new_empty(tokens, width // FP8_GROUP, dtype=torch.float32)
        elif norm_weight is None:
            return x.contiguous(), None
        else:
            result = normed = x.new_empty(x.shape, dtype=self._dtype) if normed is None else normed
        block = next_power_of_two(width)
        if norm_weight is None:
            block = min(block, _ROW_BLOCK)
        launch(
            triton_elementwise.prepare_input,
            (tokens, ceil_div(width, block)),
            *(x, norm_weight, normed, quantized, scales, counters, x.stride(0)),
            EPSILON=epsilon,
            K=width,
            BLOCK=block,
            GROUP_SIZE=FP8_GROUP,
            FNUZ=self._chip.fnuz,
            SCALES_BY_GROUP=scales_by_group,
            NUM_COUNTERS=0 if counters is None else counters.shape[0],
            num_warps=min(max(block // 512, 1), 8),
        )
        return result, scales


def _choose_packing(form: WeightFormat, in_features: int, dtype: torch.dtype, chip: Chip) -> Packing:
    own = chip.functions
    kind = KINDS[form.kind]
    fp8 = kind == "fp8"
    half = dtype.itemsize == 2
    group_size = form.group or next_power_of_two(in_features)
    scale_run = 1 if form.scattered else group_size & -group_size
    scaled_dot = form.kind == "mxfp4" and own.scaled_dot is not None and half and group_size == 32
    whole_steps = in_features % FP8_GROUP == 0 and (group_size % FP8_GROUP == 0 or not fp8)
    fp8_inputs = (form.kind == "fp8" or scaled_dot) and chip.native_fp8 and form.fp8_inputs and half and whole_steps
    pack_factor = 1
    if kind in ("int4", "mxfp4"):
        pack_factor = 2 if scaled_dot else 8
    # A family's own dots may count on 16-bit activations, and on groups of whole 32-column blocks.
    whole_blocks = _has_whole_blocks(scale_run, in_features, dtype)
    dot = None
    if scaled_dot:
        dot = own.scaled_dot
    elif fp8_inputs:
        dot = own.fp8_inputs_dot or "engine_kernels.gemm.triton_dot:weights_left_dot"
    elif whole_blocks and form.kind == "mxfp4":
        dot = own.mxfp4_dot
    elif whole_blocks:
        dot = {"int4": own.int4_dot, "fp8": own.fp8_dot}.get(kind)
    num_groups = ceil_div(in_features, group_size)
    if form.kind == "mxfp4" and not scaled_dot and num_groups > _SCALES_AT_ONCE:
        num_groups += -num_groups % _SCALES_AT_ONCE
    in_lane_order = form.kind == "int4" or (_has_mxfp4_tiles(form, in_features, dtype, chip) and not scaled_dot)
    return Packing(
        kind=kind,
        K=in_features,
        pack_factor=pack_factor,
        thread_columns={"dense": 16 // dtype.itemsize, "fp8": 16, "int8": 16}.get(kind, 32),
        row_stride=ceil_div(in_features, pack_factor),
        k_width=chip.tiles.int4_k_width if in_lane_order and whole_blocks else 8,
        group_size=group_size,
        num_groups=num_groups,
        scale_run=scale_run,
        block_rows=form.block_rows,
        zero_points=form.zero_points,
        fnuz=(fp8 or fp8_inputs) and chip.fnuz,
        fp8_inputs=fp8_inputs,
        fp8_words=fp8 and not fp8_inputs and dot is not None,
        x_left_from=64 if form.kind == "dense" or (fp8 and fp8_inputs) else _NEVER,
        functions=chip.resolve(dot=dot, gemv=_own_gemv(chip, kind, dtype, scale_run)),
        global_scale_at=4 * ceil_div(in_features, 4 * group_size) if form.kind == "nvfp4" else 0,
    )


def _own_gemv(chip: Chip, kind: str, dtype: torch.dtype, scale_run: int) -> str | None:
    return chip.functions.fp16_gemv if dtype == torch.float16 and scale_run > 1 and kind != "int8" else None


def _has_whole_blocks(scale_run: int, in_features: int, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and scale_run >= 32 and in_features % 32 == 0


def _has_mxfp4_tiles(form: WeightFormat, in_features: int, dtype: torch.dtype, chip: Chip) -> bool:
    return form.kind == "mxfp4" and bool(chip.tiles.mxfp4_matmul) and _has_whole_blocks(form.group, in_features, dtype)


def _wastes_little(inputs: int, columns: int) -> bool:
    return -inputs % columns <= inputs // 7


def _pack_words(values: Tensor, packing: Packing) -> Tensor:
    """From bytes of two neighbouring columns to words of eight, as `triton_weights` describes them."""
    if spare := -values.shape[-1] % 4:
        values = functional.pad(values, (0, spare))
    words = values.view(torch.int32)
    if words.is_meta:
        return words
    for part in words.view(-1).split(_CONVERTED_AT_ONCE // 4):
        codes = part.view(torch.uint8)
        if packing.k_width == 2:
            codes.copy_(codes.view(-1, 4, 4).transpose(1, 2).flatten())
        for distance, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
            difference = (part ^ part >> distance) & mask
            part ^= difference | difference << distance
        if packing.kind == "mxfp4":
            codes.copy_(codes & 0x70 | (codes & 7) << 1 | (codes & 8) << 4 | codes >> 7)
    return words
