"""MLA's decode loop with the latent cut into a slice for each wave, for chips whose matrix units read registers.

Left whole, a latent makes every wave hold all of the queries and keys, and repeat the same scores. That takes so many
registers that a SIMD runs one wave, and nothing hides the latency of memory. Here a wave multiplies only its own
columns, in a batched dot, and the waves add up their partial scores. That leaves registers for loading a tile ahead.
A chip without matrix units has one slice instead, and takes its scores in steps.

A chip without an FP8 cast widens such a cache to fp16, which it can do in pairs, and multiplies in fp16.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_kernels import _clamped_positions
from engine_kernels.attention.triton_scores import dot_in_steps
from engine_kernels.attention.triton_softmax import NO_SCORE
from engine_kernels.triton_casts import (
    cut_to_bf16,
    from_cache,
    join_pairs,
    load_inside,
    split_bytes,
    swap_middle_columns,
)

# In base 2. After a rescale the highest softmax weight is the first, and weights may grow to the second, which fp16
# still holds. The first also keeps small weights normal in fp16, since some matrix units flush the others.
_RESCALED_EXPONENT = tl.constexpr(7)
_MOST_EXPONENT = tl.constexpr(0x41700000)  # the bits of 15.0


@triton.jit
def _load_slices(
    starts: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
    SLICES: tl.constexpr,
    ZEROS: tl.constexpr,
) -> tl.tensor:
    """[SLICES, rows, width], padded with ZEROS or with repeats. A mask would make the loop wait for its load at once.

    Bytes come four to a word, or the loop would carry each in a register.
    """
    WIDTH: tl.constexpr = max(BLOCK // SLICES, SHAPE.least_slice)
    PACKED: tl.constexpr = 4 if starts.dtype.element_ty == tl.uint8 else 1
    if PACKED > 1:
        starts = starts.to(tl.pointer_type(tl.int32), bitcast=True)
    columns = tl.arange(0, SLICES)[:, None, None] * (WIDTH // PACKED) + tl.arange(0, WIDTH // PACKED)[None, None, :]
    if ZEROS:
        return load_inside(starts[None, :, None] + columns, columns < SIZE, SIZE == WIDTH * SLICES)
    else:
        return tl.load(starts[None, :, None] + columns % (SIZE // PACKED))


@triton.jit
def _load_tile(
    cache: tl.tensor, block_ids: tl.tensor, keys: tl.tensor, SHAPE: tl.constexpr, SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    slots = block_ids.to(tl.int64) * SHAPE.page_size + (keys % SHAPE.page_size).to(tl.int64)
    entries = cache + slots * (SHAPE.kv_lora_rank + SHAPE.rope_dim)
    if SHAPE.rope_dim > 0:
        k_pe = _load_slices(entries + SHAPE.kv_lora_rank, SHAPE.rope_dim, SHAPE.rope_block, SHAPE, SLICES, False)
    else:
        k_pe = keys  # unused, but the loop carries a tensor
    return _load_slices(entries, SHAPE.kv_lora_rank, SHAPE.latent_block, SHAPE, SLICES, False), k_pe


@triton.jit
def _widen(stored: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int32:
        words = tl.reshape(stored, (stored.shape[0] * stored.shape[1], stored.shape[2]))
        if SHAPE.fp8_in_pairs:
            values = SHAPE.functions.widen_fp8_pairs(words, SHAPE.fnuz)
        else:
            values = from_cache(split_bytes(words), dtype, SHAPE)
        return tl.reshape(values, (stored.shape[0], stored.shape[1], values.shape[1]))
    else:
        return stored.to(dtype)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.abs(values.to(tl.float32)), 2), 0)


@triton.jit
def _load_queries(
    starts: tl.tensor, rope_starts: tl.tensor, SHAPE: tl.constexpr, SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Both parts of the queries in the dots' dtype, and the power of two [BLOCK_M] by which each is too small.

    Once in its range, bf16 numbers are exact in fp16, unless their query has one that is 2³¹ times larger.
    """
    queries = _load_slices(starts, SHAPE.kv_lora_rank, SHAPE.latent_block, SHAPE, SLICES, True)
    if SHAPE.rope_dim > 0:
        rope_queries = _load_slices(rope_starts, SHAPE.rope_dim, SHAPE.rope_block, SHAPE, SLICES, True)
    else:
        rope_queries = queries
    factors = tl.full(starts.shape, 1, tl.float32)
    if SHAPE.fp8_in_pairs:
        if queries.dtype == tl.bfloat16:
            largest = tl.maximum(tl.maximum(_largest(queries), _largest(rope_queries)), 2.0**-64)
            exponents = (largest.to(tl.int32, bitcast=True) >> 23) - 14
            factors = (exponents << 23).to(tl.float32, bitcast=True)
            inverses = (254 - exponents << 23).to(tl.float32, bitcast=True)[None, :, None]
            queries = (queries * inverses).to(tl.float16)
            rope_queries = (rope_queries * inverses).to(tl.float16)
        queries = swap_middle_columns(queries)
        rope_queries = swap_middle_columns(rope_queries)
    return queries, rope_queries, factors


