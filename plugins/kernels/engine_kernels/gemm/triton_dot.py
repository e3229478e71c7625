"""The main loop of a tiled GEMM, dense or grouped, in any weight format.

The weight is the dot's left operand, because matrix instructions are narrow only on the right, and Hopper's take only
the left one from registers. With many tokens and nothing to dequantize it is the right one, so that the result needs
no transposing.

Weights that are dequantized go through a dot that the family chooses: see `Functions`.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_weights import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    INT4_FACTOR,
    MXFP4_FACTOR,
    load_scale_tile,
    load_weights,
    reorder_columns,
    scale_row_offsets,
    unpack_pairs,
    unpack_scales,
    unpack_zero_points,
)
from engine_kernels.triton_casts import cut_to_bf16, split_pairs, tiny_fp8

# Truncating a value that was raised by this much errs by at most 0.71 ulp of bf16, where rounding errs by 0.5.
_NUDGE = tl.constexpr(1 + 2.0**-8.5)


@triton.jit
def _dequantize(
    weights: tl.tensor, stored_scales: tl.tensor, dtype: tl.constexpr, PACKING: tl.constexpr, TRUNCATE: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] in `dtype`. A format's constant factor goes into the scales, so a weight costs one FMA."""
    BLOCK_N: tl.constexpr = weights.shape[0]
    BLOCK_K: tl.constexpr = weights.shape[1] * PACKING.pack_factor
    BY_RUN: tl.constexpr = (BLOCK_N, stored_scales.shape[1], BLOCK_K // stored_scales.shape[1])
    scales = unpack_scales(stored_scales, PACKING)[:, :, None] * (_NUDGE if TRUNCATE else 1.0)
    zero_points = unpack_zero_points(stored_scales, PACKING)[:, :, None]
    if PACKING.kind == "int4" and dtype == tl.float16:  # two weights an instruction
        codes = reorder_columns(split_pairs(unpack_pairs(weights, PACKING) | FP16_MAGIC_PAIR), PACKING)
        tile = (tl.reshape(codes, BY_RUN) - (zero_points + FP16_MAGIC).to(dtype)) * scales.to(dtype)
    else:
        if PACKING.pack_factor > 1:
            codes = reorder_columns(split_pairs(unpack_pairs(weights, PACKING)), PACKING)
            factor = MXFP4_FACTOR if PACKING.kind == "mxfp4" else INT4_FACTOR
        elif weights.dtype != tl.uint8:
            codes = weights
            factor = 1.0
        else:
            codes = tiny_fp8(weights)
            factor = 2.0 ** (119 if PACKING.fnuz else 120)
        tile = tl.reshape(codes, BY_RUN).to(tl.float32)
        if PACKING.kind == "mxfp4" and TRUNCATE:  # an FMA can also widen its operand, which a multiplication cannot
            tile = tl.fma(tile, scales * factor, 0.0)
        else:
            tile *= scales * factor
        if PACKING.kind == "int4" or PACKING.zero_points:
            tile -= zero_points * scales
    result = tl.reshape(cut_to_bf16(tile) if TRUNCATE else tile.to(dtype), (BLOCK_N, BLOCK_K))
    return PACKING.functions.pin_layout(result) if weights.dtype == tl.uint8 or weights.dtype == tl.int8 else result


@triton.jit
def dequantize_rounded(weights: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    return _dequantize(weights, scales, dtype, PACKING, False)


@triton.jit
def dequantize_cut(weights: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """For a chip with no instruction that rounds to bf16."""
    return _dequantize(weights, scales, dtype, PACKING, dtype == tl.bfloat16)


@triton.jit
def dequantize_dot(
    weights: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """The dot for any format: dequantizes each weight."""
    return tl.dot(PACKING.functions.dequantize(weights, scales, x.dtype, PACKING), x.T, acc, input_precision="ieee")


@triton.jit
def weights_left_dot(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The dot for FP8 weights and FP8 activations."""
    return tl.dot(weights, x.T)


@triton.jit
def _fp8_scales(scales: tl.tensor, rows: tl.tensor, k: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return tl.load(scales + scale_row_offsets(rows, PACKING) + k // PACKING.group_size)


@triton.jit
def _fp8_tile_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N]. If each half of a tile lies in one block, there are two scalars, and a sum costs one FMA."""
    BLOCK_N: tl.constexpr = rows.shape[0]
    HALF: tl.constexpr = BLOCK_N // 2
    if PACKING.block_rows % HALF == 0 and N % (HALF if GATED else BLOCK_N) == 0 and PACKING.slices == 1:
        result = tl.zeros((BLOCK_N,), tl.float32) + _fp8_scales(scales, first_row, k, PACKING)
        if GATED or PACKING.block_rows % BLOCK_N != 0:
            second = _fp8_scales(scales, first_row + (N if GATED else HALF), k, PACKING)
            index = tl.arange(0, BLOCK_N)
            result = tl.where(index % 2 == 0 if GATED else index < HALF, result, second)
        return result
    else:
        return _fp8_scales(scales, rows, k, PACKING)


@triton.jit
def load_activations(
    x_rows: tl.tensor,
    valid: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK_K] from column k of the rows at `x_rows` [BLOCK_M, 1]. Those not `valid` repeat one that is."""
    columns = k + tl.arange(0, BLOCK_K)[None, :]
    return PACKING.functions.load_tokens(x_rows + columns, valid, columns < PACKING.K, EVEN_K)


@triton.jit
def zero_acc(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    return tl.zeros((BLOCK_M, BLOCK_N) if BLOCK_M >= PACKING.x_left_from else (BLOCK_N, BLOCK_M), tl.float32)


@triton.jit
def accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """One step: adds the tile x [BLOCK_M, BLOCK_K], times the weight's `rows` from column k, to acc."""
    BLOCK_M: tl.constexpr = x.shape[0]
    BLOCK_K: tl.constexpr = x.shape[1]
    X_LEFT: tl.constexpr = BLOCK_M >= PACKING.x_left_from
    row_ptrs = values + rows[:, None] * PACKING.row_stride
    if PACKING.fp8_words:
        row_ptrs = row_ptrs.to(tl.pointer_type(tl.int32), bitcast=True)
    weights = load_weights(row_ptrs, k, PACKING, BLOCK_K, EVEN_K, BLOCK_M < 64)
    if scales is None and X_LEFT:
        acc = tl.dot(x, weights.T, acc, input_precision="ieee")
    elif scales is None:
        acc = tl.dot(weights, x.T, acc, input_precision="ieee")
    elif PACKING.fp8_inputs and PACKING.kind == "mxfp4":
        exponents = load_scale_tile(scales, g_idx, rows, k, PACKING, BLOCK_K)
        acc += PACKING.functions.dot(weights, exponents, x, None, PACKING) * x_scales[None, :]
    elif PACKING.fp8_inputs:
        if PACKING.num_groups == 1:  # `finish_acc` applies them
            w_scales = tl.full(rows.shape, 1, tl.float32)
        else:
            w_scales = _fp8_tile_scales(scales, rows, first_row, k, PACKING, N, GATED)
        weights = weights.to(x.dtype, bitcast=True)
        if X_LEFT:
            acc += tl.dot(x, weights.T) * (x_scales[:, None] * w_scales[None, :])
        else:
            acc += PACKING.functions.dot(weights, x) * (w_scales[:, None] * x_scales[None, :])
    else:
        stored_scales = load_scale_tile(scales, g_idx, rows, k, PACKING, BLOCK_K)
        acc = PACKING.functions.await_dot(PACKING.functions.dot(weights, stored_scales, x, acc, PACKING))
    return acc


@triton.jit
def finish_acc(
    acc: tl.tensor, scales: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """The accumulator as [BLOCK_M, BLOCK_N], with per-channel FP8 scales applied."""
    result = acc if BLOCK_M >= PACKING.x_left_from else tl.trans(acc)
    if PACKING.fp8_inputs and PACKING.kind == "fp8" and PACKING.num_groups == 1:
        result *= _fp8_scales(scales, rows, 0, PACKING)[None, :]
    return result


@triton.jit
def _sum_slices(acc: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """acc has every slice of a token times every slice of a row. Sums those where the two are the same slice."""
    same = tl.arange(0, acc.shape[0])[:, None] % SLICES == tl.arange(0, acc.shape[1])[None, :] % SLICES
    SHAPE: tl.constexpr = (acc.shape[0] // SLICES, SLICES, acc.shape[1] // SLICES, SLICES)
    return tl.sum(tl.sum(tl.reshape(tl.where(same, acc, 0), SHAPE), 3), 1)


@triton.jit
def gemm_tile(
    x_rows: tl.tensor,
    x_scale_ptrs: tl.tensor,
    x_scale_stride: tl.tensor,
    valid: tl.tensor,
    norm_weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    rows: tl.tensor,
    k_start: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    K_SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M / SLICES, rows / SLICES] in fp32: the GEMM of `x_rows` [BLOCK_M, 1] over K_SPAN columns from `k_start`.

    A batch that leaves most of a tile empty can use the rest: each row of x and of the weight then counts as SLICES
    shorter rows, which is what PACKING describes. That gives more programs with shorter loops, as split-K does, but
    the dot does no more work, and a program holds all the parts of its sums.

    If x is FP8, `x_scale_ptrs` point to each token's first scale, and its next ones are `x_scale_stride` apart.
    A `norm_weight` needs all of K. It multiplies x in the loop, and rstd the result.
    """
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    first_row = tl.min(rows)
    acc = zero_acc(BLOCK_M, rows.shape[0], PACKING)
    if norm_weight is not None:
        squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        norm_rows = norm_weight + tl.arange(0, BLOCK_M)[:, None] % SLICES * PACKING.K
    # Given here, num_stages also prefetches the loads that feed no dot, such as FP8 scales.
    for done in tl.range(0, K_SPAN, BLOCK_K, num_stages=STAGES):
        k = tl.multiple_of(k_start + done, BLOCK_K)
        x = load_activations(x_rows, valid, k, PACKING, BLOCK_K, EVEN_K)
        if norm_weight is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            x = (wide * load_activations(norm_rows, valid, k, PACKING, BLOCK_K, EVEN_K)).to(x.dtype)
        x_scales = tl.load(x_scale_ptrs + k // BLOCK_K * x_scale_stride) if PACKING.fp8_inputs else None
        acc = accumulate(acc, x, x_scales, values, scales, g_idx, rows, first_row, k, PACKING, N, GATED, EVEN_K)
    result = finish_acc(acc, scales, rows, BLOCK_M, PACKING)
    if SLICES > 1:
        result = _sum_slices(result, SLICES)
    if norm_weight is not None:
        sums = tl.sum(tl.reshape(tl.sum(squares, 1), (BLOCK_M // SLICES, SLICES)), 1)
        result *= tl.rsqrt(sums / (PACKING.K * SLICES) + EPSILON)[:, None]
    return result
