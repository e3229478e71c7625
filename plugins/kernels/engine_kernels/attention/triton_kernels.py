"""Grouped-query attention over a paged cache of [blocks, 2 × kv_heads, page_size, head_size], keys first.

qkv is [tokens, qkv_width] and out is [tokens, heads, head_size]. Each key's block is looked up on its own, so tiles are
independent of the page size. Slots past a request's end or behind its window are never loaded: they may hold NaN, which
a softmax weight of zero would not remove.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_kv_split, load_num_blocks, load_num_splits, load_query_block
from engine_kernels.attention.triton_rope import norm_and_rope, table_rows
from engine_kernels.attention.triton_softmax import (
    NO_SCORE,
    add_sinks,
    fixed_softmax,
    initial_state,
    may_have_overflowed,
    online_softmax,
    store_split,
)
from engine_kernels.triton_casts import from_cache, load_inside, to_cache


@triton.jit
def _load_heads(
    heads: tl.tensor, real: tl.tensor, norm_weight: tl.tensor, rope: tl.tensor, position: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Query or key heads after their norm and RoPE, in the model's dtype."""
    cos_sin = None if rope is None else rope + tl.maximum(position, 0) * SHAPE.rotary_size
    result = norm_and_rope(
        heads, real, norm_weight, cos_sin, SHAPE.epsilon, SHAPE.head_size, SHAPE.rotary_size, SHAPE.head_block, False
    )
    return result.to(heads.dtype.element_ty)


