"""MLA's decode loop with the latent cut into a slice for each wave, for chips whose matrix units read registers.

Left whole, a latent makes every wave hold all of the queries and keys, and repeat the same scores. That takes so many
registers that a SIMD runs one wave, and nothing hides the latency of memory. Here a wave multiplies only its own
columns, in a batched dot, and the waves add up their partial scores. That leaves registers for loading a tile ahead.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_kernels import _clamped_positions
from engine_kernels.attention.triton_softmax import NO_SCORE
from engine_kernels.triton_casts import cut_to_bf16, from_cache, load_inside, split_bytes

_LEAST_WIDTH = tl.constexpr(32)  # of a slice. A shallower dot would cost the whole kernel its `kpack`


@triton.jit
def _load_slices(
    starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr, ZEROS: tl.constexpr
) -> tl.tensor:
    """[SLICES, rows, width], padded with ZEROS or with repeats. A mask would make the loop wait for its load at once.

    Bytes come four to a word, or the loop would carry each in a register.
    """
    WIDTH: tl.constexpr = max(BLOCK // SLICES, _LEAST_WIDTH)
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
        k_pe = _load_slices(entries + SHAPE.kv_lora_rank, SHAPE.rope_dim, SHAPE.rope_block, SLICES, False)
    else:
        k_pe = slots  # unused, but the loop carries a tensor
    return _load_slices(entries, SHAPE.kv_lora_rank, SHAPE.latent_block, SLICES, False), k_pe


@triton.jit
def _widen(stored: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int32:
        codes = split_bytes(tl.reshape(stored, (stored.shape[0] * stored.shape[1], stored.shape[2])))
        return tl.reshape(from_cache(codes, dtype, SHAPE), (stored.shape[0], stored.shape[1], codes.shape[1]))
    else:
        return stored.to(dtype)


@triton.jit
def _round(p: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Softmax weights are finite and positive, so adding half a unit before the cut rounds them to bf16."""
    if dtype == tl.bfloat16:
        return cut_to_bf16((p.to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True))
    else:
        return p.to(dtype)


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
    SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """m_i, l_i and acc for the keys from `start` up to `end`. Each query sees those before its own of `ends`.

    While one tile is multiplied, the next is in flight, and so are the block ids of the one after that.
    """
    BLOCK_M: tl.constexpr = query_starts.shape[0]
    cache, table_row = source
    queries = _load_slices(query_starts, SHAPE.kv_lora_rank, SHAPE.latent_block, SLICES, True)
    if SHAPE.rope_dim > 0:
        rope_queries = _load_slices(rope_starts, SHAPE.rope_dim, SHAPE.rope_block, SLICES, True)
    scales = (tl.zeros((BLOCK_M,), tl.float32) + qk_scale)[None, :, None]
    m_i = tl.full((SLICES, BLOCK_M, 1), NO_SCORE, tl.float32)
    l_i = tl.zeros((SLICES, BLOCK_M, BLOCK_N), tl.float32)  # summed across lanes only once, at the end
    acc = tl.zeros(queries.shape, tl.float32)
    block_ids = tl.load(
        table_row + _clamped_positions(start, end, BLOCK_N) // SHAPE.page_size, start < end, 0
    )  # padding has none
    next_latents, next_k_pe = _load_tile(cache, block_ids, _clamped_positions(start, end, BLOCK_N), SHAPE, SLICES)
    block_ids = tl.load(table_row + _clamped_positions(start + BLOCK_N, end, BLOCK_N) // SHAPE.page_size)
    for first in range(start, end, BLOCK_N):
        latents = _widen(next_latents, queries.dtype, SHAPE)
        if SHAPE.rope_dim > 0:
            k_pe = _widen(next_k_pe, queries.dtype, SHAPE)
        later_ids = tl.load(table_row + _clamped_positions(first + 2 * BLOCK_N, end, BLOCK_N) // SHAPE.page_size)
        next_latents, next_k_pe = _load_tile(
            cache, block_ids, _clamped_positions(first + BLOCK_N, end, BLOCK_N), SHAPE, SLICES
        )
        block_ids = later_ids
        if SHAPE.rope_dim > 0:
            parts = tl.dot(rope_queries, tl.permute(k_pe, (0, 2, 1)), input_precision="ieee")
        else:
            parts = tl.zeros((SLICES, BLOCK_M, BLOCK_N), tl.float32)
        parts = tl.dot(queries, tl.permute(latents, (0, 2, 1)), parts, input_precision="ieee")
        scores = tl.broadcast_to(tl.sum(parts, 0, keep_dims=True), parts.shape)
        scores = tl.where(first + tl.arange(0, BLOCK_N)[None, None, :] < ends, scores, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 2, keep_dims=True) * scales)
        p = tl.exp2(scores * scales - m_new)
        alpha = tl.exp2(m_i - m_new)
        acc = tl.dot(_round(p, queries.dtype), latents, acc * alpha, input_precision="ieee")
        l_i = l_i * alpha + p
        m_i = m_new
    acc = tl.reshape(tl.permute(acc, (1, 0, 2)), (BLOCK_M, SLICES * acc.shape[2]))
    return tl.max(tl.max(m_i, 2), 0), tl.max(tl.sum(l_i, 2), 0), acc  # every slice has the same softmax
