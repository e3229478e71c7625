"""What comes before scoring: the norms, pooling and RoPE of index queries and keys, and the cache write.

A key is worked on as [2, size_block]: its elements, and below them each one's RoPE partner. Both rows take the same
steps, which is cheaper than moving elements between threads. SHAPE is the selector's, and STEPS the indexer's.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_rope import norm_and_rope, table_rows
from engine_kernels.sparse.triton_select import find_slots


@triton.jit
def _rope_columns(SHAPE: tl.constexpr, STEPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The columns of a key's two rows, [2, size_block]. Then each element's pair, and whether it is first in that."""
    HALF: tl.constexpr = STEPS.rotary_size // 2
    own = tl.arange(0, SHAPE.size_block)[None, :]
    if STEPS.interleaved:
        is_first = own % 2 == 0
        partners = own ^ 1
        pairs = own // 2
    else:
        is_first = own < HALF
        partners = tl.where(is_first, own + HALF, own - HALF)
        pairs = tl.where(is_first, own, partners)
    return tl.where((tl.arange(0, 2)[:, None] == 1) & (own < STEPS.rotary_size), partners, own), pairs, is_first


@triton.jit
def _cos_sin(rope: tl.tuple, token: tl.tensor, SHAPE: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """A token's row of the RoPE table. With M-RoPE there is one for each column."""
    table, positions, rope_positions = rope
    position = tl.load(positions + token)
    rows = table_rows(position, rope_positions, token, STEPS.mrope_section, STEPS.rotary_size, SHAPE.size_block)
    return table + tl.maximum(rows, 0) * STEPS.rotary_size


@triton.jit
def _load_key(
    source: tl.tensor, norms: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """A token's own key in fp32, after any LayerNorm."""
    inside = columns < SHAPE.size
    key = tl.load(source + columns, inside, 0).to(tl.float32)
    if STEPS.layer_norm:
        key = tl.where(inside, key - tl.sum(key, 1, keep_dims=True) / SHAPE.size, 0)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) / SHAPE.size + STEPS.epsilon)
        key = key * tl.load(norms + columns, inside, 0) + tl.load(norms + SHAPE.size + columns, inside, 0)
    return key


