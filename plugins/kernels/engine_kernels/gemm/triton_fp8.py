"""The GEMM of FP8 weights and many FP8 tokens, for a tile with `halves`."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import act_and_mul, store_output
from engine_kernels.gemm.triton_order import remap_xcd
from engine_kernels.gemm.triton_weights import scale_row_offsets
from engine_kernels.tiles import FP8_GROUP

_BLOCK_K = tl.constexpr(FP8_GROUP)


@triton.jit
def _load_scales(source: tl.tuple, step: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """A step's scales: those of each half of the tokens, and the one of each half of the rows."""
    x_scales, tokens1, tokens2, M, scales, row1, row2 = source
    group = step // (PACKING.group_size // _BLOCK_K)
    BY_BLOCK: tl.constexpr = PACKING.num_groups > 1  # otherwise `_store_half` applies them
    return (
        tl.load(x_scales + step * M + tokens1),
        tl.load(x_scales + step * M + tokens2),
        tl.load(scales + scale_row_offsets(row1, PACKING) + group) if BY_BLOCK else 1.0,
        tl.load(scales + scale_row_offsets(row2, PACKING) + group) if BY_BLOCK else 1.0,
    )


@triton.jit
def _factors(x_scales: tl.tensor, scale1: tl.tensor, scale2: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """[tokens, BLOCK_N]. The compiler knows which half each register is in, so the choice costs nothing."""
    in_first = tl.arange(0, BLOCK_N)[None, :] < BLOCK_N // 2
    return tl.where(in_first, (x_scales * scale1)[:, None], (x_scales * scale2)[:, None])


@triton.jit
def _store_half(
    acc: tl.tensor,
    tokens: tl.tensor,
    target: tl.tuple,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    scales, bias, rows, out, M, first_row = target
    if PACKING.num_groups == 1:
        acc *= tl.load(scales + scale_row_offsets(rows, PACKING))[None, :]
    if bias is not None:
        acc += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (acc.shape[0], 2, acc.shape[1] // 2)), (0, 2, 1)))
        result = act_and_mul(gate, up, ACTIVATION)
    else:
        result = acc
    outputs = first_row + tl.arange(0, result.shape[1])[None, :]
    mask = tokens[:, None] < M
    if N % result.shape[1] != 0:
        mask &= outputs < N
    store_output(out + tokens[:, None] * N + outputs, result, mask, RESIDUAL)


@triton.jit(do_not_specialize=["M"])
def matmul_in_halves(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    GROUP_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x [M, K] with x_scales [groups, M], times a weight [N, K] or gated [2 × N, K], into out [M, N].

    An FP8 dot's result is scaled before it is added, so it needs registers of its own. Taking half of the tokens at a
    time saves a quarter of them. A tile's rows lie in one block of scales. If GATED, its first half is the gate's,
    its second the up projection's, and each lies in one block. The loop has no masks. It loads its scales a step ahead
    into registers, so that only the operands go through LDS.
    """
    HALF_M: tl.constexpr = BLOCK_M // 2
    HALF_N: tl.constexpr = BLOCK_N // 2
    OUTPUTS: tl.constexpr = HALF_N if GATED else BLOCK_N
    NUM_PID_N: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    STEPS: tl.constexpr = PACKING.K // _BLOCK_K
    pid = remap_xcd(tl.program_id(0), tl.num_programs(0), NUM_XCDS)
    pid_m, pid_n = tl.swizzle2d(pid // NUM_PID_N, pid % NUM_PID_N, tl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    row1 = pid_n * OUTPUTS
    row2 = row1 + N if GATED else row1
    index = tl.arange(0, BLOCK_N)
    rows = row1 + (index % HALF_N + index // HALF_N * N if GATED else index)
    if N % OUTPUTS != 0:
        rows = tl.minimum(rows, N - 1)
    tokens1 = pid_m * BLOCK_M + tl.arange(0, HALF_M)
    tokens2 = tokens1 + HALF_M
    clamped1 = tl.minimum(tokens1, M - 1)
    clamped2 = tl.minimum(tokens2, M - 1)

    acc1 = tl.zeros((HALF_M, BLOCK_N), tl.float32)
    acc2 = tl.zeros((HALF_M, BLOCK_N), tl.float32)
    source = (x_scales, clamped1, clamped2, M, scales, row1, row2)
    x_scales1, x_scales2, scale1, scale2 = _load_scales(source, 0, PACKING)
    for step in range(STEPS):
        columns = step * _BLOCK_K + tl.arange(0, _BLOCK_K)[None, :]
        x1 = tl.load(x + clamped1[:, None] * PACKING.K + columns)
        weights = tl.load(values + rows[:, None] * PACKING.row_stride + columns).to(x1.dtype, bitcast=True)
        factors1 = _factors(x_scales1, scale1, scale2, BLOCK_N)
        factors2 = _factors(x_scales2, scale1, scale2, BLOCK_N)
        x2 = tl.load(x + clamped2[:, None] * PACKING.K + columns)
        acc1 += tl.dot(x1, weights.T) * factors1
        acc1 = PACKING.functions.await_dot(acc1)  # frees the first dot's registers for the second
        x_scales1, x_scales2, scale1, scale2 = _load_scales(source, tl.minimum(step + 1, STEPS - 1), PACKING)
        acc2 += tl.dot(x2, weights.T) * factors2
    target = (scales, bias, rows, out, M, row1)
    _store_half(acc1, tokens1, target, PACKING, N, GATED, ACTIVATION, RESIDUAL)
    _store_half(acc2, tokens2, target, PACKING, N, GATED, ACTIVATION, RESIDUAL)
