"""The chunked form of the gated delta rule, for prefill rows.

With g the running sum of log decays in a chunk, and A[i, j] = β[i] k[i]·k[j] exp(g[i] - g[j]) below the diagonal, the
deltas of all its tokens are (I + A)⁻¹ β (v - exp(g) k S) = u - w S. `solve_chunks` makes u and w, which need no S, for
all chunks at once. `scan_chunks` then carries S through them.

Each kernel reads a work list of query blocks. Where the grid says "programs", those take the items in turn, so that a
captured step, whose rows are mostly padding, needs few.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_num_blocks, load_query_block
from engine_kernels.gdn.triton_common import causal_conv, find_z, load_gates, norm_and_gate


@triton.jit
def dot_in(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), input_precision="ieee")


@triton.jit
def load_tile(base: tl.tensor, rows: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + rows[:, None] + columns, real[:, None] & (columns < SIZE), 0)


@triton.jit
def store_tile(base: tl.tensor, rows: tl.tensor, real: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + rows[:, None] + columns, values, real[:, None] & (columns < SIZE))


@triton.jit
def prefill_conv(
    x: tl.tensor,
    conv_weight: tl.tensor,
    states: tl.tensor,
    items: tl.tensor,
    qkv: tl.tensor,
    SHAPE: tl.constexpr,
    IS_QK: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """The causal convolution of q and k, which it also normalizes, or else of v, into qkv [tokens, conv_dim].

    The grid is (heads, programs). A tile is BLOCK_T tokens of one whole head, since the L2 norm sums over the head.
    """
    SIZE: tl.constexpr = SHAPE.key_size if IS_QK else SHAPE.value_size
    FIRST_CHANNEL: tl.constexpr = 0 if IS_QK else 2 * SHAPE.key_heads * SHAPE.key_size
    head = tl.program_id(0)
    num_items = load_num_blocks(items, tl.program_id(1))
    for item in tl.range(tl.program_id(1), num_items, tl.num_programs(1), num_stages=1, disable_licm=True):
        block, _, req_index, context_len, first_token, query_len = load_query_block(items, item)
        in_row = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        columns = tl.arange(0, SHAPE.key_block if IS_QK else SHAPE.value_block)[None, :]
        clamped = columns if columns.shape[1] == SIZE else tl.minimum(columns, SIZE - 1)
        channels = FIRST_CHANNEL + head * SIZE + clamped
        tokens = x + (first_token + in_row) * SHAPE.width
        real = (in_row < query_len) & (columns < SIZE)
        if block * BLOCK_T < SHAPE.conv_kernel:
            conv_state = states + req_index.to(tl.int64) * SHAPE.slot_size + SHAPE.conv_offset
            positions = context_len + in_row
            result = causal_conv(tokens, in_row, positions, conv_state, conv_weight, channels, real, SHAPE, True)
        else:
            result = causal_conv(tokens, in_row, None, None, conv_weight, channels, real, SHAPE, False)
        if IS_QK:
            squares = tl.sum(result * result, 1, keep_dims=True) + 1e-6
            result *= tl.rsqrt(squares * tl.where(head < SHAPE.key_heads, SIZE, 1))
        tl.store(qkv + (first_token + in_row) * SHAPE.conv_dim + channels, result, real)


@triton.jit
def update_conv_state(
    x: tl.tensor, states: tl.tensor, items: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """After `prefill_conv`: saves each row's last inputs. The grid is (tiles of BLOCK channels, programs)."""
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for item in range(tl.program_id(1), load_num_blocks(items, tl.program_id(1)), tl.num_programs(1)):
        _, _, req_index, context_len, first_token, query_len = load_query_block(items, item)
        conv_state = states + req_index.to(tl.int64) * SHAPE.slot_size + SHAPE.conv_offset
        for back in tl.static_range(1, SHAPE.conv_kernel):
            in_row = query_len - back
            real = (channels < SHAPE.conv_dim) & (in_row >= 0)
            inputs = tl.load(x + (first_token + in_row) * SHAPE.width + channels, real)
            tl.store(conv_state + (context_len + in_row) % SHAPE.conv_len * SHAPE.conv_dim + channels, inputs, real)


