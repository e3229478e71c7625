"""Kernels that work along a token's row: the norm before a product, and whatever follows one."""

import triton
import triton.language as tl


@triton.jit
def prepare_input(
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Normalises x [tokens, WIDTH] if there are `gains`; a program then holds a whole row, and reads it once.

    The result goes to `out`, and to `codes` in FP8 with a scale for each GROUP columns. Either may be None.
    """
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = token * WIDTH + columns, columns < WIDTH
    values = tl.load(x + places, inside, 0).to(tl.float32)
    if gains is not None:
        own = tl.load(gains + columns, inside, 0)  # before the sum, whose barrier no load is moved across
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON) * own
    if out is not None:
        tl.store(out + places, values, inside)
    if codes is not None:
        grouped = tl.reshape(values, (BLOCK // GROUP, GROUP))
        scale = tl.maximum(tl.max(tl.abs(grouped), 1), 1e-20) / LARGEST
        groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        tl.store(scales + token * (WIDTH // GROUP) + groups, scale, groups < WIDTH // GROUP)
        rounded = tl.clamp(grouped * (1 / scale)[:, None], -LARGEST, LARGEST)
        tl.store(codes + places, tl.reshape(rounded, BLOCK), inside)


@triton.jit
def gate(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    return gates / (1 + tl.exp(-gates)) * ups


@triton.jit
def emit(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, RESIDUAL: tl.constexpr) -> None:
    if RESIDUAL:
        values += tl.load(pointers, inside, 0).to(tl.float32)
    tl.store(pointers, values, inside)


@triton.jit
def _summed(
    parts: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(parts + columns, inside, 0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * WIDTH + columns, inside, 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0).to(tl.float32)
    return total


@triton.jit
def finish_product(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums parts [tokens, SPLITS, weight rows] and applies the epilogue, into out [tokens, OUTPUTS].

    The parts are summed in a fixed order, not by atomics, so that results repeat exactly.
    """
    WIDTH: tl.constexpr = OUTPUTS * (1 + GATED)
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < OUTPUTS
    parts += token * (SPLITS * WIDTH)
    values = _summed(parts, bias, columns, inside, WIDTH, SPLITS)
    if GATED:
        values = gate(values, _summed(parts, bias, OUTPUTS + columns, inside, WIDTH, SPLITS))
    emit(out + token * OUTPUTS + columns, values, inside, RESIDUAL)
