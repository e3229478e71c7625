"""Grouped-query attention over a cache of [pages, 2 × kv_heads, page, size], keys first.

qkv is [tokens, width] and out [tokens, heads, size]. Each key's page is looked up on its own, so tiles have
nothing to do with the page size. Slots past a request's end are never loaded: they may hold NaN, which a weight
of zero would not remove.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_rope import turned
from engine_kernels.attention.triton_softmax import (
    NO_SCORE,
    accumulate,
    find_block,
    product,
    split_context,
    store_split,
)
from engine_kernels.triton_casts import from_cache, load_inside, to_cache


@triton.jit
def _turned(heads: tl.tensor, real: tl.tensor, gains: tl.tensor, angles: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    result = turned(heads, real, gains, angles, SHAPE.epsilon, SHAPE.size, SHAPE.rotary, SHAPE.block, False)
    return result.to(heads.dtype.element_ty)


@triton.jit
def _key_offset(page: tl.tensor, place: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return page.to(tl.int64) * (2 * SHAPE.to_values) + (kv_head * SHAPE.page + place.to(tl.int32)) * SHAPE.size


@triton.jit
def _scales(cache_scales: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For the scores, and for the result."""
    if cache_scales is None:
        return SHAPE.scale, 1.0
    else:
        return SHAPE.scale * tl.load(cache_scales), tl.load(cache_scales + 1)


