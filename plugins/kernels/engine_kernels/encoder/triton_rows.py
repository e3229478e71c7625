"""An encoder's row-wise kernels: the residual add with the next norm, GELU and pooling."""

import math

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import act_and_mul

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


@triton.jit
def _rstd(x: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / SIZE + EPSILON)


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    post_norm: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    POST_EPSILON: tl.constexpr,
    UPDATE_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """residual += post_norm(update × UPDATE_SCALE); out = norm(residual). With a `bias`, that is a LayerNorm.

    A program holds one row of [tokens, SIZE], so that it is read only once. `update` and `post_norm` may be None.
    """
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    offsets = tl.program_id(0) * SIZE + columns
    x = tl.load(residual + offsets, inside, 0)
    gain = tl.load(weight + columns, inside, 0)  # before the sums, whose barriers no load is moved across
    if bias is not None:
        shift = tl.load(bias + columns, inside, 0)
    if update is not None:
        added = tl.load(update + offsets, inside, 0).to(tl.float32) * UPDATE_SCALE
        if post_norm is not None:
            added = tl.load(post_norm + columns, inside, 0) * added * _rstd(added, SIZE, POST_EPSILON)
        x = (x.to(tl.float32) + added).to(x.dtype)
        tl.debug_barrier()  # in a short row, several waves load the same element, and all must do so before it changes
        tl.store(residual + offsets, x, inside)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / SIZE, 0)
    x *= _rstd(x, SIZE, EPSILON) * gain
    if bias is not None:
        x += shift
    tl.store(out + offsets, x, inside)


@triton.jit
def gelu(
    x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, GATED: tl.constexpr, TANH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """From x [tokens, SIZE], or twice as wide if GATED, to out [tokens, SIZE]. The grid is (tokens, blocks of a row).

    TANH is the `Activation` of the approximation, or None for the exact form.
    """
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    x += tl.program_id(0) * (SIZE * (1 + GATED)) + columns
    gate = tl.load(x, inside, 0).to(tl.float32)
    up = tl.load(x + SIZE, inside, 0).to(tl.float32) if GATED else 1.0
    if TANH is None:
        result = 0.5 * gate * (1 + tl.erf(gate * _SQRT_HALF)) * up
    else:
        result = act_and_mul(gate, up, TANH)
    tl.store(out + tl.program_id(0) * SIZE + columns, result, inside)


@triton.jit
def pool(
    x: tl.tensor,
    cu_seqlens: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Pools each sequence of x [tokens, SIZE] into its last token's row of `out`.

    The grid is (sequences, blocks of a row). Rows are combined elementwise in a tile, so that lanes exchange values
    only once, at the end.
    """
    start = tl.load(cu_seqlens + tl.program_id(0))
    length = tl.load(cu_seqlens + tl.program_id(0) + 1) - start
    if length == 0:
        return
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = columns < SIZE
    x += start * SIZE
    if MODE == "cls":
        result = tl.load(x + columns, inside, 0)
    elif MODE == "lasttoken":
        result = tl.load(x + (length - 1) * SIZE + columns, inside, 0)
    else:
        NEUTRAL: tl.constexpr = -float("inf") if MODE == "max" else 0.0
        tile = tl.full((BLOCK_M, BLOCK_N), NEUTRAL, tl.float32)
        for first in range(0, length, BLOCK_M):
            rows = first + tl.arange(0, BLOCK_M)[:, None]
            values = tl.load(x + rows * SIZE + columns[None, :], (rows < length) & inside[None, :], NEUTRAL)
            if MODE == "max":
                tile = tl.maximum(tile, values.to(tl.float32))
            elif MODE == "weightedmean":
                tile += values.to(tl.float32) * (rows + 1)
            else:
                tile += values.to(tl.float32)
        count = length.to(tl.float32)
        if MODE == "max":
            result = tl.max(tile, 0)
        elif MODE == "weightedmean":
            result = tl.sum(tile, 0) / (count * (count + 1) / 2)
        elif MODE == "mean":
            result = tl.sum(tile, 0) / count
        else:
            result = tl.sum(tile, 0) * tl.rsqrt(count)
    tl.store(out + (start + length - 1) * SIZE + columns, result, inside)
