"""Attention over one rank's shard of a context, and the merge of all ranks' results.

The gathered queries are [ranks, tokens, heads, head_size], and all read the one KV head. Keys are counted within the
shard, so a query's causal bound is its local position: the index of the last key of the shard that it sees, or -1.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_kernels import _attend, _attend_masked, _load_block_ids, _load_scales
from engine_kernels.attention.triton_metadata import load_kv_split, load_num_blocks, load_num_splits, load_query_block
from engine_kernels.attention.triton_records import by_rank, lse_of, store_records
from engine_kernels.attention.triton_softmax import NO_SCORE, add_sinks, initial_state, merge_row, store_split


@triton.jit
def _local(positions: tl.tensor, rank: tl.tensor, RECORDS: tl.constexpr) -> tl.tensor:
    return (positions + RECORDS.ranks - rank) // RECORDS.ranks - 1


@triton.jit(do_not_specialize=["table_width", "num_tokens"])
def decode_shard(
    gathered: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    local_positions: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    table_width: tl.tensor,
    num_tokens: tl.tensor,
    SHAPE: tl.constexpr,
    RECORDS: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Split-KV attention for decode and verify rows, whose tokens are cached already. Every split leaves a partial.

    The grid is (tiles of BLOCK_M of a row's (token, head) pairs, KV splits). The keys that all of a row's tokens see
    are split, and the last split also gets the rest.
    """
    GROUP: tl.constexpr = RECORDS.ranks * RECORDS.heads
    HEADS: tl.constexpr = QUERY_LEN * GROUP
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        split, row, req_index, position, start, end = load_kv_split(items, item)
        pairs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens = row * QUERY_LEN + tl.minimum(pairs // GROUP, QUERY_LEN - 1)
        columns = tl.arange(0, SHAPE.head_block)[None, :]
        index = by_rank(tokens, pairs % GROUP, num_tokens, RECORDS)[:, None]
        queries = tl.load(gathered + index * SHAPE.head_size + columns, columns < SHAPE.head_size, 0)
        if QUERY_LEN == 1:
            last_keys = end - 1
        else:
            query_positions = tl.maximum(tl.load(local_positions + tokens), position)  # padding acts as the first token
            end = tl.where(split == num_splits - 1, tl.max(query_positions) + 1, end)
            last_keys = tl.minimum(query_positions, end - 1)[:, None]
        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        table_row = block_table + req_index.to(tl.int64) * table_width
        block_ids = _load_block_ids(table_row, start, end, SHAPE, BLOCK_N)
        source = (cache, table_row, 0)
        state = initial_state(BLOCK_M, SHAPE.head_block)
        m_i, l_i, acc = _attend(
            state, queries, None, last_keys, source, block_ids, start, end, qk_scale, SHAPE, BLOCK_N, TRANSPOSED
        )
        state = (m_i, l_i, acc * value_scale)
        store_split(
            partial_out, partial_lse, None, item, row, num_splits, pairs, pairs < HEADS, state, HEADS, SHAPE.head_size
        )


@triton.jit(do_not_specialize=["table_width", "num_tokens", "rank"])
def prefill_shard(
    gathered: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    records: tl.tensor,
    table_width: tl.tensor,
    num_tokens: tl.tensor,
    rank: tl.tensor,
    SHAPE: tl.constexpr,
    RECORDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Flash attention for prefill rows. The grid is (blocks of BLOCK_M (token, head) pairs of one row,)."""
    GROUP: tl.constexpr = RECORDS.ranks * RECORDS.heads
    item = tl.program_id(0)
    if load_num_blocks(items, item) > 0:
        block, _, req_index, context_len, first_token, query_len = load_query_block(items, item)
        pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tl.arange(0, SHAPE.head_block)[None, :]
        in_row = tl.minimum(pairs // GROUP, query_len - 1)
        index = by_rank(first_token + in_row, pairs % GROUP, num_tokens, RECORDS)
        queries = tl.load(gathered + index * SHAPE.head_size + columns, columns < SHAPE.head_size, 0)

        last_keys = _local(context_len + in_row, rank, RECORDS)
        last_in_row = tl.minimum(((block + 1) * BLOCK_M - 1) // GROUP, query_len - 1)
        end = _local(context_len + last_in_row, rank, RECORDS) + 1
        # Every query sees the keys up to `high`, so those need no mask.
        high = (_local(context_len + block * BLOCK_M // GROUP, rank, RECORDS) + 1) // BLOCK_N * BLOCK_N
        table_row = block_table + req_index.to(tl.int64) * table_width
        source = (cache, table_row, 0)
        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        state = initial_state(BLOCK_M, SHAPE.head_block)
        block_ids = _load_block_ids(table_row, 0, end, SHAPE, BLOCK_N)
        state = _attend(state, queries, None, None, source, block_ids, 0, high, qk_scale, SHAPE, BLOCK_N, False)
        bounds = (last_keys, last_keys)
        m_i, l_i, acc = _attend_masked(state, queries, bounds, source, high, end, qk_scale, SHAPE, BLOCK_N)
        l_i = tl.where(l_i == 0, 1, l_i)  # a request's first tokens see no key of a later rank
        results = acc * (value_scale / l_i)[:, None]
        lse = (m_i + tl.log2(l_i))[:, None]
        store_records(records + index * RECORDS.width, columns, pairs < query_len * GROUP, results, lse, RECORDS)


@triton.jit(do_not_specialize=["num_tokens"])
def merge_splits_to_records(
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    records: tl.tensor,
    num_tokens: tl.tensor,
    RECORDS: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """As `merge_splits`, for every row, into records."""
    HEADS: tl.constexpr = QUERY_LEN * RECORDS.ranks * RECORDS.heads
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        split, row, _, _, _, _ = load_kv_split(items, item)
        first = (item - split) * HEADS
        out = (records, row * QUERY_LEN, num_tokens)
        job = (partial_out + first * RECORDS.size, partial_lse + first, out, split, num_splits)
        merge_row(job, HEADS, RECORDS.size, RECORDS.size_block, TILE, RECORDS)


@triton.jit(do_not_specialize=["num_tokens"])
def merge_shards(
    records: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    RECORDS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Averages the records that the ranks have sent under exp2(lse), into out [tokens, heads, size].

    The grid is (tokens, tiles of BLOCK_HEADS). A padding token may have no records, and gets zeros.
    """
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    columns = tl.arange(0, RECORDS.size_block)[None, :]
    real = (heads < RECORDS.heads) & (tl.load(positions + token) >= 0)
    m_i, l_i, acc = initial_state(BLOCK_HEADS, RECORDS.size_block)
    for rank in tl.static_range(RECORDS.ranks):
        own = records + ((rank * num_tokens + token) * RECORDS.heads + heads) * RECORDS.width
        lse = tl.load(lse_of(own, RECORDS), real, NO_SCORE)
        results = tl.load(own[:, None] + columns, real[:, None] & (columns < RECORDS.size), 0)
        m_new = tl.maximum(m_i, lse)
        alpha = tl.exp2(m_i - m_new)
        weight = tl.exp2(lse - m_new)
        acc = acc * alpha[:, None] + results.to(tl.float32) * weight[:, None]
        l_i = l_i * alpha + weight
        m_i = m_new
    _, l_i, acc = add_sinks((m_i, l_i, acc), sinks, heads, real)
    pointers = out + (token * RECORDS.heads + heads[:, None]) * RECORDS.size + columns
    tl.store(pointers, acc / l_i[:, None], (heads[:, None] < RECORDS.heads) & (columns < RECORDS.size))
