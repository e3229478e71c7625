"""Grouped-query attention over a cache of [pages, 2 × KV_HEADS, PAGE, SIZE], keys first.

qkv is [tokens, HEADS + 2 × KV_HEADS, SIZE] and out [tokens, HEADS, SIZE]. BLOCK is SIZE rounded up to a power
of two. Each key's page is looked up on its own, so tiles have nothing to do with the page size. Slots past a
request's end are never loaded: they may hold NaN, which a weight of zero would not remove.
"""

import triton
import triton.language as tl

from engine_kernels.device.softmax import NO_SCORE, accumulate, find_block, split_context, store_split


@triton.jit
def _turned(
    heads: tl.tensor,
    real: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The heads that start at the pointers [n, 1], after the norm (if there are `gains`) and rope, in fp32."""
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.arange(0, BLOCK)[None, :]
    low, turns = columns < HALF, columns < ROTARY
    partners = tl.where(low, columns + HALF, columns - HALF)
    own = tl.load(heads + columns, real & (columns < SIZE), 0).to(tl.float32)
    other = tl.load(heads + partners, real & turns, 0).to(tl.float32)
    pairs = tl.where(low, columns, partners)
    cos, sin = tl.load(angles + pairs, turns, 1), tl.load(angles + HALF + pairs, turns, 0)
    sin = tl.where(low, -sin, sin)
    if gains is not None:
        cos *= tl.load(gains + columns, columns < SIZE, 0)
        sin *= tl.load(gains + partners, turns, 0)
    result = own * cos + other * sin
    if gains is not None:
        result *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + EPSILON)
    return result


@triton.jit
def _key_offset(
    page: tl.tensor,
    place: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    return page.to(tl.int64) * (2 * KV_HEADS * PAGE * SIZE) + (kv_head * PAGE + place) * SIZE


@triton.jit
def _attend(
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    query_positions: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in the keys from start up to end. Unless MASKED, they are whole tiles that every query sees."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        # Past the end, the last key stands in, which spares the loads a mask.
        places = tl.minimum(positions, end - 1) if MASKED else positions
        page = tl.load(pages + places // PAGE)
        pointers = cache + _key_offset(page, places % PAGE, kv_head, KV_HEADS, PAGE, SIZE)[:, None] + columns
        if queries.shape[1] == SIZE:
            keys, values = tl.load(pointers), tl.load(pointers + KV_HEADS * PAGE * SIZE)
        else:
            keys = tl.load(pointers, columns < SIZE, 0)
            values = tl.load(pointers + KV_HEADS * PAGE * SIZE, columns < SIZE, 0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions, scores, -float("inf"))
        highest, total, sums = accumulate(highest, total, sums, scores, values)
    return highest, total, sums


@triton.jit(do_not_specialize=["table_width", "most"])
def decode(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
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
    SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """One-token rows. A program takes one split of a row's history for the query heads of one KV head.

    Those heads are the rows of the dot, so the cache is read once. Norm, rope and the cache write happen
    here too, since a launch costs more than they do. The first split starts from the new token itself, so
    no program reads what another has just written.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    row, split = tl.program_id(1), tl.program_id(2)
    position, slot, seat = tl.load(positions + row), tl.load(slots + row), tl.load(seats + row)
    count, span = split_context(position, context, most, SHARES, KEYS)
    if split < count:
        members = tile * QUERIES + tl.arange(0, QUERIES)
        heads, real = kv_head * GROUP + members, members < GROUP
        token = qkv + row * ((HEADS + 2 * KV_HEADS) * SIZE)
        angles = rope + tl.maximum(position, 0) * ROTARY
        dtype: tl.constexpr = qkv.dtype.element_ty
        queries = _turned(token + heads[:, None] * SIZE, real[:, None], gains, angles, EPSILON, SIZE, ROTARY, BLOCK).to(
            dtype
        )

        columns = tl.arange(0, BLOCK)[None, :]
        own = token + (HEADS + kv_head) * SIZE
        key_gains = None if gains is None else gains + SIZE
        key = _turned(own, True, key_gains, angles, EPSILON, SIZE, ROTARY, BLOCK).to(dtype)
        value = tl.load(own + KV_HEADS * SIZE + columns, columns < SIZE, 0)
        entry = cache + _key_offset(slot // PAGE, slot % PAGE, kv_head, KV_HEADS, PAGE, SIZE) + columns
        writes = (split == 0) & (tile == 0) & (slot >= 0) & (columns < SIZE)
        tl.store(entry, key, writes)
        tl.store(entry + KV_HEADS * PAGE * SIZE, value, writes)

        highest = tl.where(split == 0, tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * SCALE, NO_SCORE)
        total = tl.zeros((QUERIES,), tl.float32) + (split == 0)
        sums = tl.zeros((QUERIES, BLOCK), tl.float32) + tl.where(split == 0, value.to(tl.float32), 0)
        start, end = split * span, tl.minimum(split * span + span, position)
        pages = table + seat.to(tl.int64) * table_width
        highest, total, sums = _attend(
            highest,
            total,
            sums,
            queries,
            end - 1,
            cache,
            pages,
            kv_head,
            start,
            end,
            SCALE,
            KV_HEADS,
            PAGE,
            SIZE,
            KEYS,
            True,
        )
        store_split(parts, masses, out, row * HEADS + heads, real, split, count, most, highest, total, sums, SIZE)


@triton.jit(do_not_specialize=["first_token"])
def turn_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first_token: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Before `prefill`: turns a token's keys and puts them and its values in the cache, AT_ONCE heads a program."""
    token = first_token + tl.program_id(0)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    slot, angles = tl.load(slots + token), rope + tl.load(positions + token) * ROTARY
    own = qkv + (token * (HEADS + 2 * KV_HEADS) + HEADS + heads) * SIZE
    key_gains = None if gains is None else gains + SIZE
    keys = _turned(own, heads < KV_HEADS, key_gains, angles, EPSILON, SIZE, ROTARY, BLOCK)
    inside = (heads < KV_HEADS) & (columns < SIZE)
    entries = cache + _key_offset(slot // PAGE, slot % PAGE, heads, KV_HEADS, PAGE, SIZE) + columns
    tl.store(entries, keys, inside)
    tl.store(entries + KV_HEADS * PAGE * SIZE, tl.load(own + KV_HEADS * SIZE + columns, inside), inside)


@triton.jit(do_not_specialize=["first_token"])
def turn_queries(
    qkv: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Before `prefill`: leaves a token's turned queries in `out`, where its results will replace them."""
    token = first_token + tl.program_id(0)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    own, angles = (
        qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE,
        rope + tl.load(positions + token) * ROTARY,
    )
    queries = _turned(own, heads < HEADS, gains, angles, EPSILON, SIZE, ROTARY, BLOCK)
    tl.store(out + (token * HEADS + heads) * SIZE + columns, queries, (heads < HEADS) & (columns < SIZE))


@triton.jit(do_not_specialize=["table_width", "first_row", "rows"])
def prefill(
    out: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Rows of several tokens. A program takes QUERIES (token, head) pairs of one row and one KV head.

    Packing a group's heads into the tile fills it whatever the group size, and keeps its tokens close
    together, so few key tiles need the causal mask. The last blocks have the most keys, so they start first.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    row, block = find_block(starts, first_row, rows, program // KV_HEADS, GROUP, QUERIES)
    start = tl.load(starts + row)
    pairs = (tl.load(starts + row + 1) - start) * GROUP
    if block * QUERIES < pairs:
        index = block * QUERIES + tl.arange(0, QUERIES)[:, None]
        columns = tl.arange(0, BLOCK)[None, :]
        places = out + ((start + index // GROUP) * HEADS + kv_head * GROUP + index % GROUP) * SIZE + columns
        inside = (index < pairs) & (columns < SIZE)
        queries = tl.load(places, inside, 0)

        history = tl.load(positions + start)
        seen_by_all = (history + block * QUERIES // GROUP + 1) // KEYS * KEYS
        end = history + (tl.minimum(block * QUERIES + QUERIES, pairs) - 1) // GROUP + 1
        pages = table + tl.load(seats + row).to(tl.int64) * table_width
        highest = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total, sums = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
        highest, total, sums = _attend(
            highest,
            total,
            sums,
            queries,
            None,
            cache,
            pages,
            kv_head,
            0,
            seen_by_all,
            SCALE,
            KV_HEADS,
            PAGE,
            SIZE,
            KEYS,
            False,
        )
        own = history + index // GROUP
        highest, total, sums = _attend(
            highest,
            total,
            sums,
            queries,
            own,
            cache,
            pages,
            kv_head,
            seen_by_all,
            end,
            SCALE,
            KV_HEADS,
            PAGE,
            SIZE,
            KEYS,
            True,
        )
        tl.store(places, sums / total[:, None], inside)
