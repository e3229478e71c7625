"""Non-causal flash attention on a packed qkv of [tokens, 3, heads, head_size], and the norm and RoPE before it."""

import triton
import triton.language as tl

from engine_kernels.attention.triton_softmax import initial_state


@triton.jit
def prepare_heads(
    qkv: tl.tensor,
    rope: tl.tensor,
    head_norm: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """The head norm and RoPE, in place. The grid is (tokens, parts, blocks of heads), and part 2 is the values.

    It is a launch of its own because attention would otherwise rotate each key once for every block of queries.
    """
    token, part = tl.program_id(0), tl.program_id(1)
    heads = tl.program_id(2) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    if 2 * STRIDE == SIZE:
        columns = pairs  # the same, but the compiler sees that they are contiguous
    else:
        columns = pairs // STRIDE * (2 * STRIDE) + pairs % STRIDE
    real = pairs < SIZE // 2
    inside = real & (heads < HEADS)
    pointers = qkv + ((token * 3 + part) * HEADS + heads) * SIZE + columns
    first = tl.load(pointers, inside, 0).to(tl.float32)
    second = tl.load(pointers + STRIDE, inside, 0).to(tl.float32)
    keyed = real & (part < 2)
    if head_norm is not None:
        rstd = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + EPSILON)
        first *= rstd * tl.load(head_norm + part * SIZE + columns, keyed, 1)
        second *= rstd * tl.load(head_norm + part * SIZE + columns + STRIDE, keyed, 1)
    if rope is not None:
        cos = tl.load(rope + token * SIZE + pairs, keyed, 1)
        sin = tl.load(rope + token * SIZE + SIZE // 2 + pairs, keyed, 0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # in a small tile, several waves load the same element, and all must do so before it changes
    tl.store(pointers, first, inside)
    tl.store(pointers + STRIDE, second, inside)


@triton.jit
def _load_heads(rows: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """WIDTH columns from START on, of the heads that `rows` point to. Those past SIZE are zero."""
    columns = START + tl.arange(0, WIDTH)[None, :]
    if START + WIDTH <= SIZE:
        return tl.load(rows[:, None] + columns)
    else:
        return tl.load(rows[:, None] + columns, columns < SIZE, 0.0)


@triton.jit
def _attend(
    state: tl.tuple, q: tl.tensor, q_rest: tl.tensor, keys: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Takes in one tile of keys, with their values. `real` is None if all of them are."""
    m_i, l_i, acc, acc_rest = state
    values = keys + SHAPE.heads * SHAPE.size
    scores = tl.dot(q, _load_heads(keys, 0, SHAPE.main, SHAPE.size).T, input_precision="ieee")
    if SHAPE.rest > 0:
        scores = tl.dot(q_rest, _load_heads(keys, SHAPE.main, SHAPE.rest, SHAPE.size).T, scores, input_precision="ieee")
    if real is not None:
        scores = tl.where(real[None, :], scores, -float("inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1) * SHAPE.qk_scale)
    p = tl.exp2(scores * SHAPE.qk_scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    l_i = l_i * alpha + tl.sum(p, 1)
    p = p.to(q.dtype)
    acc = tl.dot(p, _load_heads(values, 0, SHAPE.main, SHAPE.size), acc * alpha[:, None], input_precision="ieee")
    if SHAPE.rest > 0:
        v_rest = _load_heads(values, SHAPE.main, SHAPE.rest, SHAPE.size)
        acc_rest = tl.dot(p, v_rest, acc_rest * alpha[:, None], input_precision="ieee")
    return m_new, l_i, acc, acc_rest


@triton.jit
def attention(
    qkv: tl.tensor,
    cu_seqlens: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes out [tokens, heads, size]. The grid is (blocks of queries, heads, sequences).

    A dot's sides are powers of two, so a head is taken in two parts, of `main` and `rest` columns: one of 72 then
    costs 80, and not 128. Rows past a sequence's end repeat its last, so that only their scores need a mask.
    """
    WIDTH: tl.constexpr = SHAPE.heads * SHAPE.size
    head = tl.program_id(1)
    start = tl.load(cu_seqlens + tl.program_id(2))
    length = tl.load(cu_seqlens + tl.program_id(2) + 1) - start
    if tl.program_id(0) * BLOCK_M >= length:
        return
    qkv += start * (3 * WIDTH) + head * SHAPE.size
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    queries = qkv + tl.minimum(rows, length - 1) * (3 * WIDTH)
    q = _load_heads(queries, 0, SHAPE.main, SHAPE.size)
    m_i, l_i, acc = initial_state(BLOCK_M, SHAPE.main)
    if SHAPE.rest > 0:
        q_rest = _load_heads(queries, SHAPE.main, SHAPE.rest, SHAPE.size)
        acc_rest = tl.zeros((BLOCK_M, SHAPE.rest), tl.float32)
    else:
        q_rest, acc_rest = q, l_i  # unused

    whole = length // BLOCK_N * BLOCK_N
    for first in range(0, whole, BLOCK_N):
        keys = qkv + WIDTH + (first + tl.arange(0, BLOCK_N)) * (3 * WIDTH)
        m_i, l_i, acc, acc_rest = _attend((m_i, l_i, acc, acc_rest), q, q_rest, keys, None, SHAPE)
    # At most one pass. As an `if`, Triton 3.6's ptxas gives Hopper's dot of 16 columns a wrong descriptor.
    for first in range(whole, length, BLOCK_N):
        last = first + tl.arange(0, BLOCK_N)
        keys = qkv + WIDTH + tl.minimum(last, length - 1) * (3 * WIDTH)
        m_i, l_i, acc, acc_rest = _attend((m_i, l_i, acc, acc_rest), q, q_rest, keys, last < length, SHAPE)

    out += (start + rows[:, None]) * WIDTH + head * SHAPE.size
    scale = 1 / l_i[:, None]
    columns = tl.arange(0, SHAPE.main)[None, :]
    tl.store(out + columns, acc * scale, (rows[:, None] < length) & (columns < SHAPE.size))
    if SHAPE.rest > 0:
        rest = SHAPE.main + tl.arange(0, SHAPE.rest)[None, :]
        tl.store(out + rest, acc_rest * scale, (rows[:, None] < length) & (rest < SHAPE.size))
