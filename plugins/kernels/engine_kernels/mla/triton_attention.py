"""MLA over a cache of [slots, kv_lora_rank + rope_dim], in its two forms.

The absorbed form never expands a context: the key half of kv_b_proj is folded into the query, and the value half is
applied to the result. The expanded form makes each head's keys and values, which for many queries takes a third of the
arithmetic. queries is [tokens, heads, nope_dim + rope_dim], q_pe [tokens, heads, rope_dim], out [tokens, heads, v_dim].
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_kv_split, load_num_blocks, load_num_splits, load_query_block
from engine_kernels.attention.triton_softmax import dot, initial_state, online_softmax, store_split
from engine_kernels.mla.triton_sliced import attend_sliced
from engine_kernels.triton_casts import from_cache, load_inside


@triton.jit
def _load_rows(starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return load_inside(starts + columns, columns < SIZE, SIZE == BLOCK)


@triton.jit
def _qk_scale(positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.growth_rate != 0:
        return SHAPE.qk_scale * (1 + SHAPE.growth_rate * tl.log(1.0 + tl.maximum(positions, 0) // SHAPE.growth_period))
    else:
        return SHAPE.qk_scale


@triton.jit
def _find_entries(cache: tl.tensor, table_row: tl.tensor, positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    unsigned = positions.to(tl.uint32)  # dividing these takes fewer instructions
    block_ids = tl.load(table_row + unsigned // SHAPE.page_size).to(tl.int64)
    slots = block_ids * SHAPE.page_size + (unsigned % SHAPE.page_size).to(tl.int64)
    return cache + slots * (SHAPE.kv_lora_rank + SHAPE.rope_dim)


@triton.jit(do_not_specialize=["table_width"])
def decode_latent(
    q_latent: tl.tensor,
    q_pe: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """The absorbed form, with split-KV. q_latent and out are [tokens, heads, kv_lora_rank].

    The grid is (tiles of BLOCK_M of a row's QUERY_LEN × heads queries, KV splits). A tile of BLOCK_N latents serves as
    both keys and values. A chip whose dots keep their whole K in registers takes the scores in slices of BLOCK_K. The
    keys that all of a row's tokens see are split, and the last split also gets the rest. With SLICES, the loop is
    `attend_sliced`.
    """
    HEADS: tl.constexpr = QUERY_LEN * SHAPE.num_heads
    RANK: tl.constexpr = SHAPE.kv_lora_rank
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 0:
        dtype: tl.constexpr = q_latent.dtype.element_ty
        split, row, req_index, position, start, end = load_kv_split(items, item)
        heads = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        index = row * HEADS + tl.minimum(heads, HEADS - 1)[:, None]
        if SHAPE.rope_dim > 0:
            rope_queries = _load_rows(q_pe + index * SHAPE.rope_dim, SHAPE.rope_dim, SHAPE.rope_block)
        if BLOCK_K >= RANK:
            queries = _load_rows(q_latent + index * RANK, RANK, SHAPE.latent_block)
        kv_scale = 1.0 if cache_scale is None else tl.load(cache_scale)
        if QUERY_LEN == 1:
            qk_scale = _qk_scale(position, SHAPE) * kv_scale
            ends = end
        else:
            tokens = row * QUERY_LEN + tl.minimum(heads // SHAPE.num_heads, QUERY_LEN - 1)
            query_positions = tl.maximum(tl.load(positions + tokens), position)  # padding acts as the first token
            end = tl.where(split == num_splits - 1, tl.max(query_positions) + 1, end)
            qk_scale = _qk_scale(query_positions, SHAPE) * kv_scale
            ends = tl.minimum(query_positions + 1, end)[:, None]
        table_row = block_table + req_index.to(tl.int64) * table_width
        if SLICES > 0:
            rows = tl.reshape(index, BLOCK_M)
            starts = (q_latent + rows * RANK, q_pe + rows * SHAPE.rope_dim)
            m_i, l_i, acc = attend_sliced(
                *starts, (cache, table_row), start, end, ends, qk_scale, SHAPE, BLOCK_N, BLOCK_K, SLICES
            )
        else:
            m_i, l_i, acc = initial_state(BLOCK_M, SHAPE.latent_block)
            for first in range(start, end, BLOCK_N):
                keys = first + tl.arange(0, BLOCK_N)
                entries = _find_entries(cache, table_row, tl.minimum(keys, end - 1), SHAPE)[:, None]
                if SHAPE.rope_dim > 0:
                    k_pe = from_cache(_load_rows(entries + RANK, SHAPE.rope_dim, SHAPE.rope_block), dtype, SHAPE)
                    scores = dot(rope_queries, k_pe.T, None, TRANSPOSED)
                else:
                    scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                if BLOCK_K < RANK:
                    for done in range(0, RANK, BLOCK_K):
                        columns = done + tl.arange(0, BLOCK_K)[None, :]
                        q_slice = load_inside(q_latent + index * RANK + columns, columns < RANK, RANK % BLOCK_K == 0)
                        k_slice = load_inside(entries + columns, columns < RANK, RANK % BLOCK_K == 0)
                        scores = dot(q_slice, from_cache(k_slice, dtype, SHAPE).T, scores, TRANSPOSED)
                latents = from_cache(_load_rows(entries, RANK, SHAPE.latent_block), dtype, SHAPE)
                if BLOCK_K >= RANK:
                    scores = dot(queries, latents.T, scores, TRANSPOSED)
                scores = tl.where(keys[None, :] < ends, scores, -float("inf"))
                m_i, l_i, acc = online_softmax(m_i, l_i, acc, scores, qk_scale, latents, TRANSPOSED)
        state = (m_i, l_i, acc * kv_scale)
        store_split(partial_out, partial_lse, out, item, row, num_splits, heads, heads < HEADS, state, HEADS, RANK)


@triton.jit(do_not_specialize=["num_rows", "first_key", "chunk_size"])
def expand_kv(
    cache: tl.tensor,
    cache_scale: tl.tensor,
    kv_b_proj: tl.tensor,
    key_slots: tl.tensor,
    cu_seqlens_k: tl.tensor,
    kv: tl.tensor,
    k_pe: tl.tensor,
    num_rows: tl.tensor,
    first_key: tl.tensor,
    chunk_size: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Expands a chunk of the listed keys: kv [chunk_size, heads, nope_dim + v_dim] and k_pe [chunk_size, rope_dim].

    It is a GEMM with kv_b_proj that gathers its input from the cache. Only the device knows the number of keys, so
    programs take the [BLOCK_M, BLOCK_N] tiles in turn. Columns vary fastest, so a tile of latents is read while in L2.
    """
    RANK: tl.constexpr = SHAPE.kv_lora_rank
    WIDTH: tl.constexpr = SHAPE.num_heads * (SHAPE.nope_dim + SHAPE.v_dim)
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    dtype: tl.constexpr = kv.dtype.element_ty
    num_keys = tl.minimum(tl.maximum(tl.load(cu_seqlens_k + num_rows) - first_key, 0), chunk_size)
    kv_scale = 1.0 if cache_scale is None else tl.load(cache_scale)
    for tile in range(tl.program_id(0), tl.cdiv(num_keys, BLOCK_M) * COLUMN_TILES, tl.num_programs(0)):
        keys = tile // COLUMN_TILES * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
        slots = tl.load(key_slots + first_key + tl.minimum(keys, num_keys - 1))
        entries = cache + slots.to(tl.int64) * (RANK + SHAPE.rope_dim)
        weight_rows = kv_b_proj + tl.minimum(columns, WIDTH - 1)[:, None] * RANK
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, RANK, BLOCK_K):
            inner = done + tl.arange(0, BLOCK_K)[None, :]
            latents = from_cache(load_inside(entries + inner, inner < RANK, RANK % BLOCK_K == 0), dtype, SHAPE)
            weights = load_inside(weight_rows + inner, inner < RANK, RANK % BLOCK_K == 0)
            acc = tl.dot(latents, weights.T, acc, input_precision="ieee")
        tl.store(kv + keys * WIDTH + columns[None, :], acc * kv_scale, (keys < num_keys) & (columns[None, :] < WIDTH))
        if tile % COLUMN_TILES == 0:
            stored = _load_rows(entries + RANK, SHAPE.rope_dim, SHAPE.rope_block)
            rope_columns = tl.arange(0, SHAPE.rope_block)[None, :]
            inside = (keys < num_keys) & (rope_columns < SHAPE.rope_dim)
            rope_keys = from_cache(stored, tl.float32, SHAPE) * kv_scale
            tl.store(k_pe + keys * SHAPE.rope_dim + rope_columns, rope_keys, inside)


