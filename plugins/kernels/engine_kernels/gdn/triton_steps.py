"""The recurrent form of the gated delta rule, for decode and verify rows. The state stays in registers."""

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_num_decodes
from engine_kernels.gdn.triton_common import causal_conv, find_z, load_beta, load_gates, norm_and_gate


@triton.jit
def _advance(
    state: tl.tensor,
    token: tl.tensor,
    in_row: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    v_columns: tl.tensor,
    conv_state: tl.tensor,
    weights: tl.tuple,
    log_decays: tl.tensor,
    index: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Applies one token to some columns of a head's state. A padding token changes nothing.

    `token` points to its row of x, which is row `index`.
    Returns the new state, S × decay + k ⊗ delta, and then q, k, delta and decay.
    """
    GROUP: tl.constexpr = SHAPE.value_heads // SHAPE.key_heads
    KEY_DIM: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    conv_weight, a_log, dt_bias = weights
    k_rows = tl.arange(0, SHAPE.key_block)[:, None]
    k_real = (k_rows < SHAPE.key_size) & (position >= 0)
    v_real = (v_columns < SHAPE.value_size) & (position >= 0)
    # q and k are one tensor: apart, they are so small that every thread would load all that its rows of S need.
    q_channels = head // GROUP * SHAPE.key_size + tl.minimum(k_rows, SHAPE.key_size - 1)
    qk_channels = q_channels + KEY_DIM * tl.arange(0, 2)[None, :]
    v_channels = 2 * KEY_DIM + head * SHAPE.value_size + tl.minimum(v_columns, SHAPE.value_size - 1)
    if log_decays is None:
        beta, log_decay = load_gates(token, head, position >= 0, a_log, dt_bias, SHAPE)
    else:
        beta = load_beta(token, head, position >= 0, SHAPE)
        # In the shape of q and k: as one column, its layout would become the state's, which then spills.
        own = log_decays + (index * SHAPE.value_heads + head) * SHAPE.key_size + k_rows + tl.zeros((1, 2), tl.int32)
        log_decay, _ = tl.split(tl.load(own, k_real, 0))
        log_decay = log_decay[:, None]
    qk = causal_conv(token, in_row, position, conv_state, conv_weight, qk_channels, k_real, SHAPE, True)
    v = causal_conv(token, in_row, position, conv_state, conv_weight, v_channels, v_real, SHAPE, True)
    entry = conv_state + position % SHAPE.conv_len * SHAPE.conv_dim
    tl.store(entry + qk_channels, tl.load(token + qk_channels), k_real & (head % GROUP == 0))
    tl.store(entry + v_channels, tl.load(token + v_channels), v_real)

    q, k = tl.split(qk * tl.rsqrt(tl.sum(qk * qk, 0, keep_dims=True) + 1e-6))
    q = q[:, None] * SHAPE.key_size**-0.5
    k = k[:, None]
    decay = tl.exp(log_decay)
    state *= decay
    delta = beta * (v - tl.sum(state * k, 0, keep_dims=True))
    return state + k * delta, q, k, delta, decay


@triton.jit
def _store_output(
    state: tl.tensor,
    q: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    columns = tl.arange(0, SHAPE.value_block)[None, :]
    inside = columns < SHAPE.value_size
    z = tl.load(z + head * SHAPE.value_size + tl.minimum(columns, SHAPE.value_size - 1))
    weight = tl.load(norm_weight + columns, inside, 0)
    result = norm_and_gate(tl.sum(state * q, 0, keep_dims=True), z, weight, SHAPE)
    tl.store(out + (token * SHAPE.value_heads + head) * SHAPE.value_size + columns, result, inside)


@triton.jit(do_not_specialize=["num_decodes"])
def decode_delta(
    x: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    results: tl.tensor,
    counts: tl.tensor,
    num_decodes: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Decode rows, from the convolution up to the gated norm. results is [tokens, value_heads, value_size].

    The grid is (value_heads × tiles of BLOCK_V state columns, programs that take the rows in turn). With a whole state
    each, so few programs would fit on a compute unit that memory would idle while they compute.
    """
    TILES: tl.constexpr = (SHAPE.value_size + BLOCK_V - 1) // BLOCK_V
    head = tl.program_id(0) // TILES
    k_rows = tl.arange(0, SHAPE.key_block)[:, None]
    v_columns = tl.program_id(0) % TILES * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    num_rows = load_num_decodes(counts, num_decodes)
    for row in tl.range(tl.program_id(1), num_rows, tl.num_programs(1), num_stages=1, disable_licm=True):
        position = tl.load(positions + row)
        slot = states + tl.load(req_indices + row).to(tl.int64) * SHAPE.slot_size
        inside = (k_rows < SHAPE.key_size) & (v_columns < SHAPE.value_size) & (position >= 0)
        pointers = slot + (head * SHAPE.key_size + k_rows) * SHAPE.value_size + v_columns
        state = tl.load(pointers, inside & (position > 0), 0)
        token = x + row * SHAPE.width
        weights = (conv_weight, a_log, dt_bias)
        state, q, _, _, _ = _advance(
            state, token, 0, position, head, v_columns, slot + SHAPE.conv_offset, weights, log_decays, row, SHAPE
        )
        tl.store(pointers, state, inside)
        outputs = results + (row * SHAPE.value_heads + head) * SHAPE.value_size + v_columns
        tl.store(outputs, tl.sum(state * q, 0, keep_dims=True), v_columns < SHAPE.value_size)


@triton.jit
def verify_delta(
    x: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    log_decays: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    accepted: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """Verify rows, with the gated norm. The grid is (value_heads, rows), and a program holds a head's whole state.

    It applies the previous row's accepted updates and this row's first token, stores S, and records the draft tokens'
    updates as pending. So S is still read once and written once, and rolling back costs no copy of it.
    """
    DECAY_OFFSET: tl.constexpr = SHAPE.key_size + SHAPE.value_size
    UPDATE_SIZE: tl.constexpr = DECAY_OFFSET + SHAPE.decays
    head = tl.program_id(0)
    row = tl.program_id(1)
    first_token = row * (1 + DRAFTS)
    num_accepted = tl.load(accepted + row)
    first_position = tl.load(positions + first_token)
    slot = states + tl.load(req_indices + row).to(tl.int64) * SHAPE.slot_size
    k_rows = tl.arange(0, SHAPE.key_block)[:, None]
    v_columns = tl.arange(0, SHAPE.value_block)[None, :]
    k_inside = k_rows < SHAPE.key_size
    v_inside = v_columns < SHAPE.value_size
    pointers = slot + (head * SHAPE.key_size + k_rows) * SHAPE.value_size + v_columns
    pending = slot + SHAPE.pending_offset + head * (DRAFTS * UPDATE_SIZE)
    state = tl.load(pointers, k_inside & v_inside & ((first_position > 0) | (num_accepted > 0)), 0)
    for draft in range(num_accepted):
        old = pending + draft * UPDATE_SIZE
        change = tl.load(old + k_rows, k_inside, 0) * tl.load(old + SHAPE.key_size + v_columns, v_inside, 0)
        if log_decays is None:
            state = state * tl.load(old + DECAY_OFFSET) + change
        else:
            state = state * tl.load(old + DECAY_OFFSET + k_rows, k_inside, 0) + change
    tl.debug_barrier()  # the pending updates are about to be overwritten
    for in_row in range(1 + DRAFTS):
        token = first_token + in_row
        position = tl.load(positions + token)
        weights = (conv_weight, a_log, dt_bias)
        inputs = x + token * SHAPE.width
        state, q, k, delta, decay = _advance(
            state,
            inputs,
            in_row,
            position,
            head,
            v_columns,
            slot + SHAPE.conv_offset,
            weights,
            log_decays,
            token,
            SHAPE,
        )
        if in_row == 0:
            tl.store(pointers, state, k_inside & v_inside & ((first_position >= 0) | (num_accepted > 0)))
        elif position >= 0:
            new = pending + (in_row - 1) * UPDATE_SIZE
            tl.store(new + k_rows, k, k_inside)
            tl.store(new + SHAPE.key_size + v_columns, delta, v_inside)
            if log_decays is None:
                tl.store(new + DECAY_OFFSET, decay)
            else:
                tl.store(new + DECAY_OFFSET + k_rows, decay, k_inside)
        _store_output(state, q, find_z(x, z, token, SHAPE), norm_weight, out, token, head, SHAPE)
