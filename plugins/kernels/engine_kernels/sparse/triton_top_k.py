"""Top-k of a row of int32 scores, in one program, by a radix select that never sorts.

A select holds CANDIDATES scores in registers, and fixes the k-th largest one bit at a time. A longer row first gets a
pyramid, whose every level has the maxima of FANOUT neighbours below. The k best of a level lie under the k best of the
level above, ties included, so the select runs once a level on the way down, and the row is read only once.

A row of the buffer holds the levels end to end, each padded to 16, and ends with the indices that are picked so far.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31))  # below every score
HIGHEST = tl.constexpr(2**31 - 1)
ROW_SLACK = tl.constexpr(32 * 17)  # each of up to 32 levels is rounded up, and then padded


@triton.jit
def to_ordered(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of these fp32 scores. Both zeros give 0, and none gives LOWEST."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)


@triton.jit
def _padded(size: tl.tensor) -> tl.tensor:
    return (size + 15) // 16 * 16


@triton.jit
def row_size(count: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The buffer that `count` scores need. `selector.Selector` has the same sum."""
    return _padded(count + count // (SHAPE.fanout - 1) + ROW_SLACK + SHAPE.top_k)


@triton.jit
def _pick(scores: tl.tensor, indices: tl.tensor, picked: tl.tensor, TOP_K: tl.constexpr) -> None:
    """Stores the `indices` of the TOP_K best scores, in their order. Of equal scores, the first are kept."""
    cut = tl.full((), LOWEST, tl.int64)
    step = tl.full((), 2**31, tl.int64)
    reached = tl.full((), TOP_K + 1, tl.int32)
    while (step > 0) & (reached > TOP_K):
        count = tl.sum((scores >= (cut + step).to(tl.int32)).to(tl.int32))
        cut = tl.where(count >= TOP_K, cut + step, cut)
        reached = tl.where(count >= TOP_K, count, reached)
        step >>= 1
    above = scores > cut.to(tl.int32)
    tied = scores == cut.to(tl.int32)
    room = TOP_K - tl.sum(above.to(tl.int32))
    counts = tl.cumsum(above.to(tl.int32) << 16 | tied.to(tl.int32), 0)  # two sums in one
    ties = counts & 0xFFFF
    tl.store(picked + (counts >> 16) + tl.minimum(ties, room) - 1, indices, above | (tied & (ties <= room)))


@triton.jit
def top_k(row: tl.tensor, picked: tl.tensor, count: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Fills `picked` with the rising indices of the best of the `count` scores in `row`, which are more than top_k."""
    FANOUT: tl.constexpr = SHAPE.fanout
    start = tl.zeros((), tl.int32)
    span = tl.full((), 1, tl.int32)  # the scores under an entry of this level
    size = count
    while size > SHAPE.candidates:
        level = row + tl.multiple_of(start, 16)
        start += _padded(size)
        num_parents = tl.cdiv(size, FANOUT)
        for first in range(0, num_parents, SHAPE.candidates // FANOUT):
            parents = first + tl.arange(0, SHAPE.candidates // FANOUT)
            children = parents[:, None] * FANOUT + tl.arange(0, FANOUT)[None, :]
            # The padding lets whole groups be loaded.
            values = tl.load(level + children, (parents < num_parents)[:, None], LOWEST)
            tl.store(row + start + parents, tl.max(tl.where(children < size, values, LOWEST), 1), parents < num_parents)
        tl.debug_barrier()
        size = num_parents
        span *= FANOUT

    top_span = span
    while span > 0:
        indices = tl.arange(0, SHAPE.candidates)
        if span < top_span:
            parents_picked = tl.load(picked + indices // FANOUT, indices // FANOUT < SHAPE.top_k, size)
            indices = parents_picked * FANOUT + indices % FANOUT
        scores = tl.load(row + start + indices, indices < size, LOWEST)
        tl.debug_barrier()
        _pick(scores, indices, picked, SHAPE.top_k)
        tl.debug_barrier()
        span //= FANOUT
        size = tl.cdiv(count, tl.maximum(span, 1))
        start -= _padded(size)
