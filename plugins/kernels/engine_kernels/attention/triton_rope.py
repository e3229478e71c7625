"""RoPE, with the RMS norm of each head that may precede it."""

import triton
import triton.language as tl


@triton.jit
def norm_and_rope(
    heads: tl.tensor,
    real: tl.tensor,
    norm_weight: tl.tensor,
    cos_sin: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Loads the heads at the pointers [n, 1], and returns [n, BLOCK] in fp32. `norm_weight` may be None, and ROTARY 0.

    Each element's partner is loaded a second time, and `cos_sin` and the norm weight once for each head. That is
    cheaper than moving them between threads.
    """
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (heads + tl.arange(0, BLOCK)[None, :]).shape)
    x = tl.load(heads + columns, real & (columns < SIZE), 0).to(tl.float32)
    result = x
    if norm_weight is not None:
        result *= tl.load(norm_weight + columns, columns < SIZE, 0)
    if ROTARY > 0:
        if INTERLEAVED:
            is_first = columns % 2 == 0
            partners = columns ^ 1
            pairs = columns // 2
        else:
            is_first = columns < HALF
            partners = tl.where(is_first, columns + HALF, columns - HALF)
            pairs = tl.where(is_first, columns, partners)
        rotates = columns < ROTARY
        partner = tl.load(heads + partners, real & rotates, 0).to(tl.float32)
        cos = tl.load(cos_sin + pairs, rotates, 1)
        sin = tl.load(cos_sin + HALF + pairs, rotates, 0)
        if norm_weight is not None:
            partner *= tl.load(norm_weight + partners, rotates, 0)
        result = result * cos + partner * tl.where(is_first, -sin, sin)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
    return result


@triton.jit
def table_rows(
    positions: tl.tensor,
    rope_positions: tl.tensor,
    tokens: tl.tensor,
    SECTION: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The rows of the RoPE table for these tokens: their `positions`, or with M-RoPE one for each of BLOCK columns.

    `rope_positions` is [tokens, 3], or None. Its entries for `tokens` must exist.
    """
    if rope_positions is None:
        return positions
    else:
        pairs = tl.arange(0, BLOCK)[None, :] % (ROTARY // 2)
        axes = pairs % 3
        axes = tl.where(pairs < 3 * tl.where(axes == 1, SECTION[1], SECTION[2]), axes, 0)
        return tl.load(rope_positions + tokens * 3 + axes)