@triton.jit
def _round(p: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Softmax weights are finite and positive, so adding half a unit before the cut rounds them to bf16."""
    if dtype == tl.bfloat16:
        return cut_to_bf16((p.to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True))
    else:
        return p.to(dtype)


@triton.jit
def _flat(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.shape[1], values.shape[2]))


@triton.jit
def attend_sliced(
    query_starts: tl.tensor,
    rope_starts: tl.tensor,
    source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    ends: tl.tensor,
    qk_scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """m_i, l_i and acc for the keys from `start` up to `end`. Each query sees those before its own of `ends`.

    While one tile is multiplied, the next is in flight, and so are the block ids of the one after that.

    Any m_i gives the same softmax, as long as the weights stay in range. So it follows the scores, and acc is rescaled,
    only in a tile whose weights would leave that range, or which needs a mask. Most tiles do neither.
    """
    BLOCK_M: tl.constexpr = query_starts.shape[0]
    cache, table_row = source
    queries, rope_queries, factors = _load_queries(query_starts, rope_starts, SHAPE, SLICES)
    scales = (factors * qk_scale)[:, None]
    all_visible = ends if len(ends.shape) == 0 else tl.min(ends)
    m_i = tl.full((BLOCK_M, 1), NO_SCORE, tl.float32)
    l_i = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # summed across lanes only once, at the end
    acc = tl.zeros(queries.shape, tl.float32)
    if SLICES == 1:
        acc = _flat(acc)
        query_pairs = join_pairs(_flat(queries))
    keys = _clamped_positions(start, end, BLOCK_N)
    block_ids = tl.load(table_row + keys // SHAPE.page_size, start < end, 0)  # padding has none
    next_latents, next_k_pe = _load_tile(cache, block_ids, keys, SHAPE, SLICES)
    block_ids = tl.load(table_row + _clamped_positions(start + BLOCK_N, end, BLOCK_N) // SHAPE.page_size)
    for first in range(start, end, BLOCK_N):
        latents = _widen(next_latents, queries.dtype, SHAPE)
        if SHAPE.rope_dim > 0:
            k_pe = _widen(next_k_pe, queries.dtype, SHAPE)
        later_ids = tl.load(table_row + _clamped_positions(first + 2 * BLOCK_N, end, BLOCK_N) // SHAPE.page_size)
        next_keys = _clamped_positions(first + BLOCK_N, end, BLOCK_N)
        next_latents, next_k_pe = _load_tile(cache, block_ids, next_keys, SHAPE, SLICES)
        block_ids = later_ids
        if SLICES == 1:
            query_pairs = SHAPE.functions.disguise(query_pairs)  # or each thread would keep its query's whole row
            scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            if SHAPE.rope_dim > 0:
                scores = tl.dot(_flat(rope_queries), _flat(k_pe).T, scores)
            scores = dot_in_steps(query_pairs, join_pairs(_flat(latents)), scores, tl.float16, BLOCK_K)
        else:
            parts = tl.zeros((SLICES, BLOCK_M, BLOCK_N), tl.float32)
            if SHAPE.rope_dim > 0:
                parts = tl.dot(rope_queries, tl.permute(k_pe, (0, 2, 1)), parts, input_precision="ieee")
            scores = tl.sum(tl.dot(queries, tl.permute(latents, (0, 2, 1)), parts, input_precision="ieee"), 0)
        exponents = scores * scales - m_i
        # Integers compare in fewer instructions. One axis at a time, each wave finds the answer by itself.
        highest = tl.max(tl.max(exponents.to(tl.int32, bitcast=True), 1), 0)
        if (highest > _MOST_EXPONENT) | (first + BLOCK_N > all_visible):
            scaled = tl.where(tl.arange(0, BLOCK_N)[None, :] < ends - first, scores * scales, -float("inf"))
            m_new = tl.maximum(m_i, tl.max(scaled, 1, keep_dims=True) - _RESCALED_EXPONENT)
            alpha = tl.exp2(m_i - m_new)
            acc *= alpha
            l_i *= alpha
            m_i = m_new
            exponents = scaled - m_i
        p = tl.exp2(exponents)
        if SLICES == 1:
            acc = tl.dot(p.to(tl.float16), _flat(latents), acc)
        else:
            weights = tl.broadcast_to(_round(p, queries.dtype)[None, :, :], parts.shape)
            acc = tl.dot(weights, latents, acc, input_precision="ieee")
        l_i += p
    if SLICES > 1:
        acc = tl.reshape(tl.permute(acc, (1, 0, 2)), (BLOCK_M, SLICES * acc.shape[2]))
    return tl.max(m_i, 1), tl.sum(l_i, 1), swap_middle_columns(acc) if SHAPE.fp8_in_pairs else acc
