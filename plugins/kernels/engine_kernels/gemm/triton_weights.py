"""Reads a weight as `Operand.pack` leaves it.

It is row-major, and experts are further rows. A gated weight has its gate rows first and its up rows second; a tile
takes them in turns, so that each pair meets in one program. 4-bit codes come in words of eight, the even columns in
the low half, so that one shift and one mask decode two neighbours. In a byte of e2m1 codes, the first has its bits
where the high byte of an fp16 number wants them, 7 and 3 to 1. The second has the rest: its sign is bit 0.
"""

import triton
import triton.language as tl

INT4_FACTOR, MXFP4_FACTOR = tl.constexpr(2.0**24), tl.constexpr(2.0**14)
INT4_BASE, INT4_BASES = tl.constexpr(1024), tl.constexpr(0x64006400)
"""A number whose last bit in fp16 counts 1, and a pair of it. With a code in its low bits, it is not subnormal."""


@triton.jit
def weight_rows(
    tile: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr = 1
) -> tl.tensor:
    """A tile's rows, in 64 bits. Those past the end repeat the last, which spares the loop a mask."""
    EACH: tl.constexpr = 2 if GATED else 1
    index = tl.arange(0, ROWS * REPEATS) // REPEATS
    rows = tile.to(tl.int64) * (ROWS // EACH) + index // EACH
    if OUTPUTS * EACH % ROWS != 0:
        rows = tl.minimum(rows, OUTPUTS - 1)
    return rows + index % EACH * OUTPUTS


@triton.jit
def load_stored(
    starts: tl.tensor,
    first: tl.tensor,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns of the rows at `starts`, as they are stored. What is read ONCE should not push x out of a cache."""
    COUNT: tl.constexpr = WIDTH // PACKING.each
    places = tl.multiple_of(first // PACKING.each, COUNT) + tl.arange(0, COUNT)[None, :]
    MODIFIER: tl.constexpr = ".cg" if ONCE and not PACKING.nvidia else ""  # each back end heeds one of the two
    POLICY: tl.constexpr = "evict_first" if ONCE and PACKING.nvidia else ""
    if EVEN:
        return tl.load(starts + places, cache_modifier=MODIFIER, eviction_policy=POLICY)
    else:
        inside = places < PACKING.row_length
        return tl.load(starts + places, inside, 0.0, cache_modifier=MODIFIER, eviction_policy=POLICY)


@triton.jit
def in_turns(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def opaque_one() -> tl.tensor:
    """For masks, which the compiler would otherwise split up. No product's grid has a third dimension."""
    return tl.num_programs(2)


@triton.jit
def code_pairs(words: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Two fp16 numbers to an integer: an int4 code / INT4_FACTOR, or an e2m1 value / MXFP4_FACTOR."""
    one = opaque_one()
    if PACKING.kind == "int4":
        return in_turns(words, words >> 4, words >> 8, words >> 12) & one * 0x000F000F
    else:
        others = words >> 3 & one * 0x0E0E0E0E | words << 7 & one * -0x7F7F7F80
        return in_turns(words << 8, others << 8, words, others) & one * -0x71FF7200


@triton.jit
def from_pairs(pairs: tl.tensor) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def first_scales(rows: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Where each row's scales start."""
    if PACKING.slices == 1:
        return rows // PACKING.block_rows * PACKING.groups
    else:
        blocks = rows // (PACKING.slices * PACKING.block_rows)
        return (blocks * PACKING.slices + rows % PACKING.slices) * PACKING.groups


@triton.jit
def scale_places(
    rows: tl.tensor, groups: tl.tensor, first: tl.tensor, PACKING: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """For each row, where the scale of each run of RUN columns is."""
    columns = first + tl.arange(0, WIDTH // RUN) * RUN
    if PACKING.inputs % WIDTH != 0:
        columns = tl.minimum(columns, PACKING.inputs - 1)
    group = columns.to(tl.uint32) // PACKING.group if groups is None else tl.load(groups + columns)
    return first_scales(rows, PACKING)[:, None] + group.to(tl.int64)[None, :]


@triton.jit
def load_scales(pointers: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    scales = tl.load(pointers)
    if PACKING.kind == "mxfp4":
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def load_zeros(zeros: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.full((1, 1), 8, tl.float32) if zeros is None else tl.load(zeros + places).to(tl.float32)
