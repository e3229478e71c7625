"""Chooses a linear layer's tile and split-K for each range of token counts."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from engine.plugin import LinearSpec
from engine_kernels.chip import Chip
from engine_kernels.gemm.operand import Operand, Packing
from engine_kernels.tiles import MatmulTile, ceil_div

_MOST_SPLITS = 8
_FEWEST_STEPS = 4  # of a split's loop; with fewer, its loads never overlap
_SHORT_K = 2048
_LONG_K = 1024
_MULTIPLES = (1, 1.5, 2, 4, 16, 64)  # of the last tile's tokens: the batches for which a smaller tile is considered
_TALL = 64  # tokens
_MOST_WARPS = 8


class Tiling(NamedTuple):
    """One compiled form of the tiled GEMM."""

    tile_index: int
    """Among the family's tiles."""
    tile: MatmulTile
    packing: Packing
    slices: int
    split_k: int
    num_pid_n: int
    most_tokens: int
    raw_input: bool = False
    """Whether it takes x as it is: see `Tiles.raw_input_weights`."""
    in_halves: bool = False
    """Whether it is `triton_fp8.matmul_in_halves`."""

    @property
    def scales_by_group(self) -> bool:
        """Whether the scales of FP8 activations are [groups, tokens]."""
        return self.packing.fp8_inputs and self.tile.tokens >= _TALL and self.slices == 1


def plan_tilings(operand: Operand, spec: LinearSpec, chip: Chip) -> list[Tiling]:
    """By rising `most_tokens`. Larger batches take the last, which never splits K.

    A batch takes the first tile that holds it. But where K is long and the last tile would leave most of the GPU
    idle, the tile before it goes on, with less split-K as the tokens grow.
    """
    tiles = operand.matmul_tiles
    last = len(tiles) - 1
    units = chip.target.compute_units

    def tiling(index: int, tokens: int, packing: Packing = operand.packing, slices: int = 1) -> Tiling:
        tile = tiles[index]
        while True:
            num_pid_n = ceil_div(spec.weight_rows * slices, tile.rows)
            programs = num_pid_n * ceil_div(tokens * slices, tile.tokens)
            split_k = 1 if index == last and slices == 1 else _choose_split_k(tile, programs, packing.K, units)
            if not tile.narrows or programs * split_k >= units or tile.rows <= max(tile.tokens, 2 * slices):
                return Tiling(index, tile, packing, slices, split_k, num_pid_n, tokens)
            tile = replace(tile, rows=tile.rows // 2, warps=max(tile.warps // 2, 1))

    def first_tilings(own: Operand) -> list[Tiling]:
        found = [tiling(0, tiles[0].tokens, own.packing)] if last else []
        slices = chip.tiles.slices
        if slices > 1 and (sliced := own.sliced(slices, tiles[0].depth)):
            found.insert(0, tiling(0, tiles[0].tokens // slices, sliced, slices))
        return found

    tilings = first_tilings(operand)
    if _wants_raw_input(operand, spec, chip):
        for index, raw in enumerate(first_tilings(operand.without_fp8_inputs())):
            if raw.split_k == 1 or not spec.norm:  # a norm needs whole rows
                tilings[index] = raw._replace(raw_input=True)
    tilings += [tiling(index, tiles[index].tokens) for index in range(1, last)]
    if last > 0 and spec.in_features >= _LONG_K:
        for multiple in _MULTIPLES:
            programs = ceil_div(spec.weight_rows, tiles[last].rows) * multiple
            if 2 * programs >= units * tiles[last].programs_per_unit:
                break
            stretched = tiling(last - 1, int(tiles[last].tokens * multiple))
            if stretched.split_k == tilings[-1].split_k and not tilings[-1].raw_input:
                tilings.pop()
            tilings.append(stretched)
    tilings.append(tiling(last, tiles[last].tokens))
    return [_choose_halves(each, spec) for each in tilings]


def splits_off_rest(tiling: Tiling, chip: Chip) -> bool:
    """Whether a last BLOCK_M that is half empty is worth a second launch, which reads the weight again.

    It is for 4-bit weights, if the programs of one BLOCK_M make about a whole wave.
    """
    wave = chip.target.compute_units * tiling.tile.programs_per_unit
    return tiling.packing.pack_factor > 1 and 4 * tiling.num_pid_n >= 3 * wave


def _choose_halves(tiling: Tiling, spec: LinearSpec) -> Tiling:
    """Honours a tile's `halves` if the weight suits `triton_fp8`. Otherwise twice the warps hold its registers."""
    tile, packing = tiling.tile, tiling.packing
    if not (tile.halves and packing.kind == "fp8" and tiling.scales_by_group):
        return tiling
    outputs = tile.rows // (1 + spec.gated)
    in_one_block = packing.num_groups == 1 or packing.block_rows % outputs == 0
    whole_gates = not spec.gated or spec.out_features % outputs == 0
    if in_one_block and whole_gates and tiling.split_k == 1 and spec.weight_rows * packing.row_stride < 2**31:
        return tiling._replace(in_halves=True)
    return tiling._replace(tile=replace(tile, warps=min(2 * tile.warps, _MOST_WARPS)))


def square_group_m(tile: MatmulTile, chip: Chip) -> int:
    """The GROUP_M with which the programs that run at once on an XCD read the fewest bytes: they cover a square."""
    programs = chip.target.compute_units // chip.num_xcds * tile.programs_per_unit
    return max(math.isqrt(programs * tile.rows // tile.tokens), 1)


def _wants_raw_input(operand: Operand, spec: LinearSpec, chip: Chip) -> bool:
    most_weights = chip.tiles.raw_input_weights * chip.target.compute_units
    if operand.is_scaled or spec.weight_rows * spec.in_features > most_weights:
        return False
    if spec.norm:
        return spec.dtype == spec.input_dtype == torch.bfloat16  # before rstd, the values could overflow fp16
    return operand.packing.fp8_inputs


def _choose_split_k(tile: MatmulTile, programs: int, columns: int, units: int) -> int:
    if columns <= _SHORT_K and 8 * programs >= units:
        return 1  # the launch that sums the splits would cost what they save
    steps = ceil_div(columns, tile.depth)
    room = units * tile.programs_per_unit // programs
    most = max(min(room, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    return next(split_k for split_k in range(most, 0, -1) if steps % split_k == 0)
