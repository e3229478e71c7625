"""The main loop of a GEMV, dense or by expert, in any weight format.

Only the weight's bytes count, so there are no matrix instructions: a thread loads 128 bits of each row, and multiplies
them by its own columns of x. A quantized weight is limited by the instructions spent on each code, so as much as
possible is done to x, which all rows share, or to the sum of a run: the columns of one thread that share a scale.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_weights import (
    MXFP4_FACTOR,
    interleave4,
    load_weights,
    opaque_one,
    reorder_columns,
    scale_offsets,
    unpack_pairs,
    unpack_scales,
    unpack_zero_points,
    with_global_scales,
)
from engine_kernels.triton_casts import load_inside, split_pairs, tiny_fp8

# Codes that are only masked or moved are tiny numbers. x grows by this power of two, to keep the results normal.
_GROWTH = tl.constexpr(90)


@triton.jit
def split_runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """From [tokens, rows, columns] to [tokens, rows, runs, RUN]."""
    return tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // RUN, RUN))


@triton.jit
def _fma_sums(weights: tl.tensor, inputs: tl.tensor, PACKING: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The sum of each run, by fp32 FMAs, without the factor that `_rescale` applies."""
    if PACKING.kind == "int4":
        # In place, the k-th code of a half is a subnormal number: the code × 16ᵏ × 2⁻¹⁴⁹.
        low = weights
        high = weights.to(tl.uint32) >> 16
        mask = 0xF * opaque_one()
        evens = interleave4(low & mask, low & mask << 4, low & mask << 8, low & mask << 12)
        odds = interleave4(high & mask, high & mask << 4, high & mask << 8, high & mask << 12).to(tl.int32)
        tile = tl.interleave(evens, odds).to(tl.float32, bitcast=True)
        powers = 127 + _GROWTH - tl.arange(0, inputs.shape[2]) % 8 // 2 * 4
        inputs *= (powers << 23).to(tl.float32, bitcast=True)[None, None, :]
    elif PACKING.kind == "mxfp4":
        tile = split_pairs(unpack_pairs(weights, PACKING)).to(tl.float32)
    elif weights.dtype == tl.uint8:
        tile = tiny_fp8(weights)
        inputs *= 2.0**_GROWTH
    else:
        tile = weights.to(tl.float32)
    return tl.sum(split_runs(tile * inputs, RUN), 3)


