"""The kernels for a decay per key channel (KDA): the gates, and `solve_chunks`'s counterpart.

With g the running sum of log decays in a chunk, k[i] meets k[j] as Σ k[i] k[j] exp(g[i] - g[j]) over the channels.
A dot needs that as a factor for i times one for j, and exp(g[i]) × exp(-g[j]) overflows under a strong decay. So the
chunk is halved again and again. For i in an upper half and j in the lower, with m the lower half's last token, the
factors are exp(g[i] - g[m]) and exp(g[m] - g[j]). Neither is above 1, whatever the decay and the dtype.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_num_blocks, load_query_block
from engine_kernels.gdn.triton_chunks import dot_in, load_tile, store_tile
from engine_kernels.gdn.triton_common import load_beta
from engine_kernels.gemm.triton_elementwise import softplus
from engine_kernels.triton_layouts import computed_once


@triton.jit
def _project(
    inputs: tl.tensor, weight: tl.tensor, real: tl.tensor, columns: tl.tensor, N: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Some columns of inputs · weightᵀ. `inputs` points to each token's `rank` numbers, and weight is [N, rank]."""
    acc = tl.zeros((inputs.shape[0], columns.shape[1]), tl.float32)
    for first in range(0, SHAPE.rank, 32):
        depth = first + tl.arange(0, 32)
        left = tl.load(inputs + depth[None, :], real & (depth[None, :] < SHAPE.rank), 0)
        right = tl.load(
            weight + columns * SHAPE.rank + depth[:, None], (columns < N) & (depth[:, None] < SHAPE.rank), 0
        )
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["num_tokens"])
def expand_gates(
    x: tl.tensor,
    gate_up: tl.tensor,
    decay_up: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    z: tl.tensor,
    log_decays: tl.tensor,
    num_tokens: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Both projections up from `rank`. The grid is (tiles of z's columns and then the decays', tiles of tokens)."""
    VALUE_DIM: tl.constexpr = SHAPE.value_heads * SHAPE.value_size
    DECAY_DIM: tl.constexpr = SHAPE.value_heads * SHAPE.key_size
    Z_TILES: tl.constexpr = (VALUE_DIM + BLOCK_N - 1) // BLOCK_N
    tokens = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    real = tokens < num_tokens
    inputs = x + tokens * SHAPE.width + SHAPE.conv_dim
    if tl.program_id(0) < Z_TILES:
        columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        gates = _project(inputs, gate_up, real, columns, VALUE_DIM, SHAPE)
        tl.store(z + tokens * VALUE_DIM + columns, gates, real & (columns < VALUE_DIM))
    else:
        columns = (tl.program_id(0) - Z_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        inside = columns < DECAY_DIM
        a = _project(inputs + SHAPE.rank, decay_up, real, columns, DECAY_DIM, SHAPE)
        a += tl.load(dt_bias + columns, inside, 0)
        rate = tl.exp(tl.load(a_log + columns // SHAPE.key_size, inside, 0))
        if SHAPE.has_floor:
            logs = SHAPE.decay_floor * tl.sigmoid(rate * a)
        else:
            logs = -rate * softplus(a)
        tl.store(log_decays + tokens * DECAY_DIM + columns, logs, real & inside)


@triton.jit
def sum_decays(
    log_decays: tl.tensor, items: tl.tensor, g: tl.tensor, SHAPE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """g = the running sums of `log_decays` in each chunk. The grid is (tiles of BLOCK channels, chunks)."""
    DECAY_DIM: tl.constexpr = SHAPE.value_heads * SHAPE.key_size
    item = tl.program_id(1)
    if load_num_blocks(items, item) > 0:
        chunk, _, _, _, first_token, query_len = load_query_block(items, item)
        in_row = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
        columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
        offsets = (first_token + in_row) * DECAY_DIM + columns
        inside = (in_row < query_len) & (columns < DECAY_DIM)
        tl.store(g + offsets, tl.cumsum(tl.load(log_decays + offsets, inside, 0), 0), inside)


@triton.jit
def _load_columns(
    base: tl.tensor, rows: tl.tensor, real: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return tl.load(base + rows[:, None] + columns, real[:, None] & (columns < SHAPE.key_size), 0).to(tl.float32)


@triton.jit
def solve_channel_chunks(
    x: tl.tensor,
    qkv: tl.tensor,
    g_in: tl.tensor,
    items: tl.tensor,
    decayed: tl.tensor,
    w_out: tl.tensor,
    u_out: tl.tensor,
    qk_out: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """As `solve_chunks`. The grid is (value_heads, chunks), and the key channels go BLOCK_K at a time.

    It also stores `decayed`, [tokens, value_heads, 2, key_size]: q × exp(g), and k × exp(the chunk's last g - g).
    The halves double in size just as the blocks of the inverse do, so one loop makes both.
    """
    KEY_DIM: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    DECAY_DIM: tl.constexpr = SHAPE.value_heads * SHAPE.key_size
    dtype: tl.constexpr = qkv.dtype.element_ty
    inverse_dtype: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16  # its entries are at most 1
    head = tl.program_id(0)
    item = tl.program_id(1)
    if load_num_blocks(items, item) > 0:
        chunk, _, _, _, first_token, query_len = load_query_block(items, item)
        in_chunk = tl.arange(0, CHUNK)
        i = in_chunk[:, None]
        j = in_chunk[None, :]
        first = first_token + chunk * CHUNK
        last = tl.minimum(first + CHUNK, first_token + query_len) - 1
        tokens = first + in_chunk
        real = tokens <= last
        index = tokens * SHAPE.value_heads + head
        q_rows = tokens * SHAPE.conv_dim + head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
        g_head = g_in + head * SHAPE.key_size
        beta = load_beta(x + tokens * SHAPE.width, head, real, SHAPE)
        inverse = tl.where(i == j, 1.0, 0.0)
        scores = tl.zeros((CHUNK, CHUNK), tl.float32)
        size = 1
        while size < CHUNK:
            middles = tl.minimum(first + in_chunk // (2 * size) * (2 * size) + size - 1, last)
            qk = tl.zeros((CHUNK, CHUNK), tl.float32)
            kk = tl.zeros((CHUNK, CHUNK), tl.float32)
            for start in tl.range(0, SHAPE.key_size, BLOCK_K, num_stages=1, disable_licm=True):
                columns = start + tl.arange(0, BLOCK_K)[None, :]
                g = _load_columns(g_head, tokens * DECAY_DIM, real, columns, SHAPE)
                factors = tl.exp(-tl.abs(g - _load_columns(g_head, middles * DECAY_DIM, real, columns, SHAPE)))
                k = _load_columns(qkv + KEY_DIM, q_rows, real, columns, SHAPE) * factors
                q = _load_columns(qkv, q_rows, real, columns, SHAPE) * factors
                k = computed_once(k.to(dtype), SHAPE.same_register)
                q = computed_once(q.to(dtype), SHAPE.same_register)
                qk = SHAPE.functions.await_dot(tl.dot(q, tl.trans(k), qk, input_precision="ieee"))
                kk = SHAPE.functions.await_dot(tl.dot(k, tl.trans(k), kk, input_precision="ieee"))
            corner = (i > j) & (i ^ j >= size) & (i ^ j < 2 * size)
            scores = tl.where(corner, qk, scores)
            corners = tl.where(corner, kk * beta[:, None], 0)
            inverse -= dot_in(dot_in(inverse, corners, inverse_dtype), inverse, inverse_dtype)
            size *= 2
        inverse *= beta[None, :]
        own_scores = tl.zeros((CHUNK,), tl.float32)
        for start in tl.range(0, SHAPE.key_size, BLOCK_K, num_stages=1, disable_licm=True):
            columns = start + tl.arange(0, BLOCK_K)[None, :]
            inside = real[:, None] & (columns < SHAPE.key_size)
            g = _load_columns(g_head, tokens * DECAY_DIM, real, columns, SHAPE)
            g_last = tl.load(g_head + last * DECAY_DIM + columns, columns < SHAPE.key_size, 0)
            k = _load_columns(qkv + KEY_DIM, q_rows, real, columns, SHAPE)
            q = _load_columns(qkv, q_rows, real, columns, SHAPE)
            own_scores += tl.sum(q * k, 1)
            pointers = decayed + index[:, None] * (2 * SHAPE.key_size) + columns
            tl.store(pointers, q * tl.exp(g), inside)
            tl.store(pointers + SHAPE.key_size, k * tl.exp(-tl.abs(g_last - g)), inside)
            w = dot_in(inverse, computed_once((k * tl.exp(g)).to(dtype), SHAPE.same_register), dtype)
            tl.store(w_out + index[:, None] * SHAPE.key_size + columns, w, inside)
        store_tile(qk_out, index * CHUNK, real, tl.where(i == j, own_scores[:, None], scores), CHUNK)
        v_start = qkv + 2 * KEY_DIM + head * SHAPE.value_size
        v = load_tile(v_start, tokens * SHAPE.conv_dim, real, SHAPE.value_size, SHAPE.value_block)
        store_tile(u_out, index * SHAPE.value_size, real, dot_in(inverse, v, dtype), SHAPE.value_size)
