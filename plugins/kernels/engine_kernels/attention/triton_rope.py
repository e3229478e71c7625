"""Rope, with the norm that may precede it."""

import triton
import triton.language as tl


@triton.jit
def turned(
    heads: tl.tensor,
    real: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The heads that start at the pointers [n, 1], after the norm (if there are `gains`) and rope, in fp32.

    Each element's partner is loaded a second time, and angles and gains once for each head. That is cheaper than
    moving them between threads.
    """
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (heads + tl.arange(0, BLOCK)[None, :]).shape)
    if INTERLEAVED:
        low, partners, pairs = columns % 2 == 0, columns ^ 1, columns // 2
    else:
        low = columns < HALF
        partners = tl.where(low, columns + HALF, columns - HALF)
        pairs = tl.where(low, columns, partners)
    turns = columns < ROTARY
    own = tl.load(heads + columns, real & (columns < SIZE), 0).to(tl.float32)
    other = tl.load(heads + partners, real & turns, 0).to(tl.float32)
    cos, sin = tl.load(angles + pairs, turns, 1), tl.load(angles + HALF + pairs, turns, 0)
    sin = tl.where(low, -sin, sin)
    if gains is not None:
        cos *= tl.load(gains + columns, columns < SIZE, 0)
        sin *= tl.load(gains + partners, turns, 0)
    result = own * cos + other * sin
    if gains is not None:
        result *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + EPSILON)
    return result