@triton.jit
def _rope_rows(positions: tl.tensor, rope_positions: tl.tensor, tokens: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return table_rows(positions, rope_positions, tokens, SHAPE.mrope_section, SHAPE.rotary_size, SHAPE.head_block)


@triton.jit
def _key_offset(block_id: tl.tensor, offset: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    in_block = (kv_head * SHAPE.page_size + offset.to(tl.int32)) * SHAPE.head_size
    return block_id.to(tl.int64) * (2 * SHAPE.value_offset) + in_block


@triton.jit
def _load_scales(cache_scales: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale of the scores, and that of the result."""
    if cache_scales is None:
        return SHAPE.qk_scale, 1.0
    else:
        return SHAPE.qk_scale * tl.load(cache_scales), tl.load(cache_scales + 1)


@triton.jit
def _store_kv(
    token: tl.tensor,
    kv_heads: tl.tensor,
    real: tl.tensor,
    norm_weight: tl.tensor,
    rope: tl.tensor,
    position: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    slot: tl.tensor,
    writes: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Caches some KV heads of one token, or one head of some tokens. Returns the keys and values as they are stored."""
    columns = tl.arange(0, SHAPE.head_block)[None, :]
    inside = real & (columns < SHAPE.head_size)
    source = token + (SHAPE.num_heads + kv_heads) * SHAPE.head_size
    keys = _load_heads(
        source, real, None if norm_weight is None else norm_weight + SHAPE.head_size, rope, position, SHAPE
    )
    keys = to_cache(keys, cache_scales, SHAPE)
    values = tl.load(source + SHAPE.num_kv_heads * SHAPE.head_size + columns, inside, 0)
    if SHAPE.value_norm:
        wide = values.to(tl.float32)
        rstd = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / SHAPE.head_size + SHAPE.epsilon)
        values = (wide * rstd).to(values.dtype)
    values = to_cache(values, None if cache_scales is None else cache_scales + 1, SHAPE)
    entries = cache + _key_offset(slot // SHAPE.page_size, slot % SHAPE.page_size, kv_heads, SHAPE) + columns
    tl.store(entries, keys, inside & writes)
    tl.store(entries + SHAPE.value_offset, values, inside & writes)
    return keys, values


@triton.jit
def _clamped_positions(first: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A tile's key positions. Past the end, the last key stands in, which spares the loads a mask."""
    return tl.minimum(first + tl.arange(0, BLOCK_N), tl.maximum(end - 1, 0)).to(tl.uint32)


@triton.jit
def _load_block_ids(
    table_row: tl.tensor, first: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    return tl.load(table_row + _clamped_positions(first, end, BLOCK_N) // SHAPE.page_size)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tensor,
    first_visible: tl.tensor,
    last_visible: tl.tensor,
    source: tl.tuple,
    block_ids: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    qk_scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FIXED_MAX: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Runs the online softmax over the keys from `start` up to `end`, masked by the two bounds that are not None.

    Without `last_visible`, the range must be whole tiles. `block_ids` are those of the first tile. Each further tile's
    are looked up while the keys before it are in flight. With FIXED_MAX, m_i stays as it is: see `fixed_softmax`.
    """
    m_i, l_i, acc = state
    cache, table_row, kv_head = source
    columns = tl.arange(0, SHAPE.head_block)[None, :]
    EVEN: tl.constexpr = SHAPE.head_block == SHAPE.head_size
    for first in range(start, end, BLOCK_N):
        positions = first + tl.arange(0, BLOCK_N)
        loaded = positions.to(tl.uint32) if last_visible is None else _clamped_positions(first, end, BLOCK_N)
        pointers = cache + _key_offset(block_ids, loaded % SHAPE.page_size, kv_head, SHAPE)[:, None] + columns
        keys = load_inside(pointers, columns < SHAPE.head_size, EVEN)
        values = load_inside(pointers + SHAPE.value_offset, columns < SHAPE.head_size, EVEN)
        block_ids = _load_block_ids(table_row, first + BLOCK_N, end, SHAPE, BLOCK_N)
        scores = SHAPE.functions.score_keys(queries, keys, first, SHAPE, TRANSPOSED)
        if last_visible is not None:
            scores = tl.where(positions[None, :] <= last_visible, scores, -float("inf"))
        if first_visible is not None:
            scores = tl.where(positions[None, :] >= first_visible, scores, -float("inf"))
        values = from_cache(values, queries.dtype, SHAPE)
        if FIXED_MAX:
            l_i, acc = fixed_softmax(m_i, l_i, acc, scores, qk_scale, values)
            acc = SHAPE.functions.await_dot(acc)  # frees p's registers for the next scores
        else:
            m_i, l_i, acc = online_softmax(m_i, l_i, acc, scores, qk_scale, values, TRANSPOSED)
    return m_i, l_i, acc


@triton.jit
def _repeat_rows(rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Repeats the rows until there are COUNT."""
    repeats = tl.broadcast_to(rows[None, :, :], (COUNT // rows.shape[0], rows.shape[0], rows.shape[1]))
    return tl.reshape(repeats, (COUNT, rows.shape[1]))


@triton.jit(do_not_specialize=["table_width"])
def decode(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_positions: tl.tensor,
    norm_weight: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    sinks: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Split-KV attention for decode rows. The grid is (kv_heads × tiles of query heads, KV splits).

    A KV head's query heads are the first BLOCK_GROUP rows of a [BLOCK_M, BLOCK_N] dot, so the cache is read once. The
    norm, RoPE and the cache write happen here too, since a launch costs more than they do. A row's first split starts
    from the new token itself, in registers, so no program reads what another has just written.
    """
    GROUP: tl.constexpr = SHAPE.num_heads // SHAPE.num_kv_heads
    kv_head = tl.program_id(0) % SHAPE.num_kv_heads
    tile = tl.program_id(0) // SHAPE.num_kv_heads
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        split, row, req_index, position, start, end = load_kv_split(items, item)
        slot = tl.load(slot_mapping + row)
        table_row = block_table + req_index.to(tl.int64) * table_width
        block_ids = _load_block_ids(table_row, start, end, SHAPE, BLOCK_N)
        token = qkv + row * SHAPE.qkv_width
        members = tile * BLOCK_M + tl.arange(0, BLOCK_GROUP)[:, None]
        group = token + (kv_head * GROUP + members) * SHAPE.head_size
        rope_rows = _rope_rows(position, rope_positions, row, SHAPE)
        queries = _load_heads(group, members < GROUP, norm_weight, rope, rope_rows, SHAPE)
        writes = (split == 0) & (tile == 0) & (slot >= 0)
        stored_key, stored_value = _store_kv(
            token, kv_head, split >= 0, norm_weight, rope, rope_rows, cache, cache_scales, slot, writes, SHAPE
        )
        key = from_cache(stored_key, tl.float32, SHAPE)
        value = from_cache(stored_value, tl.float32, SHAPE)

        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        scores = _repeat_rows(tl.sum(queries.to(tl.float32) * key, 1)[:, None], BLOCK_M)
        queries = _repeat_rows(queries, BLOCK_M)
        m_i = tl.where(split == 0, tl.reshape(scores, BLOCK_M) * qk_scale, NO_SCORE)
        l_i = tl.zeros((BLOCK_M,), tl.float32) + (split == 0)
        acc = tl.zeros((BLOCK_M, SHAPE.head_block), tl.float32) + tl.where(split == 0, value, 0)
        source = (cache, table_row, kv_head)
        m_i, l_i, acc = _attend(
            (m_i, l_i, acc), queries, None, end - 1, source, block_ids, start, end, qk_scale, SHAPE, BLOCK_N, TRANSPOSED
        )
        in_group = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        heads = kv_head * GROUP + in_group
        real = in_group < GROUP
        state = add_sinks((m_i, l_i, acc * value_scale), sinks, heads, real & (split == 0))
        store_split(
            partial_out, partial_lse, out, item, row, num_splits, heads, real, state, SHAPE.num_heads, SHAPE.head_size
        )


@triton.jit(do_not_specialize=["table_width"])
def verify(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_positions: tl.tensor,
    norm_weight: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    sinks: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """As `decode`, for verify rows of QUERY_LEN tokens. The dot's rows are (token, head) pairs.

    A row's last split caches the new tokens and reads them back with its keys: a second dot would spill registers.
    Every tile of queries writes them, with the same values, so no program waits for another.
    """
    GROUP: tl.constexpr = SHAPE.num_heads // SHAPE.num_kv_heads
    HEADS: tl.constexpr = QUERY_LEN * SHAPE.num_heads
    kv_head = tl.program_id(0) % SHAPE.num_kv_heads
    tile = tl.program_id(0) // SHAPE.num_kv_heads
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        split, row, req_index, position, start, end = load_kv_split(items, item)
        pairs = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        real = pairs < QUERY_LEN * GROUP
        in_row = tl.minimum(pairs // GROUP, QUERY_LEN - 1)
        tokens = row * QUERY_LEN + in_row
        heads = kv_head * GROUP + pairs % GROUP
        query_positions = tl.maximum(tl.load(positions + tokens), position)[:, None]  # padding acts as the first token
        pointers = qkv + tokens * SHAPE.qkv_width + heads * SHAPE.head_size
        rope_rows = _rope_rows(query_positions, rope_positions, tokens[:, None], SHAPE)
        queries = _load_heads(pointers[:, None], real[:, None], norm_weight, rope, rope_rows, SHAPE)
        if split == num_splits - 1:
            new = row * QUERY_LEN + tl.arange(0, BLOCK_TOKENS)[:, None]
            inside = new < (row + 1) * QUERY_LEN
            new_positions = tl.load(positions + new, inside, -1)
            slots = tl.load(slot_mapping + new, inside, -1)
            new_qkv = qkv + new * SHAPE.qkv_width
            new_rows = _rope_rows(new_positions, rope_positions, tl.where(inside, new, 0), SHAPE)
            _store_kv(
                new_qkv, kv_head, slots >= 0, norm_weight, rope, new_rows, cache, cache_scales, slots, True, SHAPE
            )
            end = tl.max(new_positions) + 1
        tl.debug_barrier()

        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        table_row = block_table + req_index.to(tl.int64) * table_width
        m_i, l_i, acc = _attend(
            initial_state(BLOCK_M, SHAPE.head_block),
            queries,
            query_positions + 1 - SHAPE.window if SHAPE.window > 0 else None,
            end - 1 if SHAPE.two_way_drafts else tl.minimum(query_positions, end - 1),
            (cache, table_row, kv_head),
            _load_block_ids(table_row, start, end, SHAPE, BLOCK_N),
            start,
            end,
            qk_scale,
            SHAPE,
            BLOCK_N,
            TRANSPOSED,
        )
        state = add_sinks((m_i, l_i, acc * value_scale), sinks, heads, real & (split == 0))
        heads += in_row * SHAPE.num_heads
        store_split(partial_out, partial_lse, out, item, row, num_splits, heads, real, state, HEADS, SHAPE.head_size)


@triton.jit(do_not_specialize=["first_token"])
def rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_positions: tl.tensor,
    norm_weight: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """The norm, RoPE and cache write before `prefill`. The grid is (tokens, tiles of query heads and of KV heads).

    The queries go to `out`, where `prefill` replaces them with its results. A padding token gets zeros there.
    """
    QUERY_TILES: tl.constexpr = (SHAPE.num_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = first_token + tl.program_id(0)
    tile = tl.program_id(1)
    source = qkv + token * SHAPE.qkv_width
    position = tl.load(positions + token)
    heads = tile * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, SHAPE.head_block)[None, :]
    rope_rows = _rope_rows(position, rope_positions, token, SHAPE)
    if tile < QUERY_TILES:
        real = heads < SHAPE.num_heads
        queries = _load_heads(source + heads * SHAPE.head_size, real, norm_weight, rope, rope_rows, SHAPE)
        offsets = (token * SHAPE.num_heads + heads) * SHAPE.head_size + columns
        tl.store(out + offsets, tl.where(position >= 0, queries, 0), real & (columns < SHAPE.head_size))
    else:
        heads -= QUERY_TILES * BLOCK_HEADS
        real = heads < SHAPE.num_kv_heads
        slot = tl.load(slot_mapping + token)
        _store_kv(source, heads, real, norm_weight, rope, rope_rows, cache, cache_scales, slot, slot >= 0, SHAPE)


@triton.jit
def _attend_masked(
    state: tl.tuple,
    queries: tl.tensor,
    bounds: tl.tuple,
    source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    qk_scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`_attend` for prefill, with masks. `bounds` holds each query's position, and the last key that it sees."""
    query_positions, last_keys = bounds
    block_ids = _load_block_ids(source[1], start, end, SHAPE, BLOCK_N)
    first = query_positions + 1 - SHAPE.window if SHAPE.window > 0 else None
    last = tl.minimum(last_keys, end - 1) if SHAPE.window > 0 else last_keys
    m_i, l_i, acc = _attend(state, queries, first, last, source, block_ids, start, end, qk_scale, SHAPE, BLOCK_N, False)
    return m_i, l_i, acc


@triton.jit(do_not_specialize=["table_width"])
def prefill(
    out: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    last_visible: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FIXED_MAX: tl.constexpr,
) -> None:
    """Flash attention for prefill rows, from the queries in `out`. The grid is (query blocks × kv_heads,).

    A block is BLOCK_M (token, head) pairs of one row and one KV head. Packing a group's heads fills the tile whatever
    the group size, and keeps its tokens close together, so few key tiles need a mask. KV heads vary fastest, so a card
    that assigns programs to its XCDs round-robin keeps each head's keys in few of their L2 caches.

    With FIXED_MAX, the masked keys on the diagonal come first, and their m_i stays fixed for all earlier keys. If those
    score too far above it, the block starts again with a running maximum. It does not support a window.
    """
    GROUP: tl.constexpr = SHAPE.num_heads // SHAPE.num_kv_heads
    kv_head = tl.program_id(0) % SHAPE.num_kv_heads
    item = tl.program_id(0) // SHAPE.num_kv_heads
    if load_num_blocks(items, item) > 0:
        block, _, req_index, context_len, first_token, query_len = load_query_block(items, item)
        pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tl.arange(0, SHAPE.head_block)[None, :]
        heads = (first_token + pairs // GROUP) * SHAPE.num_heads + kv_head * GROUP + pairs % GROUP
        pointers = out + heads * SHAPE.head_size + columns
        inside = (pairs < query_len * GROUP) & (columns < SHAPE.head_size)
        queries = tl.load(pointers, inside, 0)

        first_position = context_len + block * BLOCK_M // GROUP
        end = context_len + tl.minimum(((block + 1) * BLOCK_M - 1) // GROUP + 1, query_len)
        query_positions = context_len + pairs // GROUP
        table_row = block_table + req_index.to(tl.int64) * table_width
        source = (cache, table_row, kv_head)
        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        state = initial_state(BLOCK_M, SHAPE.head_block)

        # Every query sees the keys from `low` up to `high`, so those need no mask.
        high = (first_position + 1) // BLOCK_N * BLOCK_N
        if SHAPE.window > 0:
            query_positions = tl.minimum(query_positions, end - 1)
        last_keys = query_positions
        keys_end = end
        if last_visible is not None:
            own = last_visible + first_token
            last_keys = tl.load(own + tl.minimum(pairs // GROUP, query_len - 1))
            keys_end = tl.load(own + (end - 1 - context_len)) + 1
        bounds = (query_positions, last_keys)
        if SHAPE.window > 0:
            start = tl.maximum(first_position + 1 - SHAPE.window, 0)
            low = start + tl.cdiv(tl.maximum(end - SHAPE.window, 0) - start, BLOCK_N) * BLOCK_N
            low = tl.minimum(low, keys_end)
            high = low + tl.maximum(first_position + 1 - low, 0) // BLOCK_N * BLOCK_N
            state = _attend_masked(state, queries, bounds, source, start, low, qk_scale, SHAPE, BLOCK_N)
        else:
            low = 0
        if FIXED_MAX:
            high = first_position // BLOCK_N * BLOCK_N  # so that every query gets its m_i from a real score
            NARROW: tl.constexpr = max(BLOCK_N // 2, 16)  # masks take registers
            state = _attend_masked(state, queries, bounds, source, high, keys_end, qk_scale, SHAPE, NARROW)
            ids = _load_block_ids(table_row, 0, keys_end, SHAPE, BLOCK_N)
            state = _attend(state, queries, None, None, source, ids, 0, high, qk_scale, SHAPE, BLOCK_N, False, True)
            if may_have_overflowed(state[1]):
                state = initial_state(BLOCK_M, SHAPE.head_block)
                state = _attend_masked(state, queries, bounds, source, 0, keys_end, qk_scale, SHAPE, NARROW)
        else:
            block_ids = _load_block_ids(table_row, low, keys_end, SHAPE, BLOCK_N)
            state = _attend(state, queries, None, None, source, block_ids, low, high, qk_scale, SHAPE, BLOCK_N, False)
            state = _attend_masked(state, queries, bounds, source, high, keys_end, qk_scale, SHAPE, BLOCK_N)
        own_heads = kv_head * GROUP + (block * BLOCK_M + tl.arange(0, BLOCK_M)) % GROUP
        _, l_i, acc = add_sinks(state, sinks, own_heads, own_heads >= 0)
        tl.store(pointers, acc * (value_scale / l_i)[:, None], inside)


@triton.jit
def gate_output(qkv: tl.tensor, out: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Multiplies `out` by the sigmoid of the gates at the end of qkv. The grid is (tokens, tiles of BLOCK columns)."""
    WIDTH: tl.constexpr = SHAPE.num_heads * SHAPE.head_size
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(qkv + (token + 1) * SHAPE.qkv_width - WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    pointers = out + token * WIDTH + columns
    tl.store(pointers, tl.load(pointers, columns < WIDTH, 0).to(tl.float32) * tl.sigmoid(gates), columns < WIDTH)
