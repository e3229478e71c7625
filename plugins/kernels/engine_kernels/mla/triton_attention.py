"""Latent attention over a cache of [slots, latent + rotary].

One-token rows never expand their history: the keys' matrix is absorbed into the query, and the values' matrix is
applied to the result. Longer rows do expand it, because with many queries that takes a third of the arithmetic.
queries is [tokens, heads, plain + rotary], `rotated` [tokens, heads, rotary] and out [tokens, heads, value].
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_softmax import (
    NO_SCORE,
    accumulate,
    find_block,
    product,
    split_context,
    store_split,
)
from engine_kernels.triton_casts import from_cache, load_inside


@triton.jit
def _load(starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return load_inside(starts + columns, columns < SIZE, SIZE == BLOCK)


@triton.jit
def _score_scale(positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.growth_rate != 0:
        return SHAPE.scale * (1 + SHAPE.growth_rate * tl.log(1.0 + tl.maximum(positions, 0) // SHAPE.growth_period))
    else:
        return SHAPE.scale


@triton.jit
def _entries(cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    places = positions.to(tl.uint32)  # dividing those takes fewer instructions
    slots = tl.load(pages + places // SHAPE.page).to(tl.int64) * SHAPE.page + (places % SHAPE.page).to(tl.int64)
    return cache + slots * (SHAPE.latent + SHAPE.rotary)


@triton.jit(do_not_specialize=["table_width", "most"])
def decode_latent(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    table: tl.tensor,
    context: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    most: tl.tensor,
    SHAPE: tl.constexpr,
    RUN: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """A program takes one split of a row's context for QUERIES heads; absorbed and out are [tokens, heads, latent].

    One tile of latents serves as both keys and values. A chip whose dots keep their whole depth in registers
    takes the scores in slices of DEPTH instead. A row of RUN tokens has the heads of all of them. What they all see is
    split, and the last split also gets the rest, so that no query has a split without keys.
    """
    HEADS: tl.constexpr = RUN * SHAPE.heads
    row, split = tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row * RUN)
    count, span = split_context(position + 1, context, most, SHARES, KEYS)
    if split < count:
        dtype: tl.constexpr = absorbed.dtype.element_ty
        heads = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
        index = row * HEADS + tl.minimum(heads, HEADS - 1)[:, None]
        turning = _load(rotated + index * SHAPE.rotary, SHAPE.rotary, SHAPE.rotary_block)
        if DEPTH >= SHAPE.latent:
            queries = _load(absorbed + index * SHAPE.latent, SHAPE.latent, SHAPE.latent_block)
        stored_scale = 1.0 if cache_scale is None else tl.load(cache_scale)
        end = tl.minimum(split * span + span, position + 1)
        if RUN == 1:
            scale, ends = _score_scale(position, SHAPE) * stored_scale, end
        else:
            places = tl.maximum(tl.load(positions + row * RUN + tl.minimum(heads // SHAPE.heads, RUN - 1)), position)
            end = tl.where(split == count - 1, tl.max(places) + 1, end)
            scale, ends = _score_scale(places, SHAPE) * stored_scale, tl.minimum(places + 1, end)[:, None]
        pages = table + tl.load(seats + row).to(tl.int64) * table_width
        highest = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32) + (position < 0)  # a padding row has no keys
        sums = tl.zeros((QUERIES, SHAPE.latent_block), tl.float32)
        for first in range(split * span, end, KEYS):
            keys = first + tl.arange(0, KEYS)
            entries = _entries(cache, pages, tl.minimum(keys, end - 1), SHAPE)[:, None]
            shared = from_cache(_load(entries + SHAPE.latent, SHAPE.rotary, SHAPE.rotary_block), dtype, SHAPE)
            scores = product(turning, shared.T, None, FLIPPED)
            if DEPTH < SHAPE.latent:
                for done in range(0, SHAPE.latent, DEPTH):
                    columns = done + tl.arange(0, DEPTH)[None, :]
                    own = load_inside(
                        absorbed + index * SHAPE.latent + columns, columns < SHAPE.latent, SHAPE.latent % DEPTH == 0
                    )
                    theirs = load_inside(entries + columns, columns < SHAPE.latent, SHAPE.latent % DEPTH == 0)
                    scores = product(own, from_cache(theirs, dtype, SHAPE).T, scores, FLIPPED)
            latents = from_cache(_load(entries, SHAPE.latent, SHAPE.latent_block), dtype, SHAPE)
            if DEPTH >= SHAPE.latent:
                scores = product(queries, latents.T, scores, FLIPPED)
            scores = tl.where(keys[None, :] < ends, scores, -float("inf"))
            highest, total, sums = accumulate(highest, total, sums, scores, scale, latents, FLIPPED)
        real = heads < HEADS
        store_split(
            parts,
            masses,
            out,
            row * HEADS + heads,
            real,
            split,
            count,
            most,
            highest,
            total,
            sums * stored_scale,
            SHAPE.latent,
        )


@triton.jit(do_not_specialize=["table_width", "first_row", "rows", "first_key", "keys"])
def gather_latents(
    cache: tl.tensor,
    cache_scale: tl.tensor,
    seats: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    latents: tl.tensor,
    shared: tl.tensor,
    table_width: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    SHAPE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The longer rows' contexts lie end to end, up to `ends`. Copies `keys` of those entries, from `first_key` on."""
    index = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    places = first_key + tl.minimum(index, keys - 1)
    low, step = tl.zeros((AT_ONCE,), tl.int32), rows
    while step > 1:  # a binary search for each one's row
        middle = low + step // 2
        low = tl.where(tl.load(ends + middle - 1) <= places, middle, low)
        step -= step // 2
    pages = table + tl.load(seats + first_row + low).to(tl.int64) * table_width
    entries = _entries(cache, pages, places - tl.load(ends + low - 1, low > 0, 0), SHAPE)[:, None]
    scale = 1.0 if cache_scale is None else tl.load(cache_scale)
    columns, turning = tl.arange(0, SHAPE.latent_block)[None, :], tl.arange(0, SHAPE.rotary_block)[None, :]
    latent = from_cache(_load(entries, SHAPE.latent, SHAPE.latent_block), tl.float32, SHAPE) * scale
    tl.store(latents + index[:, None] * SHAPE.latent + columns, latent, columns < SHAPE.latent)
    key = from_cache(_load(entries + SHAPE.latent, SHAPE.rotary, SHAPE.rotary_block), tl.float32, SHAPE) * scale
    tl.store(shared + index[:, None] * SHAPE.rotary + turning, key, turning < SHAPE.rotary)


