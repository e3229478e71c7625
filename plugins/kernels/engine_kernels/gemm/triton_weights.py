"""Loads and unpacks weights in the layout that `Operand.pack` gives them.

A weight is row-major [N, K], and experts are further rows. A gated weight has its gate rows first and its up rows
second; a tile alternates between them, so that each pair meets in one program.

4-bit codes come in 32-bit words of eight. Nibbles j and j + 4 are a pair of neighbouring columns, so one shift and one
mask unpack two of them. A word holds four consecutive pairs or, with `PACKING.k_width` 2, every fourth pair of 32
columns. In a byte of e2m1 codes, the first has its bits where the high byte of an fp16 number wants them, 7 and 3
to 1. The second has the rest: its sign is bit 0.

With zero points, a group has one 32-bit entry: its scale in fp32, with the zero point in the lowest mantissa bits.
A row of NVFP4's e4m3 scales ends with its global scale, in fp32. Any other scale of one byte is E8M0.
A row of MXFP4's scales may be padded with ones, which `PACKING.num_groups` counts.
"""

import triton
import triton.language as tl

from engine_kernels.triton_casts import tiny_fp8

INT4_FACTOR = tl.constexpr(2.0**24)
MXFP4_FACTOR = tl.constexpr(2.0**14)
FP16_MAGIC = tl.constexpr(1024)
"""The number whose last bit in fp16 counts 1. OR-ing a code into it adds the code."""
FP16_MAGIC_PAIR = tl.constexpr(0x64006400)


@triton.jit
def weight_rows(
    pid_n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr, REPEATS: tl.constexpr = 1
) -> tl.tensor:
    """A tile's weight rows, in 64 bits. Those past the end repeat the last row, which spares the loop a mask."""
    HALVES: tl.constexpr = 2 if GATED else 1
    index = tl.arange(0, BLOCK_N * REPEATS) // REPEATS
    rows = pid_n.to(tl.int64) * (BLOCK_N // HALVES) + index // HALVES
    if N * HALVES % BLOCK_N != 0:
        rows = tl.minimum(rows, N - 1)
    return rows + index % HALVES * N


@triton.jit
def load_weights(
    row_ptrs: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    STREAMING: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K columns from column k, still packed. STREAMING weights are read once, and should not evict x."""
    JOINED: tl.constexpr = 4 if PACKING.kind == "fp8" and row_ptrs.dtype.element_ty == tl.int32 else 1
    COUNT: tl.constexpr = BLOCK_K // (PACKING.pack_factor * JOINED)
    offsets = tl.multiple_of(k // (PACKING.pack_factor * JOINED), COUNT) + tl.arange(0, COUNT)[None, :]
    mask = None if EVEN_K else offsets < PACKING.row_stride // JOINED
    if STREAMING:
        return PACKING.functions.load_streaming(row_ptrs + offsets, mask)
    else:
        return tl.load(row_ptrs + offsets, mask, None if EVEN_K else 0.0)


@triton.jit
def interleave4(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """One element of each in turn, along the last dimension."""
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def reorder_columns(values: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Takes the last dimension from the order of the packed words to that of the columns, or back."""
    if PACKING.k_width == 2:
        blocks = tl.reshape(values, (values.numel // 32, 4, 4, 2))
        return tl.reshape(tl.permute(blocks, (0, 2, 1, 3)), values.shape)
    else:
        return values


@triton.jit
def opaque_one() -> tl.tensor:
    """A 1 that the compiler cannot see, for masks that it would otherwise split. No GEMM's grid has a third axis."""
    return tl.num_programs(2)


@triton.jit
def unpack_pairs(words: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Two fp16 numbers in each integer: an int4 code / INT4_FACTOR, or an e2m1 value / MXFP4_FACTOR."""
    one = opaque_one()
    if PACKING.kind == "int4":
        return interleave4(words, words >> 4, words >> 8, words >> 12) & one * 0x000F000F
    else:
        others = words >> 3 & one * 0x0E0E0E0E | words << 7 & one * -0x7F7F7F80
        return interleave4(words << 8, others << 8, words, others) & one * -0x71FF7200


@triton.jit
def scale_row_offsets(rows: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The offset of each row's first scale."""
    if PACKING.global_scale_at > 0:
        return rows * (PACKING.global_scale_at + 4)
    elif PACKING.slices == 1:
        return rows // PACKING.block_rows * PACKING.num_groups
    else:
        blocks = rows // (PACKING.slices * PACKING.block_rows)
        return (blocks * PACKING.slices + rows % PACKING.slices) * PACKING.num_groups


@triton.jit
def scale_offsets(
    rows: tl.tensor, g_idx: tl.tensor, k: tl.tensor, PACKING: tl.constexpr, BLOCK_K: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK_K / RUN]: the offset of the scale of each run of RUN columns, from column k."""
    columns = k + tl.arange(0, BLOCK_K // RUN) * RUN
    if PACKING.K % BLOCK_K != 0:
        columns = tl.minimum(columns, PACKING.K - 1)
    group = columns.to(tl.uint32) // PACKING.group_size if g_idx is None else tl.load(g_idx + columns)
    return scale_row_offsets(rows, PACKING)[:, None] + group.to(tl.int64)[None, :]


@triton.jit
def with_global_scales(stored: tl.tensor, scales: tl.tensor, rows: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """NVFP4's scales [..., rows, runs] in fp32, times their rows' global scales. Any others stay as they are."""
    if PACKING.global_scale_at > 0:
        pointers = scales + scale_row_offsets(rows, PACKING) + PACKING.global_scale_at
        return tiny_fp8(stored) * 2.0**120 * tl.load(pointers.to(tl.pointer_type(tl.float32)))[:, None]
    else:
        return stored


@triton.jit
def load_scale_tile(
    scales: tl.tensor, g_idx: tl.tensor, rows: tl.tensor, k: tl.tensor, PACKING: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[rows, runs]: the stored scales of BLOCK_K columns from column k."""
    RUN: tl.constexpr = min(PACKING.scale_run, BLOCK_K)
    if g_idx is None and RUN == PACKING.group_size and PACKING.num_groups * RUN % BLOCK_K == 0:
        # Written so that the compiler sees them as contiguous, and prefetches them with the weights.
        groups = tl.multiple_of(k // RUN, BLOCK_K // RUN) + tl.arange(0, BLOCK_K // RUN)
        stored = tl.load(scales + scale_row_offsets(rows, PACKING)[:, None] + groups[None, :])
    else:
        stored = tl.load(scales + scale_offsets(rows, g_idx, k, PACKING, BLOCK_K, RUN))
    return with_global_scales(stored, scales, rows, PACKING)


@triton.jit
def unpack_scales(stored: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The scales in fp32."""
    if stored.dtype == tl.uint8:
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif PACKING.zero_points:
        return (stored & (-256 if PACKING.kind == "int8" else -32)).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def unpack_zero_points(stored: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The zero points in fp32, from the stored scales. Symmetric int8 has none."""
    if PACKING.zero_points and PACKING.kind == "int8":
        return (stored & 255).to(tl.float32) - 128
    elif PACKING.zero_points:
        return (stored & 31).to(tl.float32)
    else:
        return tl.full(stored.shape, 8, tl.float32)
