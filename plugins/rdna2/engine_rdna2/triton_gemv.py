"""RDNA2's GEMV, for one token or a few, on `v_dot2_f32_f16`: two fp16 multiplications and an fp32 sum an instruction.

A pair of weights is unpacked once, and then costs each token one instruction. The instruction is inline assembly, which
is not safe on CDNA: there the compiler must know of a dot instruction, to add waits after it.
"""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    MXFP4_FACTOR,
    load_columns,
    load_inside,
    load_run_scales,
    load_weights,
    reorder_columns,
    split_pairs,
    split_runs,
    unpack_pairs,
    unpack_scales,
    unpack_zero_points,
    widen_fp8_by_bits,
)


@triton.jit
def _to_pairs(values: tl.tensor) -> tl.tensor:
    low, high = tl.split(split_runs(values.to(tl.float16).to(tl.uint16, bitcast=True), 2))
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.jit
def _dot2(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the dot products of fp16 pairs to `sums`. Neighbouring pairs go to the same sum."""
    if left.shape[2] == sums.shape[2]:
        text: tl.constexpr = "v_dot2_f32_f16 $0, $1, $2, $3"
        return tl.inline_asm_elementwise(text, "=v,v,v,v", [left, right, sums], tl.float32, True, 1)
    else:
        left_evens, left_odds = tl.split(split_runs(left, 2))
        right_evens, right_odds = tl.split(split_runs(right, 2))
        return _dot2(left_odds, right_odds, _dot2(left_evens, right_evens, sums))


@triton.jit
def _weight_pairs(weights: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Two unscaled weights in each integer. An int4 code is FP16_MAGIC too large."""
    if PACKING.kind == "dense":
        return _to_pairs(weights)
    elif PACKING.kind == "fp8":
        return _to_pairs(widen_fp8_by_bits(weights, tl.float16, PACKING.fnuz))
    elif PACKING.kind == "int4":
        return unpack_pairs(weights, PACKING) | FP16_MAGIC_PAIR
    else:
        return _to_pairs(split_pairs(unpack_pairs(weights, PACKING)) * MXFP4_FACTOR)


@triton.jit
def _rstd(x: tl.tensor, EPSILON: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((x.shape[0], 1, COLUMNS), tl.float32)
    for k in range(0, K, COLUMNS):
        columns = k + tl.arange(0, COLUMNS)[None, None, :]
        inputs = load_inside(x + columns, columns < K, K % COLUMNS == 0).to(tl.float32)
        squares += inputs * inputs
    return tl.rsqrt(tl.sum(squares, 2, keep_dims=True) / K + EPSILON)


@triton.jit
def dot2_gemv(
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
    """[tokens, rows] in fp32. fp16 cannot hold the residual until it is normalised, so rstd takes a pass of its own."""
    RUN: tl.constexpr = min(PACKING.scale_run, PACKING.thread_columns)
    x += tokens[:, None, None] * PACKING.K
    pointers = values + rows[None, :, None] * PACKING.row_stride
    sums = tl.zeros((tokens.shape[0], rows.shape[0], COLUMNS // RUN), tl.float32)
    if norm_weight is not None:
        rstd = _rstd(x, EPSILON, PACKING.K, COLUMNS)
    for k in tl.range(0, PACKING.K, COLUMNS, num_stages=STAGES):
        inputs = load_columns(x, k, PACKING, COLUMNS, SWIZZLED, False).to(tl.float32)
        if norm_weight is not None:
            inputs = inputs * rstd * load_columns(norm_weight, k, PACKING, COLUMNS, SWIZZLED, True)
        if scales is not None:
            stored = load_run_scales(scales, g_idx, rows, k, PACKING, COLUMNS, RUN)
        weights = load_weights(pointers, k, PACKING, COLUMNS, PACKING.K % COLUMNS == 0, True)
        inputs = reorder_columns(inputs, PACKING).to(tl.float16).to(tl.float32)
        runs = _dot2(_weight_pairs(weights, PACKING), _to_pairs(inputs), tl.zeros_like(sums))
        if PACKING.kind == "int4":
            runs -= (unpack_zero_points(stored, PACKING) + FP16_MAGIC) * tl.sum(split_runs(inputs, RUN), 3)
        sums += runs if scales is None else runs * unpack_scales(stored, PACKING)
    return tl.sum(sums, 2)