@triton.jit
def _load_nope(starts: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Queries or keys without RoPE, in parts. GLM's 192 columns take three, since padding them to 256 would spill."""
    PART: tl.constexpr = SHAPE.nope_block // 4
    if SHAPE.nope_dim == 3 * PART and PART >= 16:
        first, second = _load_rows(starts, PART, PART), _load_rows(starts + PART, PART, PART)
        return first, second, _load_rows(starts + 2 * PART, PART, PART)
    else:
        return (_load_rows(starts, SHAPE.nope_dim, SHAPE.nope_block),)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tuple,
    last_visible: tl.tensor,
    source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    qk_scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Runs the online softmax over expanded keys. Without `last_visible`, they are whole tiles that all queries see."""
    m_i, l_i, acc = state
    q_nope, q_pe = queries
    kv, k_pe = source
    for first in range(start, end, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        loaded = (keys if last_visible is None else tl.minimum(keys, end - 1))[:, None]
        entries = kv + loaded * (SHAPE.num_heads * (SHAPE.nope_dim + SHAPE.v_dim))
        k_nope = _load_nope(entries, SHAPE)
        scores = dot(q_nope[0], k_nope[0].T, None, False)
        for part in tl.static_range(1, len(q_nope)):
            scores = dot(q_nope[part], k_nope[part].T, scores, False)
        rope_keys = _load_rows(k_pe + loaded * SHAPE.rope_dim, SHAPE.rope_dim, SHAPE.rope_block)
        scores = dot(q_pe, rope_keys.T, scores, False)
        if last_visible is not None:
            scores = tl.where(keys[None, :] <= last_visible, scores, -float("inf"))
        values = _load_rows(entries + SHAPE.nope_dim, SHAPE.v_dim, SHAPE.v_block)
        m_i, l_i, acc = online_softmax(m_i, l_i, acc, scores, qk_scale, values, False)
    return m_i, l_i, acc


@triton.jit(do_not_specialize=["first_key", "chunk_size"])
def prefill_latent(
    queries: tl.tensor,
    q_pe: tl.tensor,
    kv: tl.tensor,
    k_pe: tl.tensor,
    items: tl.tensor,
    cu_seqlens_k: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    first_key: tl.tensor,
    chunk_size: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The expanded form: flash attention over the chunk that `expand_kv` made. The grid is (heads, query blocks).

    A block is BLOCK_M tokens of one row. A context may span chunks, which is what bounds the memory. Its state passes
    from one to the next in partial_out [tokens, heads, v_dim] and partial_lse [tokens, heads].
    """
    head = tl.program_id(0)
    item = tl.program_id(1)
    if load_num_blocks(items, item) > 0:
        block, row, _, context_len, first_token, query_len = load_query_block(items, item)
        row_start = tl.load(cu_seqlens_k + row)
        is_expanded = tl.load(cu_seqlens_k + row + 1) > row_start
        origin = row_start - first_key  # from here on, keys count from the start of this chunk
        needed = origin + context_len + tl.minimum((block + 1) * BLOCK_M, query_len)
        start = tl.maximum(origin, 0)
        end = tl.minimum(needed, chunk_size)
        if is_expanded & (start < end):
            tokens = block * BLOCK_M + tl.arange(0, BLOCK_M)
            clamped = tl.minimum(tokens, query_len - 1)
            index = (first_token + clamped) * SHAPE.num_heads + head
            nope_starts = queries + index[:, None] * (SHAPE.nope_dim + SHAPE.rope_dim)
            q_nope = _load_nope(nope_starts, SHAPE)
            q = (q_nope, _load_rows(q_pe + index[:, None] * SHAPE.rope_dim, SHAPE.rope_dim, SHAPE.rope_block))
            columns = tl.arange(0, SHAPE.v_block)[None, :]
            offsets = index[:, None] * SHAPE.v_dim + columns
            inside = (tokens < query_len)[:, None] & (columns < SHAPE.v_dim)
            m_i, l_i, acc = initial_state(BLOCK_M, SHAPE.v_block)
            if origin < 0:
                m_i = tl.load(partial_lse + index)
                l_i += 1
                acc = tl.load(partial_out + offsets, inside, 0)

            qk_scale = _qk_scale(context_len + clamped, SHAPE)
            source = (kv + head * (SHAPE.nope_dim + SHAPE.v_dim), k_pe)
            all_visible = tl.minimum(origin + context_len + block * BLOCK_M + 1, end)
            unmasked_end = start + tl.maximum(all_visible - start, 0) // BLOCK_N * BLOCK_N
            state = _attend((m_i, l_i, acc), q, None, source, start, unmasked_end, qk_scale, SHAPE, BLOCK_N)
            last_visible = tl.minimum(origin + context_len + clamped, end - 1)[:, None]
            m_i, l_i, acc = _attend(state, q, last_visible, source, unmasked_end, end, qk_scale, SHAPE, BLOCK_N)
            result = acc / l_i[:, None]
            if end == needed:
                tl.store(out + offsets, result, inside)
            else:
                tl.store(partial_out + offsets, result, inside)
                tl.store(partial_lse + index, m_i + tl.log2(l_i), tokens < query_len)