@triton.jit
def _store(
    token: tl.tensor,
    kv_heads: tl.tensor,
    real: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    slot: tl.tensor,
    writes: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Puts these KV heads of a token, or one head of these tokens, in the cache, and returns them as it holds them."""
    columns = tl.arange(0, SHAPE.block)[None, :]
    own = token + (SHAPE.heads + kv_heads) * SHAPE.size
    keys = to_cache(
        _turned(own, real, None if gains is None else gains + SHAPE.size, angles, SHAPE), cache_scales, SHAPE
    )
    inside = real & (columns < SHAPE.size)
    values = tl.load(own + SHAPE.kv_heads * SHAPE.size + columns, inside, 0)
    values = to_cache(values, None if cache_scales is None else cache_scales + 1, SHAPE)
    entries = cache + _key_offset(slot // SHAPE.page, slot % SHAPE.page, kv_heads, SHAPE) + columns
    tl.store(entries, keys, inside & writes)
    tl.store(entries + SHAPE.to_values, values, inside & writes)
    return keys, values


@triton.jit
def _places(first: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Past the end, the last key stands in, which spares the loads a mask."""
    return tl.minimum(first + tl.arange(0, KEYS), tl.maximum(end - 1, 0)).to(tl.uint32)


@triton.jit
def _find_pages(
    pages: tl.tensor, first: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    return tl.load(pages + _places(first, end, KEYS) // SHAPE.page)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tensor,
    last_seen: tl.tensor,
    source: tl.tuple,
    ahead: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in the keys from start up to end. Without `last_seen`, they are whole tiles that every query sees.

    `ahead` holds the first tile's pages. Each further tile's are looked up while the keys before are on their way.
    """
    highest, total, sums = state
    cache, pages, kv_head = source
    columns = tl.arange(0, SHAPE.block)[None, :]
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        places = positions.to(tl.uint32) if last_seen is None else _places(first, end, KEYS)
        pointers = cache + _key_offset(ahead, places % SHAPE.page, kv_head, SHAPE)[:, None] + columns
        keys = load_inside(pointers, columns < SHAPE.size, SHAPE.block == SHAPE.size)
        values = load_inside(pointers + SHAPE.to_values, columns < SHAPE.size, SHAPE.block == SHAPE.size)
        ahead = _find_pages(pages, first + KEYS, end, SHAPE, KEYS)
        scores = product(queries, from_cache(keys, queries.dtype, SHAPE).T, None, FLIPPED)
        if last_seen is not None:
            scores = tl.where(positions[None, :] <= last_seen, scores, -float("inf"))
        values = from_cache(values, queries.dtype, SHAPE)
        highest, total, sums = accumulate(highest, total, sums, scores, scale, values, FLIPPED)
    return highest, total, sums


@triton.jit
def _filled(rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Repeated, until there are COUNT."""
    repeats = tl.broadcast_to(rows[None, :, :], (COUNT // rows.shape[0], rows.shape[0], rows.shape[1]))
    return tl.reshape(repeats, (COUNT, rows.shape[1]))


@triton.jit(do_not_specialize=["table_width", "most"])
def decode(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    seats: tl.tensor,
    table: tl.tensor,
    context: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    most: tl.tensor,
    SHAPE: tl.constexpr,
    MEMBERS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FLIPPED: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """One-token rows. A program takes one split of a row's history for the query heads of one KV head.

    Those heads are the first MEMBERS rows of the dot, so the cache is read once. Norm, rope and the cache write
    happen here too, since a launch costs more than they do. The first split starts from the new token itself, so
    no program reads what another has just written.
    """
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    kv_head, tile = tl.program_id(0) % SHAPE.kv_heads, tl.program_id(0) // SHAPE.kv_heads
    row, split = tl.program_id(1), tl.program_id(2)
    position, slot, req_index = tl.load(positions + row), tl.load(slots + row), tl.load(seats + row)
    count, span = split_context(position, context, most, SHARES, KEYS)
    if split < count:
        start, end = split * span, tl.minimum(split * span + span, position)
        pages = table + req_index.to(tl.int64) * table_width
        ahead = _find_pages(pages, start, end, SHAPE, KEYS)
        token, angles = qkv + row * SHAPE.width, rope + tl.maximum(position, 0) * SHAPE.rotary
        members = tile * QUERIES + tl.arange(0, MEMBERS)[:, None]
        own = _turned(token + (kv_head * GROUP + members) * SHAPE.size, members < GROUP, gains, angles, SHAPE)
        writes = (split == 0) & (tile == 0) & (slot >= 0)
        stored_key, stored_value = _store(
            token, kv_head, split >= 0, gains, angles, cache, cache_scales, slot, writes, SHAPE
        )
        key, value = from_cache(stored_key, tl.float32, SHAPE), from_cache(stored_value, tl.float32, SHAPE)

        scale, value_scale = _scales(cache_scales, SHAPE)
        queries, scores = _filled(own, QUERIES), _filled(tl.sum(own.to(tl.float32) * key, 1)[:, None], QUERIES)
        highest = tl.where(split == 0, tl.reshape(scores, QUERIES) * scale, NO_SCORE)
        total = tl.zeros((QUERIES,), tl.float32) + (split == 0)
        sums = tl.zeros((QUERIES, SHAPE.block), tl.float32) + tl.where(split == 0, value, 0)
        source, state = (cache, pages, kv_head), (highest, total, sums)
        highest, total, sums = _attend(state, queries, end - 1, source, ahead, start, end, scale, SHAPE, KEYS, FLIPPED)
        heads = tile * QUERIES + tl.arange(0, QUERIES)
        store_split(
            parts,
            masses,
            out,
            row * SHAPE.heads + kv_head * GROUP + heads,
            heads < GROUP,
            split,
            count,
            most,
            highest,
            total,
            sums * value_scale,
            SHAPE.size,
        )


@triton.jit(do_not_specialize=["table_width", "most"])
def verify(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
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
    RUN_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FLIPPED: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """As `decode`, for rows of RUN tokens. The rows of the dot are (token, head) pairs, where `decode` has spare ones.

    The last split writes the new tokens and reads them back with its keys: a second dot would spill registers. Every
    tile of queries writes them, with the same values, so no program waits for another.
    """
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    kv_head, tile = tl.program_id(0) % SHAPE.kv_heads, tl.program_id(0) // SHAPE.kv_heads
    row, split = tl.program_id(1), tl.program_id(2)
    position, req_index = tl.load(positions + row * RUN), tl.load(seats + row)
    count, span = split_context(position, context, most, SHARES, KEYS)
    if split < count:
        pairs = tile * QUERIES + tl.arange(0, QUERIES)
        tokens, heads = row * RUN + tl.minimum(pairs // GROUP, RUN - 1), kv_head * GROUP + pairs % GROUP
        real, last_seen = pairs < RUN * GROUP, tl.maximum(tl.load(positions + tokens), position)[:, None]
        own, angles = qkv + tokens * SHAPE.width + heads * SHAPE.size, rope + tl.maximum(last_seen, 0) * SHAPE.rotary
        queries = _turned(own[:, None], real[:, None], gains, angles, SHAPE)
        start, end = split * span, split * span + span
        if split == count - 1:
            new = row * RUN + tl.arange(0, RUN_BLOCK)[:, None]
            inside = new < row * RUN + RUN
            theirs, slot = tl.load(positions + new, inside, -1), tl.load(slots + new, inside, -1)
            their_angles = rope + tl.maximum(theirs, 0) * SHAPE.rotary
            _store(
                qkv + new * SHAPE.width, kv_head, slot >= 0, gains, their_angles, cache, cache_scales, slot, True, SHAPE
            )
            end = tl.max(theirs) + 1
        tl.debug_barrier()

        scale, value_scale = _scales(cache_scales, SHAPE)
        highest = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32) + (position < 0)  # a padding row has no keys
        sums, pages = tl.zeros((QUERIES, SHAPE.block), tl.float32), table + req_index.to(tl.int64) * table_width
        seen, ahead = tl.minimum(last_seen, end - 1), _find_pages(pages, start, end, SHAPE, KEYS)
        source, state = (cache, pages, kv_head), (highest, total, sums)
        highest, total, sums = _attend(state, queries, seen, source, ahead, start, end, scale, SHAPE, KEYS, FLIPPED)
        places = tokens * SHAPE.heads + heads
        store_split(
            parts, masses, out, places, real, split, count, most, highest, total, sums * value_scale, SHAPE.size
        )


@triton.jit(do_not_specialize=["first_token"])
def turn_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    SHAPE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Before `prefill`, AT_ONCE heads of a token a program. The turned queries wait in `out` for their results."""
    QUERY_TILES: tl.constexpr = (SHAPE.heads + AT_ONCE - 1) // AT_ONCE
    token, tile = first_token + tl.program_id(0), tl.program_id(1)
    own, angles = qkv + token * SHAPE.width, rope + tl.load(positions + token) * SHAPE.rotary
    heads, columns = tile * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, SHAPE.block)[None, :]
    if tile < QUERY_TILES:
        queries = _turned(own + heads * SHAPE.size, heads < SHAPE.heads, gains, angles, SHAPE)
        places = (token * SHAPE.heads + heads) * SHAPE.size + columns
        tl.store(out + places, queries, (heads < SHAPE.heads) & (columns < SHAPE.size))
    else:
        heads -= QUERY_TILES * AT_ONCE
        _store(
            own, heads, heads < SHAPE.kv_heads, gains, angles, cache, cache_scales, tl.load(slots + token), True, SHAPE
        )


@triton.jit(do_not_specialize=["table_width", "first_row", "rows"])
def prefill(
    out: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Rows of several tokens. A program takes QUERIES (token, head) pairs of one row and one KV head.

    Packing a group's heads into the tile fills it whatever the group size, and keeps its tokens close
    together, so few key tiles need the causal mask. The last blocks have the most keys, so they start first.
    Heads vary fastest, so a card that deals programs to its dies in turn keeps each head's keys in few of their caches.
    """
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % SHAPE.kv_heads
    row, block = find_block(starts, first_row, rows, program // SHAPE.kv_heads, GROUP, QUERIES)
    start = tl.load(starts + row)
    pairs = (tl.load(starts + row + 1) - start) * GROUP
    if block * QUERIES < pairs:
        index = block * QUERIES + tl.arange(0, QUERIES)[:, None]
        columns = tl.arange(0, SHAPE.block)[None, :]
        places = out + ((start + index // GROUP) * SHAPE.heads + kv_head * GROUP + index % GROUP) * SHAPE.size + columns
        inside = (index < pairs) & (columns < SHAPE.size)
        queries = tl.load(places, inside, 0)

        history = tl.load(positions + start)
        seen_by_all = (history + block * QUERIES // GROUP + 1) // KEYS * KEYS
        end = history + (tl.minimum(block * QUERIES + QUERIES, pairs) - 1) // GROUP + 1
        pages = table + tl.load(seats + row).to(tl.int64) * table_width
        ahead = _find_pages(pages, 0, end, SHAPE, KEYS)
        scale, value_scale = _scales(cache_scales, SHAPE)
        highest = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total, sums = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, SHAPE.block), tl.float32)
        source, state = (cache, pages, kv_head), (highest, total, sums)
        state = _attend(state, queries, None, source, ahead, 0, seen_by_all, scale, SHAPE, KEYS, False)
        own, ahead = history + index // GROUP, _find_pages(pages, seen_by_all, end, SHAPE, KEYS)
        _, total, sums = _attend(state, queries, own, source, ahead, seen_by_all, end, scale, SHAPE, KEYS, False)
        tl.store(places, sums * (value_scale / total)[:, None], inside)


@triton.jit
def gate_output(qkv: tl.tensor, out: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Multiplies the results by the sigmoid of the gates at the end of qkv."""
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.size
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(qkv + (token + 1) * SHAPE.width - WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    places = out + token * WIDTH + columns
    tl.store(places, tl.load(places, columns < WIDTH, 0).to(tl.float32) * tl.sigmoid(gates), columns < WIDTH)
