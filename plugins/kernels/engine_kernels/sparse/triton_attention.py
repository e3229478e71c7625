"""Attention over listed slots. Each token is a decode row of its own, whose "positions" are the places in its list."""

import triton
import triton.language as tl

from engine_kernels.attention.triton_kernels import _clamped_positions, _key_offset, _load_scales
from engine_kernels.attention.triton_metadata import load_kv_split, load_num_splits
from engine_kernels.attention.triton_softmax import dot, initial_state, online_softmax, store_split
from engine_kernels.triton_casts import from_cache, load_inside


@triton.jit(do_not_specialize=["has_reqs", "num_tokens", "budget", "pool"])
def measure_lists(
    positions: tl.tensor,
    reqs: tl.tensor,
    last_places: tl.tensor,
    token_indices: tl.tensor,
    has_reqs: tl.tensor,
    num_tokens: tl.tensor,
    budget: tl.tensor,
    pool: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills last_places [tokens] with the end of each token's list, and token_indices with 0, 1, 2 and so on.

    A list of blocks may end sooner, in its last block. With `has_reqs`, a token whose `reqs` is negative gets index -1.
    """
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(positions + tokens, tokens < num_tokens, 0) + 1
    unfinished = length % pool
    tl.store(last_places + tokens, tl.minimum(length - unfinished, budget) + unfinished - 1, tokens < num_tokens)
    skipped = tl.load(reqs + tokens, (tokens < num_tokens) & (has_reqs != 0), 0) < 0
    tl.store(token_indices + tokens, tl.where(skipped, -1, tokens), tokens < num_tokens)


@triton.jit
def attend_listed(
    out: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    lists: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    SHAPE: tl.constexpr,
    LISTS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAST_BLOCK: tl.constexpr,
    LAST_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Split-KV for GQA, from the queries in `out`. lists is [tokens, LISTS, WIDTH], with 1 list or one a KV head.

    The grid is (KV splits × kv_heads × tiles of BLOCK_M of a group's heads,). A program replaces only queries that no
    other reads: those of a token with one split. The next tile's slots are loaded while the keys are in flight.
    LAST_BLOCK is `Selection.block`, and LAST_TILE the power of two that holds it.
    """
    GROUP: tl.constexpr = SHAPE.num_heads // SHAPE.num_kv_heads
    TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    EVEN: tl.constexpr = SHAPE.head_block == SHAPE.head_size
    tile = tl.program_id(0) % TILES
    kv_head = tl.program_id(0) // TILES % SHAPE.num_kv_heads
    item = tl.program_id(0) // (TILES * SHAPE.num_kv_heads)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        _, token, _, _, start, end = load_kv_split(items, item)
        in_group = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        heads = kv_head * GROUP + in_group
        real = in_group < GROUP
        columns = tl.arange(0, SHAPE.head_block)[None, :]
        offsets = (token * SHAPE.num_heads + heads[:, None]) * SHAPE.head_size + columns
        queries = tl.load(out + offsets, real[:, None] & (columns < SHAPE.head_size), 0)
        qk_scale, value_scale = _load_scales(cache_scales, SHAPE)
        own = lists + (token * LISTS + kv_head % LISTS) * WIDTH
        if LAST_BLOCK > 0:  # a full list of blocks may end with the unfinished one
            last = tl.arange(0, LAST_TILE)
            unused = tl.load(own + (WIDTH - LAST_BLOCK) + last, last < LAST_BLOCK, 0) < 0
            end = tl.minimum(end, WIDTH - tl.sum(unused.to(tl.int32)))
        slots = tl.load(own + _clamped_positions(start, end, BLOCK_N))
        m_i, l_i, acc = initial_state(BLOCK_M, SHAPE.head_block)
        for first in range(start, end, BLOCK_N):
            loaded = slots.to(tl.uint32)
            entries = _key_offset(loaded // SHAPE.page_size, loaded % SHAPE.page_size, kv_head, SHAPE)
            pointers = cache + entries[:, None] + columns
            keys = load_inside(pointers, columns < SHAPE.head_size, EVEN)
            values = load_inside(pointers + SHAPE.value_offset, columns < SHAPE.head_size, EVEN)
            slots = tl.load(own + _clamped_positions(first + BLOCK_N, end, BLOCK_N))
            scores = dot(queries, from_cache(keys, queries.dtype, SHAPE).T, None, TRANSPOSED)
            scores = tl.where(first + tl.arange(0, BLOCK_N)[None, :] < end, scores, -float("inf"))
            values = from_cache(values, queries.dtype, SHAPE)
            m_i, l_i, acc = online_softmax(m_i, l_i, acc, scores, qk_scale, values, TRANSPOSED)
        state = (m_i, l_i, acc * value_scale)
        store_split(
            partial_out, partial_lse, out, item, token, num_splits, heads, real, state, SHAPE.num_heads, SHAPE.head_size
        )
