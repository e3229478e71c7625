"""Scores each token's candidates against a paged cache of keys, and lists the slots of the best.

A step's tokens go in passes, each with as many as the buffer of scores holds at the step's longest context. The host
launches enough passes for the longest context that there could be, and those that are left over return at once.

`passes` is [passes, HEADER + rows + 1]: a pass's first token, its end, the buffer's row size, and then the running sum
of its rows' items. An item is a tile or block of keys against up to ITEM_TOKENS tokens of one row.
"""

import triton
import triton.language as tl

from engine_kernels.mla.triton_metadata import _find_rows
from engine_kernels.sparse.triton_top_k import HIGHEST, LOWEST, row_size, to_ordered, top_k
from engine_kernels.triton_casts import load_inside

HEADER = tl.constexpr(3)
ITEM_TOKENS = tl.constexpr(64)
_ROWS = tl.constexpr(256)


@triton.jit
def find_slots(table_row: tl.tensor, positions: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """As `Selection.slots`."""
    unsigned = positions.to(tl.uint32)  # dividing these takes fewer instructions
    block_ids = tl.load(table_row + unsigned // SHAPE.page_size, wanted, 0)
    return block_ids * SHAPE.slots_per_page + (unsigned % SHAPE.page_size // SHAPE.tokens_per_slot).to(tl.int32)


@triton.jit
def _count_candidates(length: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.block > 0:
        return tl.cdiv(length, SHAPE.block)
    else:
        return length // SHAPE.pool


@triton.jit
def _load_rows(batch: tl.tuple, rows: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where rows start and end, and at most how many candidates their tokens have: 0 if all are kept unscored."""
    positions, cu_seqlens_q, num_rows, max_length = batch
    start = tl.load(cu_seqlens_q + rows, rows < num_rows, 0)
    end = tl.load(cu_seqlens_q + rows + 1, rows < num_rows, 0)
    position = tl.load(positions + start, start < end, -1)
    count = _count_candidates(tl.minimum(position + end - start, max_length), SHAPE)
    return start, end, tl.where((position >= 0) & (count > SHAPE.top_k), count, 0)


@triton.jit
def _count_tiles(count: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return count if SHAPE.block > 0 else tl.cdiv(count, SHAPE.block_n)


@triton.jit(do_not_specialize=["num_rows", "num_tokens", "max_length", "capacity"])
def plan_passes(
    positions: tl.tensor,
    cu_seqlens_q: tl.tensor,
    passes: tl.tensor,
    token_rows: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    max_length: tl.tensor,
    capacity: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fills `passes`, with a program for each, and token_rows [tokens]. The buffer has `capacity` elements."""
    batch = (positions, cu_seqlens_q, num_rows, max_length)
    most = 0
    for first_row in range(0, num_rows, _ROWS):
        most = tl.maximum(most, tl.max(_load_rows(batch, first_row + tl.arange(0, _ROWS), SHAPE)[2]))
    stride = row_size(most, SHAPE)
    per_pass = capacity // (SHAPE.lists * stride)
    first_token = tl.minimum(tl.program_id(0) * per_pass, num_tokens)
    end_token = tl.minimum(first_token + per_pass, num_tokens)
    own = passes + tl.program_id(0) * (HEADER + num_rows + 1)
    tl.store(own, first_token)
    tl.store(own + 1, end_token)
    tl.store(own + 2, stride)
    tl.store(own + HEADER, 0)
    num_items = 0
    for first_row in range(0, num_rows, _ROWS):
        rows = first_row + tl.arange(0, _ROWS)
        start, end, count = _load_rows(batch, rows, SHAPE)
        inside = tl.maximum(tl.minimum(end, end_token) - tl.maximum(start, first_token), 0)
        items = tl.cdiv(inside, ITEM_TOKENS) * _count_tiles(count, SHAPE)
        tl.store(own + HEADER + 1 + rows, num_items + tl.cumsum(items, 0), rows < num_rows)
        num_items += tl.sum(items)
    for first in range(first_token, end_token, _ROWS):
        tokens = tl.minimum(first + tl.arange(0, _ROWS), end_token - 1)
        tl.store(token_rows + tokens, _find_rows(cu_seqlens_q, num_rows, tokens))


@triton.jit
def _score_item(inputs: tl.tuple, output: tl.tuple, table_row: tl.tensor, item: tl.tuple, SHAPE: tl.constexpr) -> None:
    """Scores one tile of keys for the tokens from `start` up to `end`, the last of which has `length` tokens to see.

    With blocks, the keys are those of block `tile` from `offset` on, and they raise its score so far.
    """
    TOKENS: tl.constexpr = SHAPE.block_m // SHAPE.block_heads
    EVEN: tl.constexpr = SHAPE.size == SHAPE.size_block
    queries, head_weights, cache, positions = inputs
    scores, first_token, stride = output
    tile, offset, start, end, length = item
    in_tile = offset + tl.arange(0, SHAPE.block_n)
    entries = tile * (SHAPE.block if SHAPE.block > 0 else SHAPE.block_n) + in_tile
    num_keys = length // SHAPE.pool
    # Past the end, the last key stands in: an unwritten slot may hold NaN.
    slots = find_slots(table_row, (tl.minimum(entries, num_keys - 1) + 1) * SHAPE.pool - 1, in_tile >= 0, SHAPE)
    inner = tl.arange(0, SHAPE.size_block)[None, :]
    keys = load_inside(cache + slots.to(tl.int64)[:, None] * SHAPE.key_stride + inner, inner < SHAPE.size, EVEN)
    columns = tl.arange(0, SHAPE.block_m)
    for first in range(start, end, TOKENS):
        tokens = tl.minimum(first + columns // SHAPE.block_heads, end - 1)
        acc = tl.zeros((SHAPE.block_n, SHAPE.block_m), tl.float32)
        for first_head in range(0, SHAPE.heads, SHAPE.block_heads):
            heads = first_head + columns % SHAPE.block_heads
            index = tokens * SHAPE.heads + tl.minimum(heads, SHAPE.heads - 1)
            q = load_inside(queries + index[:, None] * SHAPE.size + inner, inner < SHAPE.size, EVEN)
            products = tl.dot(keys, q.T, input_precision="ieee")
            if SHAPE.block > 0:
                own = tl.load(positions + tokens)
                seen = (in_tile < SHAPE.block)[:, None] & (entries[:, None] <= own[None, :])
                best = to_ordered(tl.max(tl.where(seen, products, -float("inf")), 0))
                best = tl.where(own // SHAPE.block - tile < SHAPE.local_blocks, HIGHEST, best)
                real = (first + columns // SHAPE.block_heads < end) & (heads < SHAPE.heads)
                pointers = scores + (index - first_token * SHAPE.heads) * stride + tile
                if SHAPE.block > SHAPE.block_n:
                    best = tl.maximum(best, tl.load(pointers, real & (offset > 0), LOWEST))
                tl.store(pointers, best, real)
            else:
                terms = tl.maximum(products, 0)
                if head_weights is not None:
                    terms *= tl.load(head_weights + index)[None, :]
                acc += terms if SHAPE.heads % SHAPE.block_heads == 0 else tl.where(heads < SHAPE.heads, terms, 0)
        if SHAPE.block == 0:
            sums = tl.sum(tl.reshape(acc, (SHAPE.block_n, TOKENS, SHAPE.block_heads)), 2)
            stored = first + tl.arange(0, TOKENS)[None, :]
            inside = (stored < end) & (entries < num_keys)[:, None]
            tl.store(scores + (stored - first_token) * stride + entries[:, None], to_ordered(sums), inside)


@triton.jit(do_not_specialize=["table_width", "num_rows", "max_length", "pass_index"])
def score_keys(
    queries: tl.tensor,
    head_weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    block_table: tl.tensor,
    passes: tl.tensor,
    scores: tl.tensor,
    table_width: tl.tensor,
    num_rows: tl.tensor,
    max_length: tl.tensor,
    pass_index: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fills a row of `scores` for each list of a pass's tokens. queries is [tokens, heads, size].

    The programs divide the items evenly, so one long request spreads over the card. A tile of block_n keys is the left
    side of the dot and stays in registers, and block_m (token, head) pairs at a time stream past it. So a decode or
    verify row reads each key once, and the sum over the heads runs along a lane's own columns.
    """
    own = passes + pass_index * (HEADER + num_rows + 1)
    first_token = tl.load(own)
    end_token = tl.load(own + 1)
    output = (scores, first_token, tl.load(own + 2))
    cu_items = own + HEADER
    num_items = tl.load(cu_items + num_rows)
    share = tl.cdiv(num_items, tl.num_programs(0))
    item = tl.program_id(0) * share
    end_item = tl.minimum(item + share, num_items)
    inputs = (queries, head_weights, cache, positions)
    while item < end_item:
        row = _find_rows(cu_items, num_rows, item)
        start, end, count = _load_rows((positions, cu_seqlens_q, num_rows, max_length), row, SHAPE)
        start = tl.maximum(start, first_token)
        end = tl.minimum(end, end_token)
        num_tiles = _count_tiles(count, SHAPE)
        in_row = item - tl.load(cu_items + row)
        start += in_row // num_tiles * ITEM_TOKENS
        end = tl.minimum(start + ITEM_TOKENS, end)
        tokens = start + tl.arange(0, ITEM_TOKENS)
        length = tl.max(tl.load(positions + tokens, tokens < end, -1)) + 1  # a verify row may end with padding
        table_row = block_table + tl.load(req_indices + row).to(tl.int64) * table_width
        first_tile = in_row % num_tiles
        end_tile = tl.minimum(first_tile + end_item - item, num_tiles)
        needed = _count_tiles(_count_candidates(length, SHAPE), SHAPE)
        for tile in range(first_tile, tl.minimum(end_tile, needed)):
            for offset in range(0, max(SHAPE.block, 1), SHAPE.block_n):
                _score_item(inputs, output, table_row, (tile, offset, start, end, length), SHAPE)
                if SHAPE.block > SHAPE.block_n:
                    tl.debug_barrier()  # the block's next keys read what these have stored
        item += end_tile - first_tile


@triton.jit(do_not_specialize=["table_width", "num_rows", "pass_index"])
def list_best(
    scores: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    token_rows: tl.tensor,
    block_table: tl.tensor,
    passes: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    num_rows: tl.tensor,
    pass_index: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills out [tokens, lists, width] for a pass's tokens, BLOCK slots at a time. Programs take the lists in turn."""
    SPAN: tl.constexpr = SHAPE.span // SHAPE.tokens_per_slot  # a candidate's slots
    own = passes + pass_index * (HEADER + num_rows + 1)
    first_token = tl.load(own)
    stride = tl.multiple_of(tl.load(own + 2), 16)
    for item in range(tl.program_id(0), (tl.load(own + 1) - first_token) * SHAPE.lists, tl.num_programs(0)):
        token = first_token + item // SHAPE.lists
        position = tl.load(positions + token)
        table_row = block_table + tl.load(req_indices + tl.load(token_rows + token)).to(tl.int64) * table_width
        count = _count_candidates(position + 1, SHAPE)
        row = scores + item * stride
        picked = row + (stride - SHAPE.top_k)
        if count > SHAPE.top_k:
            top_k(row, picked, count, SHAPE)
        own_list = out + (first_token * SHAPE.lists + item) * SHAPE.width
        for first in range(0, SHAPE.width, BLOCK):
            index = first + tl.arange(0, BLOCK)
            places = index // SPAN
            # After the best comes the unfinished run, whose number is `count`.
            best = tl.load(picked + places, (count > SHAPE.top_k) & (places < SHAPE.top_k), count)
            candidates = tl.where(count > SHAPE.top_k, best, places)
            listed = candidates * SHAPE.span + index % SPAN + (SHAPE.tokens_per_slot - 1)
            seen = (listed <= position) & (index < SHAPE.width)
            slots = find_slots(table_row, listed, seen, SHAPE)
            tl.store(own_list + index, tl.where(seen, slots, -1), index < SHAPE.width)
