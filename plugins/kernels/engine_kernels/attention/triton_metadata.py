"""Kernels that turn a batch into work lists, once a step, and the functions that read those lists.

A work list is [items, 8] in int32, with the used items first. An attention program reads one item, and so learns all
that it needs from one cache line. The host needs only an upper bound on the items, which lets a graph replay any batch.
"""

import triton
import triton.language as tl

ITEM_SIZE = tl.constexpr(8)
_ROWS = tl.constexpr(128)  # the list kernels take this many rows at a time, one to a thread


@triton.jit
def load_num_decodes(counts: tl.tensor, num_decodes: tl.tensor) -> tl.tensor:
    """The number of decode rows: the host's, or if that is negative, a captured prefill's from `Batch.counts`."""
    return tl.load(counts, num_decodes < 0, num_decodes)


@triton.jit
def _store_items(items: tl.tensor, index: tl.tensor, used: tl.tensor, fields: tl.tuple) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(items + index * ITEM_SIZE + field, fields[field], used)


@triton.jit
def _clear_items(items: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    for first in range(start, end, _ROWS):
        index = first + tl.arange(0, _ROWS)
        tl.store(items + index * ITEM_SIZE, 0, index < end)


@triton.jit
def _load_contexts(source: tl.tuple, first_row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For _ROWS rows: the request, the position, and the start and length of the keys to split."""
    positions, req_indices, num_rows, query_len, new_keys, window = source
    rows = first_row + tl.arange(0, _ROWS)
    req_index = tl.load(req_indices + rows, rows < num_rows, -1)
    position = tl.load(positions + rows * query_len, rows < num_rows, -1)
    start = tl.maximum(position + 1 - window, 0)
    length = tl.where(req_index >= 0, tl.maximum(position + new_keys - start, 0), 0)
    return req_index, position, start, length


@triton.jit
def _divide(
    length: tl.tensor, even_len: tl.tensor, max_splits: tl.tensor, block_n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number of splits for `length` keys, and their length: whole tiles, and as near to `even_len` as can be."""
    wanted = tl.minimum(tl.maximum((length + even_len // 2) // even_len, 1), max_splits)
    split_len = tl.maximum(tl.cdiv(length, wanted * block_n), 1) * block_n
    return tl.maximum(tl.cdiv(length, split_len), 1), split_len


@triton.jit(
    do_not_specialize=[
        "num_decodes",
        "query_len",
        "new_keys",
        "window",
        "target_splits",
        "max_splits",
        "block_n",
        "max_items",
    ]
)
def list_kv_splits(
    positions: tl.tensor,
    req_indices: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    row_items: tl.tensor,
    num_decodes: tl.tensor,
    query_len: tl.tensor,
    new_keys: tl.tensor,
    window: tl.tensor,
    target_splits: tl.tensor,
    max_splits: tl.tensor,
    block_n: tl.tensor,
    max_items: tl.tensor,
) -> None:
    """Lists the KV splits of rows of `query_len` tokens, for `load_kv_split`. One program does it all.

    The keys in all rows' windows make `target_splits` even splits, and a row gets splits by its length. So one long
    request among short ones still spreads over the card. Rows with several splits come first: they are the longest,
    and their partial results then need few slots. A row with a negative request index gets no item.
    row_items is [rows, 2]: each row's first item, and its number of splits.
    """
    num_rows = load_num_decodes(counts, num_decodes)
    source = (positions, req_indices, num_rows, query_len, new_keys, window)
    total_len = tl.zeros((), tl.int64)
    for first_row in range(0, num_rows, _ROWS):
        total_len += tl.sum(_load_contexts(source, first_row)[3].to(tl.int64))
    even_len = tl.maximum(tl.cdiv(total_len, target_splits), block_n).to(tl.int32)

    next_whole = 0
    for first_row in range(0, num_rows, _ROWS):
        num_splits = _divide(_load_contexts(source, first_row)[3], even_len, max_splits, block_n)[0]
        next_whole += tl.sum(tl.where(num_splits > 1, num_splits, 0))

    next_split = 0
    for first_row in range(0, num_rows, _ROWS):
        rows = first_row + tl.arange(0, _ROWS)
        req_index, position, start, length = _load_contexts(source, first_row)
        num_splits, split_len = _divide(length, even_len, max_splits, block_n)
        num_splits = tl.where(req_index >= 0, num_splits, 0)
        whole = (num_splits == 1).to(tl.int32)
        parts = num_splits - whole
        first_item = tl.where(whole == 1, next_whole + tl.cumsum(whole, 0), next_split + tl.cumsum(parts, 0))
        first_item -= num_splits
        next_whole += tl.sum(whole)
        next_split += tl.sum(parts)
        tl.store(row_items + 2 * rows, first_item, rows < num_rows)
        tl.store(row_items + 2 * rows + 1, num_splits, rows < num_rows)
        for split in range(tl.max(num_splits)):
            kv_start = start + split * split_len
            kv_end = tl.minimum(kv_start + split_len, start + length)
            fields = (num_splits, split, rows, req_index, position, kv_start, kv_end)
            _store_items(items, first_item + split, split < num_splits, fields)
    _clear_items(items, next_whole, max_items)


@triton.jit
def load_num_splits(items: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The number of KV splits of an item's row. It is 0 for an unused item, whose other fields mean nothing."""
    return tl.load(items + item * ITEM_SIZE)


@triton.jit
def load_kv_split(
    items: tl.tensor, item: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A KV split's number in its row, the row, its request, its first token's position, and the keys' start and end."""
    own = items + item * ITEM_SIZE
    return tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)


@triton.jit
def _load_rows(source: tl.tuple, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's first token, its length, the first of its blocks to list, and how many to list."""
    cu_seqlens_q, read_tokens, num_rows, num_read, group, block_m = source
    start = tl.load(cu_seqlens_q + rows, rows < num_rows, 0)
    query_len = tl.load(cu_seqlens_q + rows + 1, rows < num_rows, 0) - start
    first_read = tl.where(num_read < 0, 0, query_len)
    for index in range(num_read):
        in_row = tl.load(read_tokens + index) - start
        first_read = tl.where(in_row >= 0, tl.minimum(first_read, in_row), first_read)
    first_block = first_read * group // block_m
    num_blocks = tl.where(first_read < query_len, tl.cdiv(query_len * group, block_m) - first_block, 0)
    return start, query_len, first_block, num_blocks


@triton.jit(do_not_specialize=["num_decodes", "num_rows", "num_read", "group", "block_m", "max_items"])
def list_query_blocks(
    positions: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    counts: tl.tensor,
    read_tokens: tl.tensor,
    items: tl.tensor,
    num_decodes: tl.tensor,
    num_rows: tl.tensor,
    num_read: tl.tensor,
    group: tl.tensor,
    block_m: tl.tensor,
    max_items: tl.tensor,
) -> None:
    """Lists the prefill rows' blocks of `block_m` queries, for `load_query_block`. A token has `group` queries.

    One program does it all. A row's last block has the most keys, so it comes first. Unless `num_read` is negative,
    a row's blocks before the first of its `read_tokens` are left out.
    """
    first_prefill = load_num_decodes(counts, num_decodes)
    source = (cu_seqlens_q, read_tokens, num_rows, num_read, group, block_m)
    num_items = 0
    for first_row in range(first_prefill, num_rows, _ROWS):
        num_items += tl.sum(_load_rows(source, first_row + tl.arange(0, _ROWS))[3])

    next_item = 0
    for first_row in range(first_prefill, num_rows, _ROWS):
        rows = first_row + tl.arange(0, _ROWS)
        start, query_len, first_block, num_blocks = _load_rows(source, rows)
        position = tl.load(positions + start, query_len > 0, 0)
        req_index = tl.load(req_indices + rows, query_len > 0, 0)
        last_item = next_item + tl.cumsum(num_blocks, 0) - 1
        next_item += tl.sum(num_blocks)
        for block in range(tl.max(num_blocks)):
            fields = (num_items, first_block + block, rows, req_index, position, start, query_len)
            _store_items(items, last_item - block, block < num_blocks, fields)
    _clear_items(items, num_items, max_items)


@triton.jit
def load_num_blocks(items: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The number of query blocks in the list, or 0 if this item is not one of them."""
    return tl.load(items + item * ITEM_SIZE)


@triton.jit
def load_query_block(
    items: tl.tensor, item: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's number in its row, the row, its request, and the row's first position, first token and length."""
    own = items + item * ITEM_SIZE
    return tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
