"""Kernels that work along a token's row: the norm before a product, and whatever follows one."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, EPSILON: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """x and out are [tokens, WIDTH]. A program holds one row in registers, so it reads it once."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + places, inside, 0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0)
    tl.store(out + places, values * tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON) * gains, inside)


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
        total += tl.load(parts + split * WIDTH + columns, inside, 0)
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
