"""The compressor, in one launch. See `CompressorSpec` for the columns of `projected` and of the window of rows.

A token that finishes a run pools it. It takes this step's rows from `projected`, and only older ones from the window,
so no program reads what another writes.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_softmax import NO_SCORE
from engine_kernels.compressed.triton_common import normalize, rotate_end, store_vector
from engine_kernels.mla.triton_metadata import _find_rows

TOKENS_BLOCK = tl.constexpr(256)
_HEADS_BLOCK = tl.constexpr(16)


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def list_tokens(
    req_indices: tl.tensor, cu_seqlens_q: tl.tensor, out: tl.tensor, num_rows: tl.tensor, num_tokens: tl.tensor
) -> None:
    """Fills out [tokens, 2]: each token's request, and the number of tokens before it in its row."""
    tokens = tl.program_id(0) * TOKENS_BLOCK + tl.arange(0, TOKENS_BLOCK)
    rows = _find_rows(cu_seqlens_q, num_rows, tokens)
    tl.store(out + 2 * tokens, tl.load(req_indices + rows), tokens < num_tokens)
    tl.store(out + 2 * tokens + 1, tokens - tl.load(cu_seqlens_q + rows), tokens < num_tokens)


@triton.jit
def _pool(
    place: tl.tuple, bias: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """[1, BLOCK]: the run that ends at this token, under a softmax for each channel. Its columns begin at START."""
    own_row, cache, table_row, position, in_step = place
    WIDE: tl.constexpr = SIZE * (SHAPE.window // SHAPE.ratio)
    channels = tl.arange(0, BLOCK)[None, :]
    highest = tl.full((1, BLOCK), NO_SCORE, tl.float32)
    total = tl.zeros((1, BLOCK), tl.float32)
    pooled = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, SHAPE.window, SHAPE.block_rows):
        index = first + tl.arange(0, SHAPE.block_rows)[:, None]
        back = SHAPE.window - 1 - index
        exists = (back >= 0) & (back <= position)
        is_old = exists & (back > in_step)
        earlier = tl.maximum(position - back, 0)
        block_ids = tl.load(table_row + earlier // SHAPE.page_size, is_old, 0).to(tl.int64)
        columns = index // SHAPE.ratio * SIZE + channels  # the second of two runs gives its second half
        old = cache + (block_ids * SHAPE.page_size + earlier % SHAPE.page_size) * SHAPE.cached_width + START + columns
        new = own_row - back * SHAPE.width + START + columns
        used = exists & (channels < SIZE)
        values = tl.where(is_old, tl.load(old, used & is_old, 0), tl.load(new, used & ~is_old, 0))
        gates = tl.where(is_old, tl.load(old + WIDE, used & is_old, 0), tl.load(new + WIDE, used & ~is_old, 0))
        gates = gates.to(tl.float32) + tl.load(bias + index % SHAPE.ratio * WIDE + columns, used, 0)
        gates = tl.where(exists, gates, -float("inf"))
        raised = tl.maximum(highest, tl.max(gates, 0, keep_dims=True))
        weights = tl.exp(gates - raised)
        decay = tl.exp(highest - raised)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        pooled = pooled * decay + tl.sum(weights * values.to(tl.float32), 0, keep_dims=True)
        highest = raised
    return pooled / total


@triton.jit
def _compress(
    place: tl.tuple,
    target: tl.tuple,
    bias: tl.tensor,
    norm: tl.tensor,
    entries: tl.tensor,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """For one pool: keeps the token's values and gates in the window, and writes the entry that it finishes, if any."""
    own_row, cache, _, position, _ = place
    slot, rope, entry_table_row = target
    COPIES: tl.constexpr = 2 * SHAPE.window // SHAPE.ratio
    columns = tl.arange(0, COPIES * BLOCK)
    row = tl.load(own_row + START + columns, columns < COPIES * SIZE)
    tl.store(cache + slot.to(tl.int64) * SHAPE.cached_width + START + columns, row, columns < COPIES * SIZE)
    if (position + 1) % SHAPE.ratio == 0:
        block_id = tl.load(entry_table_row + position // SHAPE.page_size)
        entry = normalize(_pool(place, bias, START, SIZE, BLOCK, SHAPE), norm, SIZE, SHAPE)
        entry = rotate_end(entry, rope, position + 1 - SHAPE.ratio, SIZE, SHAPE, False)
        entry_slot = block_id * SHAPE.per_block + position % SHAPE.page_size // SHAPE.ratio
        store_vector(entries, entry_slot, entry, own_row.dtype.element_ty, SIZE, SHAPE)


@triton.jit(do_not_specialize=["table_width"])
def compress(
    projected: tl.tensor,
    queries: tl.tensor,
    rope: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    entries: tl.tensor,
    index_bias: tl.tensor,
    index_norm: tl.tensor,
    index_keys: tl.tensor,
    index_queries: tl.tensor,
    head_weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    token_list: tl.tensor,
    block_table: tl.tensor,
    entry_table: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (tokens, parts). The first part makes entries, and with an indexer the second makes index keys.

    A third fills index_queries [tokens, heads, size], after RoPE, and head_weights [tokens, heads].
    """
    token = tl.program_id(0)
    part = tl.program_id(1)
    position = tl.load(positions + token)
    own_row = projected + token * SHAPE.width
    if part < 2 and position >= 0:
        table_start = tl.load(token_list + 2 * token).to(tl.int64) * table_width
        place = (own_row, cache, block_table + table_start, position, tl.load(token_list + 2 * token + 1))
        target = (tl.load(slot_mapping + token), rope, entry_table + table_start)
        if part == 0:
            _compress(place, target, bias, norm, entries, 0, SHAPE.size, SHAPE.block, SHAPE)
        elif index_keys is not None:
            START: tl.constexpr = 2 * SHAPE.window // SHAPE.ratio * SHAPE.size
            _compress(
                place, target, index_bias, index_norm, index_keys, START, SHAPE.index_size, SHAPE.index_block, SHAPE
            )
    if index_keys is not None:  # noqa: SIM102 (the first test is a constant)
        if part == 2:
            columns = tl.arange(0, SHAPE.index_block)[None, :]
            for first in tl.static_range(0, SHAPE.index_heads, _HEADS_BLOCK):
                heads = first + tl.arange(0, _HEADS_BLOCK)[:, None]
                real = heads < SHAPE.index_heads
                offsets = heads * SHAPE.index_size + columns
                inside = real & (columns < SHAPE.index_size)
                x = tl.load(queries + token * SHAPE.query_width + SHAPE.query_offset + offsets, inside, 0)
                x = rotate_end(x.to(tl.float32), rope, position, SHAPE.index_size, SHAPE, False)
                tl.store(index_queries + token * (SHAPE.index_heads * SHAPE.index_size) + offsets, x, inside)
                weights = tl.load(own_row + SHAPE.cached_width + heads, real)
                tl.store(head_weights + token * SHAPE.index_heads + heads, weights, real)