@triton.jit
def _pool(
    step: tl.tuple, cached: tl.tuple, weights: tl.tuple, columns: tl.tensor, SHAPE: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """The pooled key of the run that a token ends. Its row has `earlier` tokens in this step before it.

    Those are read from the step's inputs and only older ones from the cache, so no program waits for another.
    """
    source, stride, earlier = step
    cache, table_row, position = cached
    norms, gate_bias = weights
    inside = columns < SHAPE.size
    m_i = tl.full(columns.shape, -1e30, tl.float32)
    l_i = tl.zeros(columns.shape, tl.float32)
    acc = tl.zeros(columns.shape, tl.float32)
    for age in range(SHAPE.pool):
        is_old = age > earlier
        member = source - tl.minimum(age, earlier) * stride
        entry = cache + find_slots(table_row, position - age, is_old, SHAPE).to(tl.int64) * SHAPE.key_stride
        key = _load_key(member, norms, columns, SHAPE, STEPS).to(cache.dtype.element_ty)
        key = tl.where(is_old, tl.load(entry + columns, inside & is_old, 0), key).to(tl.float32)
        if gate_bias is None:
            acc += key
            l_i += 1
        else:
            gate = tl.load(member + SHAPE.size + columns, inside, 0)
            gate = tl.where(is_old, tl.load(entry + SHAPE.size + columns, inside & is_old, 0), gate).to(tl.float32)
            gate += tl.load(gate_bias + (SHAPE.pool - 1 - age) * SHAPE.size + columns, inside, 0)
            m_new = tl.maximum(m_i, gate)
            alpha = tl.exp(m_i - m_new)
            weight = tl.exp(gate - m_new)
            acc = acc * alpha + key * weight
            l_i = l_i * alpha + weight
            m_i = m_new
    return acc / l_i


@triton.jit
def _store_key(
    token: tl.tensor,
    inputs: tl.tuple,
    weights: tl.tuple,
    rope: tl.tuple,
    cached: tl.tuple,
    SHAPE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Caches a real token's entry: see `IndexerSpec`."""
    ROTARY: tl.constexpr = STEPS.rotary_size
    ANGLES: tl.constexpr = SHAPE.size + STEPS.gate_size  # where they start in an entry
    source, _, earlier = inputs
    cache, table_row, position, slot = cached
    norms = weights[0]
    dtype: tl.constexpr = cache.dtype.element_ty
    columns, pairs, is_first = _rope_columns(SHAPE, STEPS)
    own = tl.arange(0, SHAPE.size_block)[None, :]
    is_top = tl.arange(0, 2)[:, None] == 0
    entry = cache + slot.to(tl.int64) * SHAPE.key_stride
    key = _load_key(source, norms, columns, SHAPE, STEPS)
    if SHAPE.pool > 1:
        if STEPS.gate_size > 0:
            tl.store(entry + SHAPE.size + own, tl.load(source + SHAPE.size + own, own < SHAPE.size), own < SHAPE.size)
        if ROTARY > 0:
            tl.store(
                entry + ANGLES + own, tl.load(_cos_sin(rope, token, SHAPE, STEPS) + own, own < ROTARY), own < ROTARY
            )
    if (position + 1) % SHAPE.pool == 0:
        if SHAPE.pool > 1:
            key = _pool(inputs, (cache, table_row, position), weights, columns, SHAPE, STEPS)
        if not STEPS.layer_norm:
            rstd = tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) / SHAPE.size + STEPS.epsilon)
            key *= rstd * tl.load(norms + columns, columns < SHAPE.size, 0)
        if ROTARY > 0:
            cos_sin = _cos_sin(rope, token - tl.minimum(SHAPE.pool - 1, earlier), SHAPE, STEPS)
            cos = tl.load(cos_sin + pairs, own < ROTARY, 1)
            sin = tl.load(cos_sin + ROTARY // 2 + pairs, own < ROTARY, 0)
            if SHAPE.pool > 1:  # rounded as in the cache, so that it does not matter where steps end
                is_old = earlier < SHAPE.pool - 1
                first_slot = find_slots(table_row, position + 1 - SHAPE.pool, is_old, SHAPE)
                kept = cache + first_slot.to(tl.int64) * SHAPE.key_stride + ANGLES + pairs
                wanted = is_old & (own < ROTARY)
                cos = tl.where(wanted, tl.load(kept, wanted, 0), cos.to(dtype)).to(tl.float32)
                sin = tl.where(wanted, tl.load(kept + ROTARY // 2, wanted, 0), sin.to(dtype)).to(tl.float32)
            turned = tl.sum(key * tl.where(is_top, cos, tl.where(is_first, -sin, sin)), 0, keep_dims=True)
            key = tl.broadcast_to(turned, columns.shape)
    tl.store(entry + columns, key, is_top & (columns < SHAPE.size))


@triton.jit(do_not_specialize=["query_stride", "projected_stride", "table_width"])
def prepare_index(
    queries: tl.tensor,
    projected: tl.tensor,
    rope_table: tl.tensor,
    rope_positions: tl.tensor,
    norms: tl.tensor,
    gate_bias: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    token_rows: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    head_weights: tl.tensor,
    query_stride: tl.tensor,
    projected_stride: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """The grid is (tokens, 1 + tiles of BLOCK_HEADS). A token's first program caches its key.

    The others fill out [tokens, heads, size] with its queries as they are scored, and head_weights [tokens, heads].
    """
    token = tl.program_id(0)
    source = projected + token * projected_stride
    rope = (rope_table, positions, rope_positions)
    if tl.program_id(1) == 0:
        slot = tl.load(slot_mapping + token)
        if slot >= 0:
            row = tl.load(token_rows + token)
            inputs = (source, projected_stride, token - tl.load(cu_seqlens_q + row))
            table_row = block_table + tl.load(req_indices + row).to(tl.int64) * table_width
            cached = (cache, table_row, tl.load(positions + token), slot)
            _store_key(token, inputs, (norms, gate_bias), rope, cached, SHAPE, STEPS)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        real = heads < SHAPE.heads
        result = norm_and_rope(
            queries + token * query_stride + heads * SHAPE.size,
            real,
            None if STEPS.layer_norm else norms + SHAPE.size,
            _cos_sin(rope, token, SHAPE, STEPS) if STEPS.rotary_size > 0 else None,
            STEPS.epsilon,
            SHAPE.size,
            STEPS.rotary_size,
            SHAPE.size_block,
            STEPS.interleaved,
        )
        index = token * SHAPE.heads + heads
        columns = tl.arange(0, SHAPE.size_block)[None, :]
        tl.store(out + index * SHAPE.size + columns, result, real & (columns < SHAPE.size))
        if head_weights is not None:
            tl.store(head_weights + index, tl.load(source + SHAPE.size + STEPS.gate_size + heads, real), real)
