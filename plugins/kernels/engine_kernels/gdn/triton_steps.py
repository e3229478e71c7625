"""The gated delta rule for rows of one token, or of one and its drafts. The state stays in registers."""

import triton
import triton.language as tl

from engine_kernels.gdn.triton_common import convolved, head_gates, normed_and_gated


@triton.jit
def _advance(
    state: tl.tensor,
    token: tl.tensor,
    earlier: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    across: tl.tensor,
    ring: tl.tensor,
    weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One token, on the columns `across`. Returns S × decay + k ⊗ update, then q and those three.

    Padding changes nothing.
    """
    GROUP: tl.constexpr = SHAPE.value_heads // SHAPE.key_heads
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    down = tl.arange(0, SHAPE.key_block)[:, None]
    keyed, valued = (down < SHAPE.key_size) & (position >= 0), (across < SHAPE.value_size) & (position >= 0)
    # q and k as one tensor: apart, they are so small that every thread would load all that its rows of S need.
    both = head // GROUP * SHAPE.key_size + tl.minimum(down, SHAPE.key_size - 1) + KEYS * tl.arange(0, 2)[None, :]
    v_channels = 2 * KEYS + head * SHAPE.value_size + tl.minimum(across, SHAPE.value_size - 1)
    strength, log_decay = head_gates(token, head, position >= 0, log_rate, bias, SHAPE)
    qk = convolved(token, earlier, position, ring, weight, both, keyed, SHAPE, True)
    v = convolved(token, earlier, position, ring, weight, v_channels, valued, SHAPE, True)
    line = ring + position % SHAPE.lines * SHAPE.channels
    tl.store(line + both, tl.load(token + both), keyed & (head % GROUP == 0))
    tl.store(line + v_channels, tl.load(token + v_channels), valued)

    q, k = tl.split(qk * tl.rsqrt(tl.sum(qk * qk, 0, keep_dims=True) + 1e-6))
    q, k = q[:, None] * SHAPE.key_size**-0.5, k[:, None]
    decay = tl.exp(log_decay)
    state *= decay
    update = strength * (v - tl.sum(state * k, 0, keep_dims=True))
    return state + k * update, q, k, update, decay


@triton.jit
def _store_result(
    state: tl.tensor,
    q: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    across = tl.arange(0, SHAPE.value_block)[None, :]
    gates = x + token * SHAPE.width + SHAPE.channels + head * SHAPE.value_size
    z, own = (
        tl.load(gates + tl.minimum(across, SHAPE.value_size - 1)),
        tl.load(gains + across, across < SHAPE.value_size, 0),
    )
    result = normed_and_gated(tl.sum(state * q, 0, keep_dims=True), z, own, SHAPE)
    tl.store(out + (token * SHAPE.value_heads + head) * SHAPE.value_size + across, result, across < SHAPE.value_size)


@triton.jit
def step_delta(
    x: tl.tensor,
    weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    results: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One-token rows, from the convolution up to the gated norm. A program takes COLUMNS of one head's state.

    With a whole state each, so few programs fit on a compute unit that memory idles while they compute.
    """
    PARTS: tl.constexpr = (SHAPE.value_size + COLUMNS - 1) // COLUMNS
    head, part, row = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.program_id(1)
    position, slot = tl.load(positions + row), states + tl.load(seats + row).to(tl.int64) * SHAPE.slot
    down, across = tl.arange(0, SHAPE.key_block)[:, None], part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    held = (down < SHAPE.key_size) & (across < SHAPE.value_size) & (position >= 0)
    places = slot + (head * SHAPE.key_size + down) * SHAPE.value_size + across
    state = tl.load(places, held & (position > 0), 0)
    state, q, _, _, _ = _advance(
        state, x + row * SHAPE.width, 0, position, head, across, slot + SHAPE.ring, weight, log_rate, bias, SHAPE
    )
    tl.store(places, state, held)
    own = results + (row * SHAPE.value_heads + head) * SHAPE.value_size + across
    tl.store(own, tl.sum(state * q, 0, keep_dims=True), across < SHAPE.value_size)


@triton.jit
def verify_delta(
    x: tl.tensor,
    weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    accepted: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """As `step_delta`, with drafts. S is still read once and written once, so rolling back costs no copy of it."""
    NOTE: tl.constexpr = SHAPE.key_size + SHAPE.value_size + 1
    head, row = tl.program_id(0), tl.program_id(1)
    first, taken = row * (1 + DRAFTS), tl.load(accepted + row)
    start, slot = tl.load(positions + first), states + tl.load(seats + row).to(tl.int64) * SHAPE.slot
    down, across = tl.arange(0, SHAPE.key_block)[:, None], tl.arange(0, SHAPE.value_block)[None, :]
    keyed, valued = down < SHAPE.key_size, across < SHAPE.value_size
    places = slot + (head * SHAPE.key_size + down) * SHAPE.value_size + across
    notes = slot + SHAPE.notes + head * (DRAFTS * NOTE)
    state = tl.load(places, keyed & valued & ((start > 0) | (taken > 0)), 0)
    for draft in range(taken):
        note = notes + draft * NOTE
        change = tl.load(note + down, keyed, 0) * tl.load(note + SHAPE.key_size + across, valued, 0)
        state = state * tl.load(note + NOTE - 1) + change
    tl.debug_barrier()  # the notes are about to be written again
    for earlier in range(1 + DRAFTS):
        token = first + earlier
        position = tl.load(positions + token)
        state, q, k, update, decay = _advance(
            state,
            x + token * SHAPE.width,
            earlier,
            position,
            head,
            across,
            slot + SHAPE.ring,
            weight,
            log_rate,
            bias,
            SHAPE,
        )
        if earlier == 0:
            tl.store(places, state, keyed & valued & ((start >= 0) | (taken > 0)))
        elif position >= 0:
            own = notes + (earlier - 1) * NOTE
            tl.store(own + down, k, keyed)
            tl.store(own + SHAPE.key_size + across, update, valued)
            tl.store(own + NOTE - 1, decay)
        _store_result(state, q, x, gains, out, token, head, SHAPE)
