"""Row-wise kernels around a GEMM: RMSNorm and FP8 quantization before it, and the epilogue after it."""

import math

import triton
import triton.language as tl

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def quantize_rows(values: tl.tensor, FNUZ: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From fp32 [rows, columns] to FP8, and a scale for each row."""
    FP8_MAX: tl.constexpr = 240.0 if FNUZ else 448.0
    scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / FP8_MAX
    scaled = tl.clamp(values * (1 / scales)[:, None], -FP8_MAX, FP8_MAX)
    return scaled.to(tl.float8e4b8 if FNUZ else tl.float8e4nv), scales


@triton.jit
def prepare_input(
    x: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    out_fp8: tl.tensor,
    out_scales: tl.tensor,
    counters: tl.tensor,
    x_stride: tl.tensor,
    EPSILON: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    FNUZ: tl.constexpr,
    SCALES_BY_GROUP: tl.constexpr,
    NUM_COUNTERS: tl.constexpr,
) -> None:
    """RMSNorm and FP8 quantization of x [tokens, K]. With a `norm_weight`, a program holds a whole row.

    The result goes to `out`, and to `out_fp8` with a scale for each GROUP_SIZE columns. Either may be None. The
    scales are [tokens, groups], or [groups, tokens] if SCALES_BY_GROUP. Any `counters` are zeroed, to spare a launch.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = token * K + columns
    mask = columns < K
    values = tl.load(x + token * x_stride + columns, mask, 0).to(tl.float32)
    weight = 1.0 if norm_weight is None else tl.load(norm_weight + columns, mask, 0)
    if out_fp8 is not None:  # rstd changes only the scales, so the codes need not wait for its sum
        quantized, scales = quantize_rows(tl.reshape(values * weight, (BLOCK // GROUP_SIZE, GROUP_SIZE)), FNUZ)
        tl.store(out_fp8 + offsets, tl.reshape(quantized, BLOCK), mask)
    rstd = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(values * values) / K + EPSILON)
    if out is not None:
        tl.store(out + offsets, values * (rstd * weight), mask)
    if out_fp8 is not None:
        groups = tl.program_id(1) * (BLOCK // GROUP_SIZE) + tl.arange(0, BLOCK // GROUP_SIZE)
        places = groups * tl.num_programs(0) + token if SCALES_BY_GROUP else token * (K // GROUP_SIZE) + groups
        tl.store(out_scales + places, scales * rstd, groups < K // GROUP_SIZE)
    if counters is not None:
        tl.store(counters + tl.arange(0, NUM_COUNTERS), 0, token == 0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would lose most of the digits of a small result.
    return tl.maximum(x, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def act_and_mul(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A spec's `Activation`. Both its functions are gate × sigmoid(something), since 1 + tanh(x) = 2 sigmoid(2x)."""
    if ACTIVATION.limit > 0:
        gate = tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit, tl.PropagateNan.ALL)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    argument = gate
    if ACTIVATION.function == "gelu_tanh":
        argument = gate * _GELU_SLOPE * (1 + 0.044715 * gate * gate)
    elif ACTIVATION.alpha != 1:
        argument = gate * ACTIVATION.alpha
    return gate / (1 + tl.exp(-argument)) * up


@triton.jit
def store_output(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, RESIDUAL: tl.constexpr) -> None:
    """Stores the values, or with RESIDUAL adds them to what is there."""
    if RESIDUAL:
        values += tl.load(pointers, mask, 0).to(tl.float32)
    tl.store(pointers, values, mask)


@triton.jit
def sum_partials(pointers: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, SPLIT_K: tl.constexpr) -> tl.tensor:
    """The sum of split-K partial results, in a fixed order, so that it is deterministic."""
    total = tl.load(pointers, mask, 0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_K):
        total += tl.load(pointers + split * STRIDE, mask, 0).to(tl.float32)
    return total


@triton.jit
def epilogue(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums partials [tokens, SPLIT_K, weight rows] and applies bias, gate and residual, into out [tokens, N]."""
    WIDTH: tl.constexpr = N * (1 + GATED)
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < N
    partials += token * (SPLIT_K * WIDTH)
    values = sum_partials(partials + columns, mask, WIDTH, SPLIT_K)
    if bias is not None:
        values += tl.load(bias + columns, mask, 0).to(tl.float32)
    if GATED:
        up = sum_partials(partials + N + columns, mask, WIDTH, SPLIT_K)
        if bias is not None:
            up += tl.load(bias + N + columns, mask, 0).to(tl.float32)
        values = act_and_mul(values, up, ACTIVATION)
    store_output(out + token * N + columns, values, mask, RESIDUAL)
