"""Compressed attention. Its inner loop is MLA's decode, since there too one vector is both key and value.

Every token attends as a decode row does, in `splits` parts: the first over its window, and the others over its entries.
`merge` then joins them with the sink. So one build serves decode, prefill and verify, in graphs or not.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import ITEM_SIZE, _store_items
from engine_kernels.attention.triton_softmax import NO_SCORE, add_sinks
from engine_kernels.compressed.triton_common import normalize, rotate_end, store_vector
from engine_kernels.mla.triton_attention import decode_latent
from engine_kernels.mla.triton_metadata import _find_rows

BLOCK = tl.constexpr(256)
PREPARED_HEADS = tl.constexpr(8)  # to a program
MERGED_SPLITS = tl.constexpr(8)  # at a time


@triton.jit(do_not_specialize=["num_rows", "num_tokens", "splits", "block_n"])
def list_splits(
    positions: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    items: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    splits: tl.tensor,
    block_n: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fills the work list items [tokens, splits], for `load_kv_split`. An entry split has whole tiles of `block_n`.

    A split's request is its row of the table that it reads: of the block table, or of a table of entries' slots.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    used = index < num_tokens * splits
    tokens = index // splits
    split = index % splits
    position = tl.load(positions + tokens, used, -1)
    table_row = tl.load(req_indices + _find_rows(cu_seqlens_q, num_rows, tokens))
    start = tl.maximum(position + 1 - SHAPE.window, 0)
    end = position + 1
    if SHAPE.ratio > 0:
        count = (position + 1) // SHAPE.ratio
        if SHAPE.top_k > 0:
            count = tl.minimum(count, SHAPE.top_k)
            table_row = tl.where(split == 0, table_row, tokens)
        length = tl.cdiv(count, (splits - 1) * block_n) * block_n
        start = tl.where(split == 0, start, tl.minimum((split - 1) * length, count))
        end = tl.where(split == 0, end, tl.minimum(split * length, count))
    # Any number of splits but 1 makes `decode_latent` store partial results.
    _store_items(items, index, used, (2, split, 0, table_row, position, start, end))


@triton.jit(do_not_specialize=["table_width", "max_entries"])
def list_entry_slots(
    positions: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    entry_table: tl.tensor,
    slots: tl.tensor,
    table_width: tl.tensor,
    max_entries: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fills slots [requests, max_entries] as far as each row's tokens can see. The grid is (rows, programs)."""
    row = tl.program_id(0)
    start = tl.load(cu_seqlens_q + row)
    query_len = tl.load(cu_seqlens_q + row + 1) - start
    position = tl.load(positions + start, query_len > 0, -1)
    req_index = tl.load(req_indices + row).to(tl.int64)
    # A verify row may end in padding, past the end of its table.
    length = tl.minimum(position + query_len, table_width * SHAPE.page_size)
    count = tl.where(position >= 0, length // SHAPE.ratio, 0)
    for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        entries = first + tl.arange(0, BLOCK)
        last_tokens = (entries + 1) * SHAPE.ratio - 1
        block_ids = tl.load(entry_table + req_index * table_width + last_tokens // SHAPE.page_size, entries < count)
        own = block_ids * SHAPE.per_block + last_tokens % SHAPE.page_size // SHAPE.ratio
        tl.store(slots + req_index * max_entries + entries, own, entries < count)


@triton.jit
def prepare_heads(
    queries: tl.tensor,
    projected: tl.tensor,
    rope: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The norms and RoPE. The grid is (tokens, 1 + tiles of heads).

    A token's first program writes its vector to the cache, and the others its queries to out [tokens, heads, size].
    """
    SIZE: tl.constexpr = SHAPE.size
    token = tl.program_id(0)
    position = tl.load(positions + token)
    columns = tl.arange(0, SHAPE.block)[None, :]
    if tl.program_id(1) == 0:
        if position >= 0:
            vector = tl.load(projected + token * (SHAPE.offset + SIZE) + SHAPE.offset + columns, columns < SIZE, 0)
            turned = rotate_end(normalize(vector.to(tl.float32), norm, SIZE, SHAPE), rope, position, SIZE, SHAPE, False)
            store_vector(cache, tl.load(slot_mapping + token), turned, out.dtype.element_ty, SIZE, SHAPE)
    else:
        heads = (tl.program_id(1) - 1) * PREPARED_HEADS + tl.arange(0, PREPARED_HEADS)[:, None]
        inside = (heads < SHAPE.heads) & (columns < SIZE)
        x = tl.load(queries + token * SHAPE.query_width + heads * SIZE + columns, inside, 0)
        result = rotate_end(normalize(x.to(tl.float32), None, SIZE, SHAPE), rope, position, SIZE, SHAPE, False)
        tl.store(out + (token * SHAPE.heads + heads) * SIZE + columns, result, inside)


@triton.jit(do_not_specialize=["table_width", "slots_width"])
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    entries: tl.tensor,
    entry_slots: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    table_width: tl.tensor,
    slots_width: tl.tensor,
    WINDOW_SHAPE: tl.constexpr,
    ENTRY_SHAPE: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Fills partial_out [tokens, splits, heads, size] and partial_lse. The grid is (tiles of heads, splits, tokens).

    To `decode_latent`, a list of slots is a block table with blocks of one slot.
    """
    HEADS: tl.constexpr = WINDOW_SHAPE.num_heads
    SIZE: tl.constexpr = WINDOW_SHAPE.kv_lora_rank
    token = tl.program_id(2)
    first_item = token * tl.num_programs(1)
    queries += token * (HEADS * SIZE)
    partial_out += first_item * (HEADS * SIZE)
    results = (items + first_item * ITEM_SIZE, partial_out, partial_lse + first_item * HEADS, partial_out)
    if tl.program_id(1) == 0:
        window = (queries, queries, cache, None, items, block_table)
        decode_latent(
            *window, *results, table_width, WINDOW_SHAPE, QUERY_LEN, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED, SLICES
        )
    elif entries is not None:
        listed = (queries, queries, entries, None, items, entry_slots)
        decode_latent(
            *listed, *results, slots_width, ENTRY_SHAPE, QUERY_LEN, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED, SLICES
        )


@triton.jit(do_not_specialize=["splits"])
def merge(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Joins a head's splits and its sink, and undoes RoPE, into out [groups, tokens, a group's heads, size].

    The grid is (tokens, heads).
    """
    SIZE: tl.constexpr = SHAPE.size
    IN_GROUP: tl.constexpr = SHAPE.heads // SHAPE.groups
    token = tl.program_id(0)
    head = tl.program_id(1)
    position = tl.load(positions + token)
    columns = tl.arange(0, SHAPE.block)[None, :]
    m_i = tl.full((1,), NO_SCORE, tl.float32)
    l_i = tl.zeros((1,), tl.float32)
    acc = tl.zeros((1, SHAPE.block), tl.float32)
    m_i, l_i, acc = add_sinks((m_i, l_i, acc), sinks, head + tl.arange(0, 1), tl.full((1,), True, tl.int1))
    for first in range(0, splits, MERGED_SPLITS):
        split = first + tl.arange(0, MERGED_SPLITS)[:, None]
        rows = (token * splits + split) * SHAPE.heads + head
        lse = tl.load(partial_lse + rows, split < splits, NO_SCORE)
        values = tl.load(partial_out + rows * SIZE + columns, (split < splits) & (columns < SIZE), 0)
        m_new = tl.maximum(m_i, tl.max(lse, 0))
        weights = tl.exp2(lse - m_new[None, :])
        alpha = tl.exp2(m_i - m_new)
        acc = acc * alpha[:, None] + tl.sum(weights * values.to(tl.float32), 0, keep_dims=True)
        l_i = l_i * alpha + tl.sum(weights, 0)
        m_i = m_new
    result = rotate_end(acc / l_i[:, None], rope, position, SIZE, SHAPE, True)
    row = (head // IN_GROUP * tl.num_programs(0) + token) * IN_GROUP + head % IN_GROUP
    tl.store(out + row * SIZE + columns, result, columns < SIZE)
