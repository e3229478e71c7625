"""Decode attention on the int8 cache. The engine gives prefill to another kernel on the same layout."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Batch, PagedAttentionKernel, PagedAttentionWeights
from engine_extension.int8_cache import SCALE_BYTES
from engine_kernels import launch


@dataclass(frozen=True)
class Shape:
    """The kernel's constants."""

    heads: int
    kv_heads: int
    size: int
    stride: int
    """The bytes of one cached vector, with its scale."""
    page_size: int
    scale: float
    epsilon: float


@triton.jit
def _normed_and_rotated(
    head: tl.tensor, norm: tl.tensor, rope: tl.tensor, ROW: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """One query or key head in fp32, after the QK norm if there is one, and after RoPE."""
    HALF: tl.constexpr = SHAPE.size // 2
    own = tl.arange(0, SHAPE.size)
    paired = (own + HALF) % SHAPE.size
    x = tl.load(head + own).to(tl.float32)
    partner = tl.load(head + paired).to(tl.float32)
    if norm is not None:
        rstd = tl.rsqrt(tl.sum(x * x) / SHAPE.size + SHAPE.epsilon)
        x *= rstd * tl.load(norm + ROW * SHAPE.size + own)
        partner *= rstd * tl.load(norm + ROW * SHAPE.size + paired)
    cos = tl.load(rope + own % HALF)
    sin = tl.load(rope + HALF + own % HALF)
    return x * cos + tl.where(own < HALF, -partner, partner) * sin


@triton.jit
def _store(vector: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 127
    tl.store(vector + tl.arange(0, SIZE), tl.floor(x / scale + 0.5).to(tl.int8))
    tl.store((vector + SIZE).to(tl.pointer_type(tl.float32)), scale)


@triton.jit
def _load(vectors: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    scales = tl.load((vectors + SIZE).to(tl.pointer_type(tl.float32)))
    return tl.load(vectors[:, None] + tl.arange(0, SIZE)[None, :]).to(tl.float32) * scales[:, None]


@triton.jit(do_not_specialize=["table_width"])
def int8_decode(
    qkv: tl.tensor,
    rope: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    req_indices: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """qkv is [rows, heads + 2 × kv_heads, size], and out [rows, heads, size].

    A program takes one query head of one row through its whole context, which is simple rather than fast. The online
    softmax starts from the row's own token, so no program reads what another writes.
    """
    row, head = tl.program_id(0), tl.program_id(1)
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    TO_VALUE: tl.constexpr = SHAPE.kv_heads * SHAPE.stride
    position = tl.load(positions + row)
    columns = tl.arange(0, SHAPE.size)
    qkv += row * (SHAPE.heads + 2 * SHAPE.kv_heads) * SHAPE.size
    rope += tl.maximum(position, 0) * SHAPE.size
    cache += head // GROUP * SHAPE.stride
    q = _normed_and_rotated(qkv + head * SHAPE.size, norm, rope, 0, SHAPE) * SHAPE.scale
    k = _normed_and_rotated(qkv + (SHAPE.heads + head // GROUP) * SHAPE.size, norm, rope, 1, SHAPE)
    acc = tl.load(qkv + (SHAPE.heads + SHAPE.kv_heads + head // GROUP) * SHAPE.size + columns).to(tl.float32)
    if (position >= 0) & (head % GROUP == 0):  # padding rows write nothing
        entry = cache + tl.load(slot_mapping + row).to(tl.int64) * 2 * TO_VALUE
        _store(entry, k, SHAPE.size)
        _store(entry + TO_VALUE, acc, SHAPE.size)

    m_i = tl.sum(q * k)
    l_i = tl.full((), 1, tl.float32)
    block_table += tl.load(req_indices + row) * table_width
    for first in range(0, position, BLOCK_N):
        tokens = first + tl.arange(0, BLOCK_N)
        cached = tl.minimum(tokens, position - 1)  # slots past the context may hold anything
        blocks = tl.load(block_table + cached // SHAPE.page_size).to(tl.int64)
        keys = cache + (blocks * SHAPE.page_size + cached % SHAPE.page_size) * 2 * TO_VALUE
        scores = tl.where(tokens < position, tl.sum(_load(keys, SHAPE.size) * q[None, :], 1), -float("inf"))
        m_new = tl.maximum(m_i, tl.max(scores))
        p = tl.exp(scores - m_new)
        alpha = tl.exp(m_i - m_new)
        acc = acc * alpha + tl.sum(p[:, None] * _load(keys + TO_VALUE, SHAPE.size), 0)
        l_i = l_i * alpha + tl.sum(p)
        m_i = m_new
    tl.store(out + (row * SHAPE.heads + head) * SHAPE.size + columns, acc / l_i)


class Int8Decode(PagedAttentionKernel):
    name = "int8 decode"
    priority = 200
    phases = ("decode",)

    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        shape = Shape(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            size=spec.head_size,
            stride=spec.head_size + SCALE_BYTES,
            page_size=spec.cache.page_size,
            scale=spec.scale,
            epsilon=spec.head_norm.epsilon if spec.head_norm else 0.0,
        )
        out = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
        launch(
            int8_decode,
            (len(qkv), spec.heads),
            *(qkv, weights.rope, weights.head_norm, cache),
            *(batch.positions, batch.slot_mapping, batch.req_indices, batch.block_table),
            *(out, batch.block_table.shape[1]),
            SHAPE=shape,
            BLOCK_N=32,
        )
        return out
