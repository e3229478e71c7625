"""Kernels that decide, once a step, which prefill rows are expanded, and list those rows' cache slots.

The expanded rows' contexts lie end to end as one sequence of keys, with row r from cu_seqlens_k[r] on.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_row", "num_rows", "min_query_len", "max_keys", "max_seq_len"])
def choose_expanded_rows(
    positions: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    min_query_len: tl.tensor,
    max_keys: tl.tensor,
    max_seq_len: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills cu_seqlens_k [rows + 1], in one program. A row that is not expanded has no keys there.

    Rows from `first_row` on with at least `min_query_len` tokens are expanded, until `max_keys` would be passed.
    Those longer than `max_seq_len`, which may be None, are not.
    """
    tl.store(cu_seqlens_k, 0)
    num_wanted = tl.zeros((), tl.int64)
    num_keys = 0
    for first in range(0, num_rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        start = tl.load(cu_seqlens_q + rows, rows < num_rows, 0)
        query_len = tl.load(cu_seqlens_q + rows + 1, rows < num_rows, 0) - start
        wanted = (rows >= first_row) & (query_len >= min_query_len)
        seq_len = tl.load(positions + start, wanted, 0) + query_len
        if max_seq_len is not None:
            wanted &= seq_len <= max_seq_len
        seq_len = tl.where(wanted & (seq_len <= max_keys), seq_len, 0)
        fits = num_wanted + tl.cumsum(seq_len.to(tl.int64), 0) <= max_keys
        num_wanted += tl.sum(seq_len.to(tl.int64))
        seq_len = tl.where(fits, seq_len, 0)
        tl.store(cu_seqlens_k + rows + 1, num_keys + tl.cumsum(seq_len, 0), rows < num_rows)
        num_keys += tl.sum(seq_len)


@triton.jit
def _find_rows(cu_seqlens: tl.tensor, num_rows: tl.tensor, index: tl.tensor) -> tl.tensor:
    """For each index, the last row that starts at or before it, by binary search."""
    rows = tl.zeros(index.shape, tl.int32)
    remaining = num_rows
    while remaining > 1:
        middle = rows + remaining // 2
        rows = tl.where(tl.load(cu_seqlens + middle) <= index, middle, rows)
        remaining -= remaining // 2
    return rows


@triton.jit(do_not_specialize=["table_width", "page_size", "num_rows", "num_tokens"])
def list_expanded_slots(
    positions: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    block_table: tl.tensor,
    key_slots: tl.tensor,
    absorbed_reqs: tl.tensor,
    table_width: tl.tensor,
    page_size: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills key_slots [keys] with each expanded key's cache slot. Programs take tiles of BLOCK in turn.

    It also fills absorbed_reqs [tokens] with each token's request, or -1 if the token is expanded or padding.
    """
    num_keys = tl.load(cu_seqlens_k + num_rows)
    for first in range(tl.program_id(0) * BLOCK, num_keys, tl.num_programs(0) * BLOCK):
        keys = tl.minimum(first + tl.arange(0, BLOCK), num_keys - 1)
        rows = _find_rows(cu_seqlens_k, num_rows, keys)
        position = keys - tl.load(cu_seqlens_k + rows)
        table_row = block_table + tl.load(req_indices + rows).to(tl.int64) * table_width
        tl.store(key_slots + keys, tl.load(table_row + position // page_size) * page_size + position % page_size)
    for first in range(tl.program_id(0) * BLOCK, num_tokens, tl.num_programs(0) * BLOCK):
        tokens = tl.minimum(first + tl.arange(0, BLOCK), num_tokens - 1)
        rows = _find_rows(cu_seqlens_q, num_rows, tokens)
        is_expanded = tl.load(cu_seqlens_k + rows + 1) > tl.load(cu_seqlens_k + rows)
        skipped = is_expanded | (tl.load(positions + tokens) < 0)
        tl.store(absorbed_reqs + tokens, tl.where(skipped, -1, tl.load(req_indices + rows)))
