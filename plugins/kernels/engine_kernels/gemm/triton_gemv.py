"""The main loop of a GEMV, dense or by expert, in any weight format.

Only the weight's bytes count, so there are no matrix instructions: a thread loads 128 bits of each row, and multiplies
them by its own columns of x. A quantized weight is limited by the instructions spent on each code, so as much as
possible is done to x, which all rows share, or to the sum of a run: the columns of one thread that share a scale.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_weights import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    MXFP4_FACTOR,
    interleave4,
    load_weights,
    opaque_one,
    reorder_columns,
    scale_offsets,
    split_pairs,
    unpack_pairs,
    unpack_scales,
    unpack_zero_points,
)
from engine_kernels.triton_casts import load_inside, tiny_fp8, widen_fp8

# Codes that are only masked or moved are tiny numbers. x grows by this power of two, to keep the results normal.
_GROWTH = tl.constexpr(90)


@triton.jit
def _runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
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
    elif PACKING.kind == "fp8" and not PACKING.native:
        tile = tiny_fp8(weights)
        inputs *= 2.0**_GROWTH
    else:
        tile = weights.to(tl.float32)
    return tl.sum(_runs(tile * inputs, RUN), 3)


@triton.jit
def _rescale(sums: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.kind == "int4":
        return sums * 2.0 ** (149 - _GROWTH)
    elif PACKING.kind == "mxfp4":
        return sums * MXFP4_FACTOR
    elif PACKING.kind == "fp8" and not PACKING.native:
        return sums * 2.0 ** ((119 if PACKING.fnuz else 120) - _GROWTH)
    else:
        return sums


@triton.jit
def _to_pairs(values: tl.tensor) -> tl.tensor:
    low, high = tl.split(_runs(values.to(tl.float16).to(tl.uint16, bitcast=True), 2))
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.jit
def _dot2(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the dot products of fp16 pairs to `sums`. Neighbouring pairs go to the same sum."""
    if left.shape[2] == sums.shape[2]:
        text: tl.constexpr = "v_dot2_f32_f16 $0, $1, $2, $3"
        return tl.inline_asm_elementwise(text, "=v,v,v,v", [left, right, sums], tl.float32, True, 1)
    else:
        left_evens, left_odds = tl.split(_runs(left, 2))
        right_evens, right_odds = tl.split(_runs(right, 2))
        return _dot2(left_odds, right_odds, _dot2(left_evens, right_evens, sums))


@triton.jit
def _dot2_sums(weights: tl.tensor, inputs: tl.tensor, PACKING: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The sum of each run, by `v_dot2_f32_f16`: two fp16 multiplications an instruction."""
    if PACKING.kind == "dense":
        pairs = _to_pairs(weights)
    elif PACKING.kind == "fp8":
        pairs = _to_pairs(widen_fp8(weights, tl.float16, PACKING))
    elif PACKING.kind == "int4":
        pairs = unpack_pairs(weights, PACKING) | FP16_MAGIC_PAIR
    else:
        pairs = _to_pairs(split_pairs(unpack_pairs(weights, PACKING)) * MXFP4_FACTOR)
    sums = tl.zeros((inputs.shape[0], weights.shape[1], inputs.shape[2] // RUN), tl.float32)
    return _dot2(pairs, _to_pairs(inputs), sums)


@triton.jit
def _rstd(x: tl.tensor, EPSILON: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((x.shape[0], 1, COLUMNS), tl.float32)
    for k in range(0, K, COLUMNS):
        columns = k + tl.arange(0, COLUMNS)[None, None, :]
        inputs = load_inside(x + columns, columns < K, K % COLUMNS == 0).to(tl.float32)
        squares += inputs * inputs
    return tl.rsqrt(tl.sum(squares, 2, keep_dims=True) / K + EPSILON)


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
def _load_columns(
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
def gemv_rows(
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
    if norm_weight is not None and PACKING.dot2:  # fp16 cannot hold x until it is normalised
        rstd = _rstd(x, EPSILON, PACKING.K, COLUMNS)
    for k in tl.range(0, PACKING.K, COLUMNS, num_stages=STAGES):
        x_tile = _load_columns(x, k, PACKING, COLUMNS, SWIZZLED, False)
        if norm_weight is not None:
            norm_tile = _load_columns(norm_weight, k, PACKING, COLUMNS, SWIZZLED, True)
        if scales is not None:
            # Loaded as a flat vector, each scale arrives in the thread that needs it.
            offsets = tl.ravel(scale_offsets(rows, g_idx, k, PACKING, COLUMNS, RUN))
            stored_scales = tl.reshape(tl.load(scales + offsets), (1, rows.shape[0], COLUMNS // RUN))
        # Where layouts meet, the compiler keeps that of the last load. So if anything moves, it is x.
        weights = load_weights(pointers, k, PACKING, COLUMNS, EVEN_K, True)
        inputs = x_tile.to(tl.float32)
        if norm_weight is not None:
            if PACKING.dot2:
                inputs *= rstd
            else:
                squares += tl.sum(_runs(inputs * inputs, SQUARED), 3)
            inputs *= norm_tile
        inputs = reorder_columns(inputs, PACKING)
        if PACKING.dot2:
            inputs = inputs.to(tl.float16).to(tl.float32)
            runs = _dot2_sums(weights, inputs, PACKING, RUN)
        else:
            runs = _fma_sums(weights, inputs, PACKING, RUN)
        if PACKING.kind == "int4":
            totals = tl.sum(_runs(inputs, RUN), 3)
            zero_points = unpack_zero_points(stored_scales, PACKING)
            if PACKING.dot2:
                runs -= (zero_points + FP16_MAGIC) * totals
            else:
                runs -= zero_points * (totals * 2.0 ** (_GROWTH - 149))
        sums += runs if scales is None else runs * unpack_scales(stored_scales, PACKING)
    result = tl.sum(sums, 2) if PACKING.dot2 else _rescale(tl.sum(sums, 2), PACKING)
    if norm_weight is not None and not PACKING.dot2:
        result *= tl.rsqrt(tl.sum(squares, 2) / PACKING.K + EPSILON)
    return result