@triton.jit
def _invert_unit_lower(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹, by blocks of doubling size. A series of powers would be as short, but overflows for equal keys."""
    # The entries are at most 1, so fp16's longer fraction serves better than bf16's range.
    dot_dtype: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    i = tl.arange(0, lower.shape[0])[:, None]
    j = tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0))
    size = 2
    while size < lower.shape[0]:
        corners = tl.where((i ^ j >= size) & (i ^ j < 2 * size), lower, 0)
        inverse -= dot_in(dot_in(inverse, corners, dot_dtype), inverse, dot_dtype)
        size *= 2
    return inverse


@triton.jit
def solve_chunks(
    x: tl.tensor,
    qkv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    items: tl.tensor,
    g_out: tl.tensor,
    w_out: tl.tensor,
    u_out: tl.tensor,
    qk_out: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """What a chunk needs that is independent of S. The grid is (value_heads, chunks).

    For each token and value head it stores g, w [key_size], u [value_size], and the decayed q·k in its chunk [CHUNK].
    """
    KEY_DIM: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    dtype: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(0)
    item = tl.program_id(1)
    if load_num_blocks(items, item) > 0:  # a loop over items would cost it half its waves a SIMD
        chunk, _, _, _, first_token, query_len = load_query_block(items, item)
        in_chunk = tl.arange(0, CHUNK)
        i = in_chunk[:, None]
        j = in_chunk[None, :]
        tokens = first_token + chunk * CHUNK + in_chunk
        real = tokens < first_token + query_len
        index = tokens * SHAPE.value_heads + head
        beta, log_decay = load_gates(x + tokens * SHAPE.width, head, real, a_log, dt_bias, SHAPE)
        g = tl.cumsum(log_decay, 0)
        tl.store(g_out + index, g, real)
        decays = tl.exp(tl.where(i >= j, g[:, None] - g[None, :], -float("inf")))
        q_rows = tokens * SHAPE.conv_dim + head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
        q = load_tile(qkv, q_rows, real, SHAPE.key_size, SHAPE.key_block)
        k = load_tile(qkv + KEY_DIM, q_rows, real, SHAPE.key_size, SHAPE.key_block)
        store_tile(qk_out, index * CHUNK, real, dot_in(q, tl.trans(k), dtype) * decays, CHUNK)
        lower = tl.where(i > j, dot_in(k, tl.trans(k), dtype) * decays * beta[:, None], 0)
        inverse = _invert_unit_lower(lower, dtype) * beta[None, :]
        store_tile(w_out, index * SHAPE.key_size, real, dot_in(inverse * tl.exp(g)[None, :], k, dtype), SHAPE.key_size)
        v_start = qkv + 2 * KEY_DIM + head * SHAPE.value_size
        v = load_tile(v_start, tokens * SHAPE.conv_dim, real, SHAPE.value_size, SHAPE.value_block)
        store_tile(u_out, index * SHAPE.value_size, real, dot_in(inverse, v, dtype), SHAPE.value_size)


@triton.jit
def scan_chunks(
    qkv: tl.tensor,
    decayed: tl.tensor,
    g_in: tl.tensor,
    w_in: tl.tensor,
    u_in: tl.tensor,
    qk_in: tl.tensor,
    states: tl.tensor,
    items: tl.tensor,
    results: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Carries S through each row's chunks, and writes results [tokens, value_heads, value_size].

    The grid is (tiles of BLOCK_V state columns, value_heads, programs), and an item is a whole row. Chunks depend on
    each other, so heads and columns are all that is parallel within a row.

    With a decay per channel, g has one for each, and `decayed` has q and k with their decays applied. Else it is None.
    """
    TO_KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size if decayed is None else SHAPE.key_size
    dtype: tl.constexpr = qkv.dtype.element_ty
    queries = qkv if decayed is None else decayed
    head = tl.program_id(1)
    num_items = load_num_blocks(items, tl.program_id(2))
    for item in tl.range(tl.program_id(2), num_items, tl.num_programs(2), num_stages=1, disable_licm=True):
        _, _, req_index, context_len, first_token, query_len = load_query_block(items, item)
        end = first_token + query_len
        k_rows = tl.arange(0, SHAPE.key_block)[:, None]
        v_columns = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
        slot = states + req_index.to(tl.int64) * SHAPE.slot_size
        pointers = slot + (head * SHAPE.key_size + k_rows) * SHAPE.value_size + v_columns
        in_state = (k_rows < SHAPE.key_size) & (v_columns < SHAPE.value_size)
        state = tl.load(pointers, in_state & (context_len > 0), 0)
        for first in range(first_token, end, CHUNK):
            tokens = first + tl.arange(0, CHUNK)
            real = tokens < end
            index = tokens * SHAPE.value_heads + head
            outputs = index[:, None] * SHAPE.value_size + v_columns
            inside = real[:, None] & (v_columns < SHAPE.value_size)
            q_rows = tokens * SHAPE.conv_dim + head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
            last = (tl.minimum(first + CHUNK, end) - 1) * SHAPE.value_heads
            if decayed is None:
                g_last = tl.load(g_in + last + head)
                g = tl.load(g_in + index, real, 0)[:, None]
            else:
                g_last = tl.load(g_in + (last + head) * SHAPE.key_size + k_rows, k_rows < SHAPE.key_size, 0)
                q_rows = index * (2 * SHAPE.key_size)
            w = load_tile(w_in, index * SHAPE.key_size, real, SHAPE.key_size, SHAPE.key_block)
            w_state = dot_in(w, state, dtype)
            delta = tl.load(u_in + outputs, inside, 0).to(tl.float32) - w_state
            result = dot_in(load_tile(queries, q_rows, real, SHAPE.key_size, SHAPE.key_block), state, dtype)
            if decayed is None:
                result *= tl.exp(g)
            result += dot_in(load_tile(qk_in, index * CHUNK, real, CHUNK, CHUNK), delta, dtype)
            tl.store(results + outputs, result, inside)
            k = load_tile(queries + TO_KEYS, q_rows, real, SHAPE.key_size, SHAPE.key_block)
            if decayed is None:
                state = state * tl.exp(g_last) + dot_in(tl.trans(k), delta * tl.exp(g_last - g), dtype)
            else:
                state = state * tl.exp(g_last) + dot_in(tl.trans(k), delta, dtype)
        tl.store(pointers, state, in_state)


@triton.jit
def gated_norm(
    results: tl.tensor,
    x: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """out = rms_norm(results) × the gate of z, and 0 for padding tokens. The grid is (tokens, tiles of value heads)."""
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    real = heads < SHAPE.value_heads
    rows = (token * SHAPE.value_heads + heads) * SHAPE.value_size
    columns = tl.arange(0, SHAPE.value_block)[None, :]
    position = tl.load(positions + token)
    z = load_tile(find_z(x, z, token, SHAPE), heads * SHAPE.value_size, real, SHAPE.value_size, SHAPE.value_block)
    values = load_tile(results, rows, real, SHAPE.value_size, SHAPE.value_block).to(tl.float32)
    weight = tl.load(norm_weight + columns, columns < SHAPE.value_size, 0)
    values = tl.where(position >= 0, values, 0)  # in a captured prefill, nothing has written padding's results
    store_tile(out, rows, real, norm_and_gate(values, z, weight, SHAPE), SHAPE.value_size)
