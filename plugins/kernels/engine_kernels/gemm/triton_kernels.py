"""The GEMMs of a linear layer. x is [M, K], the weight [N, K] or gated [2 × N, K], and out [M, N]."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_dot import gemm_tile
from engine_kernels.gemm.triton_elementwise import act_and_mul, store_output
from engine_kernels.gemm.triton_order import remap_xcd
from engine_kernels.gemm.triton_weights import load_scale_tile, load_weights, weight_rows

_GROUP_M = tl.constexpr(8)


@triton.jit(do_not_specialize=["M"])
def matvec(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """A GEMV for up to TOKENS tokens. Many small programs each read ROWS whole rows, which keeps memory busy."""
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    rows = weight_rows(tl.program_id(0), N, GATED, ROWS)
    tokens = tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    out_ptrs = out + tokens[:, None] * N + outputs
    mask = (tokens[:, None] < M) & (outputs < N)
    residual = tl.load(out_ptrs, mask, 0).to(tl.float32) if RESIDUAL else 0.0  # early, to hide its latency
    if TOKENS > 1:
        tokens = tl.minimum(tokens, M - 1)
    result = PACKING.functions.gemv(
        x, tokens, norm_weight, values, scales, g_idx, rows, EPSILON, PACKING, COLUMNS, STAGES, SWIZZLED
    )
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, (TOKENS, OUTPUTS, 2)))
        final = act_and_mul(gate, up, ACTIVATION)
    else:
        final = result
    tl.store(out_ptrs, final + residual if RESIDUAL else final, mask)


@triton.jit(do_not_specialize=["M"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SPLIT_K: tl.constexpr,
    SLICES: tl.constexpr,
    SCALES_BY_GROUP: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A tiled GEMM. With SPLIT_K > 1, out is [M, SPLIT_K, weight rows] in fp32, for `epilogue` to sum.

    A small batch has too few tiles to fill the GPU, hence split-K, and SLICES (see `gemm_tile`).

    FP8 x has x_scales [M, groups] or, if SCALES_BY_GROUP, [groups, M], where a tall tile's loads coalesce.
    Given an `x_stride`, the rows of x are so far apart. Given a `norm_weight`, x is normalised here.
    """
    OWN_M: tl.constexpr = BLOCK_M // SLICES
    OWN_N: tl.constexpr = BLOCK_N // SLICES
    EVEN_K: tl.constexpr = PACKING.K % (BLOCK_K * SPLIT_K) == 0
    K_SPAN: tl.constexpr = (PACKING.K + BLOCK_K * SPLIT_K - 1) // (BLOCK_K * SPLIT_K) * BLOCK_K
    NUM_PID_N: tl.constexpr = (N * (1 + GATED) + OWN_N - 1) // OWN_N
    # Programs that run together cover a compact patch of the result, and so share their reads in L2.
    pid = remap_xcd(tl.program_id(0), tl.num_programs(0), NUM_XCDS)
    pid_m, pid_n = tl.swizzle2d(pid // NUM_PID_N, pid % NUM_PID_N, tl.cdiv(M, OWN_M), NUM_PID_N, _GROUP_M)
    split = tl.program_id(1)
    rows = weight_rows(pid_n, N, GATED, OWN_N, SLICES) * SLICES + tl.arange(0, BLOCK_N) % SLICES
    x_rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    clamped = tl.minimum(x_rows, M * SLICES - 1)
    x_starts = clamped * PACKING.K if x_stride is None else clamped // SLICES * x_stride + clamped % SLICES * PACKING.K
    result = gemm_tile(
        x + x_starts[:, None],
        None if x_scales is None else x_scales + clamped * (1 if SCALES_BY_GROUP else PACKING.K // BLOCK_K),
        M if SCALES_BY_GROUP else 1,
        x_rows < M * SLICES,
        norm_weight,
        values,
        scales,
        g_idx,
        rows,
        split * K_SPAN,
        EPSILON,
        PACKING,
        N,
        GATED,
        K_SPAN,
        BLOCK_K,
        EVEN_K,
        STAGES,
        SLICES,
    )
    if bias is not None and SPLIT_K == 1:
        result += tl.load(bias + weight_rows(pid_n, N, GATED, OWN_N)).to(tl.float32)[None, :]
    if GATED:
        result, up = tl.split(tl.reshape(result, (OWN_M, OWN_N // 2, 2)))
    tokens = pid_m * OWN_M + tl.arange(0, OWN_M)
    outputs = pid_n * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    mask = (tokens[:, None] < M) & (outputs < N)
    if SPLIT_K > 1:
        partials = out + (tokens[:, None] * SPLIT_K + split) * (N * (1 + GATED)) + outputs
        tl.store(partials, result, mask)
        if GATED:
            tl.store(partials + N, up, mask)
    else:
        pointers = out + tokens[:, None] * N + outputs
        store_output(pointers, act_and_mul(result, up, ACTIVATION) if GATED else result, mask, RESIDUAL)


@triton.jit
def dequantize_weight(
    values: tl.tensor,
    scales: tl.tensor,
    g_idx: tl.tensor,
    out: tl.tensor,
    PACKING: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes a whole weight to out [NUM_ROWS, K] in 16 bits, for the vendor's GEMM."""
    k = tl.program_id(1) * BLOCK_K
    rows = weight_rows(tl.program_id(0), NUM_ROWS, False, BLOCK_N)[:, None]
    stored_scales = load_scale_tile(scales, g_idx, tl.reshape(rows, BLOCK_N), k, PACKING, BLOCK_K)
    weights = load_weights(values + rows * PACKING.row_stride, k, PACKING, BLOCK_K, PACKING.K % BLOCK_K == 0, True)
    columns = k + tl.arange(0, BLOCK_K)[None, :]
    tile = PACKING.functions.dequantize(weights, stored_scales, out.dtype.element_ty, PACKING)
    tl.store(out + rows * PACKING.K + columns, tile, columns < PACKING.K)