@triton.jit
def _attend(
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    plain: tl.tensor,
    turning: tl.tensor,
    last_seen: tl.tensor,
    expanded: tl.tensor,
    shared: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in the gathered keys from start up to end. Without `last_seen`, they are whole tiles that all see."""
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        places = (keys if last_seen is None else tl.minimum(keys, end - 1))[:, None]
        own = expanded + places * (SHAPE.heads * (SHAPE.plain + SHAPE.value_size))
        scores = tl.dot(plain, tl.trans(_load(own, SHAPE.plain, SHAPE.plain_block)), input_precision="ieee")
        common = _load(shared + places * SHAPE.rotary, SHAPE.rotary, SHAPE.rotary_block)
        scores = tl.dot(turning, tl.trans(common), scores, input_precision="ieee")
        if last_seen is not None:
            scores = tl.where(keys[None, :] <= last_seen, scores, -float("inf"))
        values = _load(own + SHAPE.plain, SHAPE.value_size, SHAPE.value_block)
        highest, total, sums = accumulate(highest, total, sums, scores, scale, values, False)
    return highest, total, sums


@triton.jit(do_not_specialize=["first_row", "rows", "first_key", "keys"])
def prefill_latent(
    queries: tl.tensor,
    rotated: tl.tensor,
    expanded: tl.tensor,
    shared: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    carried: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One pass, over the `keys` that were gathered and expanded. A program takes QUERIES tokens of one head.

    A context may span passes, which is what bounds the memory; `carried` and `masses` link them.
    """
    head = tl.program_id(1)
    row, block = find_block(starts, first_row, rows, tl.num_programs(0) - 1 - tl.program_id(0), 1, QUERIES)
    start = tl.load(starts + row)
    length, history = tl.load(starts + row + 1) - start, tl.load(positions + start)
    # From here on, keys count from the start of this pass.
    origin = tl.load(ends + row - first_row) - history - length - first_key
    needed = origin + history + tl.minimum(block * QUERIES + QUERIES, length)
    low, high = tl.maximum(origin, 0), tl.minimum(needed, keys)
    if (block * QUERIES < length) & (low < high):
        tokens = block * QUERIES + tl.arange(0, QUERIES)
        clamped = tl.minimum(tokens, length - 1)
        index = (start + clamped) * SHAPE.heads + head
        plain = _load(queries + index[:, None] * (SHAPE.plain + SHAPE.rotary), SHAPE.plain, SHAPE.plain_block)
        turning = _load(rotated + index[:, None] * SHAPE.rotary, SHAPE.rotary, SHAPE.rotary_block)
        columns = tl.arange(0, SHAPE.value_block)[None, :]
        places, inside = (
            index[:, None] * SHAPE.value_size + columns,
            (tokens < length)[:, None] & (columns < SHAPE.value_size),
        )
        highest = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total, sums = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, SHAPE.value_block), tl.float32)
        if origin < 0:
            highest, total, sums = tl.load(masses + index), total + 1, tl.load(carried + places, inside, 0)

        scale, own = _score_scale(history + clamped, SHAPE), expanded + head * (SHAPE.plain + SHAPE.value_size)
        seen_by_all = low + tl.maximum(tl.minimum(origin + history + block * QUERIES + 1, high) - low, 0) // KEYS * KEYS
        highest, total, sums = _attend(
            highest, total, sums, plain, turning, None, own, shared, low, seen_by_all, scale, SHAPE, KEYS
        )
        last_seen = tl.minimum(origin + history + clamped, high - 1)[:, None]
        highest, total, sums = _attend(
            highest, total, sums, plain, turning, last_seen, own, shared, seen_by_all, high, scale, SHAPE, KEYS
        )
        result = sums / total[:, None]
        if high == needed:
            tl.store(out + places, result, inside)
        else:
            tl.store(carried + places, result, inside)
            tl.store(masses + index, highest + tl.log2(total), tokens < length)