@triton.jit
def _rescale(sums: tl.tensor, stored: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.kind == "int4":
        return sums * 2.0 ** (149 - _GROWTH)
    elif PACKING.kind == "mxfp4":
        return sums * MXFP4_FACTOR
    elif stored == tl.uint8:
        return sums * 2.0 ** ((119 if PACKING.fnuz else 120) - _GROWTH)
    else:
        return sums


@triton.jit
def _load_by_thread(
    pointers: tl.tensor, mask: tl.tensor, LENGTH: tl.constexpr, STEP: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """[1, threads, LENGTH]: each thread's columns, in pieces of 128 bits that are STEP apart.

    One load would spread the pieces over neighbouring threads. Loaded one by one, they all arrive in the same thread.
    """
    PIECE: tl.constexpr = 128 // pointers.dtype.element_ty.primitive_bitwidth
    if LENGTH <= PIECE:
        return load_inside(pointers + tl.arange(0, LENGTH)[None, None, :], mask, EVEN_K)
    else:
        low = _load_by_thread(pointers, mask, LENGTH // 2, STEP, EVEN_K)
        high = _load_by_thread(pointers + LENGTH // 2 // PIECE * STEP, mask, LENGTH // 2, STEP, EVEN_K)
        return tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (1, pointers.shape[1], LENGTH))


@triton.jit
def load_columns(
    vector: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    IS_NORM: tl.constexpr,
) -> tl.tensor:
    """COLUMNS of x or of a norm weight. If SWIZZLED, each thread loads those for which it has weights.

    A norm weight is then in the order of `Operand.swizzle`.
    """
    EVEN_K: tl.constexpr = PACKING.K % COLUMNS == 0
    if SWIZZLED:
        THREADS: tl.constexpr = PACKING.K // PACKING.thread_columns
        PIECE: tl.constexpr = 128 // vector.dtype.element_ty.primitive_bitwidth
        threads = k // PACKING.thread_columns + tl.arange(0, COLUMNS // PACKING.thread_columns)[None, :, None]
        pointers = vector + threads * (PIECE if IS_NORM else PACKING.thread_columns)
        values = _load_by_thread(
            pointers, threads < THREADS, PACKING.thread_columns, PIECE * THREADS if IS_NORM else PIECE, EVEN_K
        )
        return tl.reshape(values, (1, 1, COLUMNS))
    else:
        columns = k + tl.arange(0, COLUMNS)[None, None, :]
        return load_inside(vector + columns, columns < PACKING.K, EVEN_K)


@triton.jit
def load_run_scales(
    scales: tl.tensor,
    g_idx: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[1, rows, runs]: the stored scales. Loaded as a flat vector, each arrives in the thread that needs it."""
    offsets = tl.ravel(scale_offsets(rows, g_idx, k, PACKING, COLUMNS, RUN))
    stored = tl.reshape(tl.load(scales + offsets), (1, rows.shape[0], COLUMNS // RUN))
    return with_global_scales(stored, scales, rows, PACKING)


@triton.jit
def fma_gemv(
    x: tl.tensor,
    tokens: tl.tensor,
    norm_weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    rows: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows] in fp32. The program sees all of x, so RMSNorm is nearly free: rstd is a factor at the end."""
    TOKENS: tl.constexpr = tokens.shape[0]
    EVEN_K: tl.constexpr = PACKING.K % COLUMNS == 0
    RUN: tl.constexpr = min(PACKING.scale_run, PACKING.thread_columns)
    x += tokens[:, None, None] * PACKING.K
    pointers = values + rows[None, :, None] * PACKING.row_stride
    sums = tl.zeros((TOKENS, rows.shape[0], COLUMNS // RUN), tl.float32)
    SQUARED: tl.constexpr = PACKING.thread_columns if SWIZZLED else min(RUN, 4)
    squares = tl.zeros((TOKENS, 1, COLUMNS // SQUARED), tl.float32)
    for k in tl.range(0, PACKING.K, COLUMNS, num_stages=STAGES):
        x_tile = load_columns(x, k, PACKING, COLUMNS, SWIZZLED, False)
        if norm_weight is not None:
            norm_tile = load_columns(norm_weight, k, PACKING, COLUMNS, SWIZZLED, True)
        if scales is not None:
            stored_scales = load_run_scales(scales, g_idx, rows, k, PACKING, COLUMNS, RUN)
        # Where layouts meet, the compiler keeps that of the last load. So if anything moves, it is x.
        weights = load_weights(pointers, k, PACKING, COLUMNS, EVEN_K, True)
        inputs = x_tile.to(tl.float32)
        if norm_weight is not None:
            squares += tl.sum(split_runs(inputs * inputs, SQUARED), 3)
            inputs *= norm_tile
        inputs = reorder_columns(inputs, PACKING)
        runs = _fma_sums(weights, inputs, PACKING, RUN)
        if PACKING.kind == "int4":
            totals = tl.sum(split_runs(inputs, RUN), 3)
            runs -= unpack_zero_points(stored_scales, PACKING) * (totals * 2.0 ** (_GROWTH - 149))
        elif PACKING.zero_points:
            runs -= unpack_zero_points(stored_scales, PACKING) * tl.sum(split_runs(inputs, RUN), 3)
        sums += runs if scales is None else runs * unpack_scales(stored_scales, PACKING)
    result = _rescale(tl.sum(sums, 2), values.dtype.element_ty, PACKING)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares, 2) / PACKING.K + EPSILON)
    return result
