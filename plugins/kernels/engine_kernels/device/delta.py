"""The gated delta rule. x is [tokens, width] and out [tokens, value_heads, value].

A slot of `states` holds S as [value_heads, key, value], then the convolution's recent inputs as [lines, channels].
Those are a ring, indexed by position: a step writes only lines that it does not read, so programs that share
a key head cannot disturb each other, and a rejected draft's line is simply written again. Last come the notes on
drafts, [value_heads, drafts, key + value + 1]: each one's k, its update and its decay, which is all that S needs.

Longer rows go in chunks. With g the running sum of log decays in a chunk, and A[i, j] = β[i] k[i]·k[j] exp(g[i] - g[j])
below the diagonal, the updates of all its tokens are (I + A)⁻¹ β (v - exp(g) k S). `solve_chunks` does the part
that needs no S, for all chunks at once; `scan_chunks` then carries S through them.
"""

import triton
import triton.language as tl

from engine_kernels.device.softmax import find_block


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), input_precision="ieee")


@triton.jit
def _convolved(
    tokens: tl.tensor,
    earlier: tl.tensor,
    positions: tl.tensor,
    ring: tl.tensor,
    weight: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
    SHAPE: tl.constexpr,
    NEAR_START: tl.constexpr,
) -> tl.tensor:
    """SiLU of the convolution. A token has `earlier` ones of its row in x; what came before is in the ring."""
    total = tl.load(tokens + channels, real, 0).to(tl.float32) * tl.load(
        weight + (SHAPE.taps - 1) * SHAPE.channels + channels
    )
    for back in tl.static_range(1, SHAPE.taps):
        inputs = tl.load(tokens - back * SHAPE.width + channels, real & (earlier >= back), 0).to(tl.float32)
        if NEAR_START:
            line = (positions + SHAPE.lines - back) % SHAPE.lines
            inputs += tl.load(ring + line * SHAPE.channels + channels, real & (earlier < back) & (positions >= back), 0)
        total += inputs * tl.load(weight + (SHAPE.taps - 1 - back) * SHAPE.channels + channels)
    return total * tl.sigmoid(total)


@triton.jit
def _gates(
    tokens: tl.tensor, head: tl.tensor, real: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """β, and the log of the decay. Tokens that are not real change nothing."""
    own = tokens + (SHAPE.width - 2 * SHAPE.value_heads) + head
    a = tl.load(own + SHAPE.value_heads, real, 0).to(tl.float32) + tl.load(bias + head)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 1e-2, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    strength = tl.sigmoid(tl.load(own, real, 0).to(tl.float32))
    return tl.where(real, strength, 0), tl.where(real, -tl.exp(tl.load(log_rate + head)) * softplus, 0)


@triton.jit
def _gated_norm(results: tl.tensor, z: tl.tensor, gains: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    z = z.to(tl.float32)
    scale = tl.rsqrt(tl.sum(results * results, 1, keep_dims=True) / SHAPE.value_size + SHAPE.epsilon)
    return results * scale * gains * z * tl.sigmoid(z)


@triton.jit
def _advance(
    state: tl.tensor,
    token: tl.tensor,
    earlier: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    ring: tl.tensor,
    weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One token. Returns S × decay + k ⊗ update, then q and those three. Padding changes nothing."""
    GROUP: tl.constexpr = SHAPE.value_heads // SHAPE.key_heads
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    down, across = tl.arange(0, SHAPE.key_block)[:, None], tl.arange(0, SHAPE.value_block)[None, :]
    keyed, valued = (down < SHAPE.key_size) & (position >= 0), (across < SHAPE.value_size) & (position >= 0)
    # q and k as one tensor: apart, they are so small that every thread would load all that its rows of S need.
    both = head // GROUP * SHAPE.key_size + tl.minimum(down, SHAPE.key_size - 1) + KEYS * tl.arange(0, 2)[None, :]
    v_channels = 2 * KEYS + head * SHAPE.value_size + tl.minimum(across, SHAPE.value_size - 1)
    qk = _convolved(token, earlier, position, ring, weight, both, keyed, SHAPE, True)
    v = _convolved(token, earlier, position, ring, weight, v_channels, valued, SHAPE, True)
    line = ring + position % SHAPE.lines * SHAPE.channels
    tl.store(line + both, tl.load(token + both), keyed & (head % GROUP == 0))
    tl.store(line + v_channels, tl.load(token + v_channels), valued)

    q, k = tl.split(qk * tl.rsqrt(tl.sum(qk * qk, 0, keep_dims=True) + 1e-6))
    q, k = q[:, None] * SHAPE.key_size**-0.5, k[:, None]
    strength, log_decay = _gates(token, head, position >= 0, log_rate, bias, SHAPE)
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
    result = _gated_norm(tl.sum(state * q, 0, keep_dims=True), z, own, SHAPE)
    tl.store(out + (token * SHAPE.value_heads + head) * SHAPE.value_size + across, result, across < SHAPE.value_size)


@triton.jit
def step_delta(
    x: tl.tensor,
    weight: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """One-token rows, from the convolution to the gated norm. A program keeps one head's whole state in registers."""
    head, row = tl.program_id(0), tl.program_id(1)
    position, slot = tl.load(positions + row), states + tl.load(seats + row).to(tl.int64) * SHAPE.slot
    down, across = tl.arange(0, SHAPE.key_block)[:, None], tl.arange(0, SHAPE.value_block)[None, :]
    held = (down < SHAPE.key_size) & (across < SHAPE.value_size) & (position >= 0)
    places = slot + (head * SHAPE.key_size + down) * SHAPE.value_size + across
    state = tl.load(places, held & (position > 0), 0)
    state, q, _, _, _ = _advance(
        state, x + row * SHAPE.width, 0, position, head, slot + SHAPE.ring, weight, log_rate, bias, SHAPE
    )
    tl.store(places, state, held)
    _store_result(state, q, x, gains, out, row, head, SHAPE)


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
            state, x + token * SHAPE.width, earlier, position, head, slot + SHAPE.ring, weight, log_rate, bias, SHAPE
        )
        if earlier == 0:
            tl.store(places, state, keyed & valued & ((start >= 0) | (taken > 0)))
        elif position >= 0:
            own = notes + (earlier - 1) * NOTE
            tl.store(own + down, k, keyed)
            tl.store(own + SHAPE.key_size + across, update, valued)
            tl.store(own + NOTE - 1, decay)
        _store_result(state, q, x, gains, out, token, head, SHAPE)


@triton.jit(do_not_specialize=["first_row", "rows"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    starts: tl.tensor,
    mixed: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    KEYED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """TOKENS tokens of one head of q and k, or else of v, into mixed [tokens, channels]. q and k are scaled."""
    SIZE: tl.constexpr = SHAPE.key_size if KEYED else SHAPE.value_size
    FIRST: tl.constexpr = 0 if KEYED else 2 * SHAPE.key_heads * SHAPE.key_size
    head = tl.program_id(1)
    row, block = find_block(starts, first_row, rows, tl.program_id(0), 1, TOKENS)
    start = tl.load(starts + row)
    length = tl.load(starts + row + 1) - start
    if block * TOKENS < length:
        earlier = block * TOKENS + tl.arange(0, TOKENS)[:, None]
        columns = tl.arange(0, SHAPE.key_block if KEYED else SHAPE.value_block)[None, :]
        channels = FIRST + head * SIZE + (columns if columns.shape[1] == SIZE else tl.minimum(columns, SIZE - 1))
        tokens, real = x + (start + earlier) * SHAPE.width, (earlier < length) & (columns < SIZE)
        if block * TOKENS < SHAPE.taps:
            ring = states + tl.load(seats + row).to(tl.int64) * SHAPE.slot + SHAPE.ring
            result = _convolved(
                tokens, earlier, tl.load(positions + start) + earlier, ring, weight, channels, real, SHAPE, True
            )
        else:
            result = _convolved(tokens, earlier, None, None, weight, channels, real, SHAPE, False)
        if KEYED:
            squares = tl.sum(result * result, 1, keep_dims=True) + 1e-6
            result *= tl.rsqrt(squares * tl.where(head < SHAPE.key_heads, SIZE, 1))
        tl.store(mixed + (start + earlier) * SHAPE.channels + channels, result, real)


@triton.jit(do_not_specialize=["first_row"])
def remember_inputs(
    x: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    starts: tl.tensor,
    first_row: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """After `convolve`: puts each longer row's last inputs in its ring."""
    row, channels = first_row + tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, last = tl.load(starts + row), tl.load(starts + row + 1) - 1
    ring = states + tl.load(seats + row).to(tl.int64) * SHAPE.slot + SHAPE.ring
    for back in tl.static_range(SHAPE.taps - 1):
        real, line = (
            (channels < SHAPE.channels) & (last - back >= start),
            (tl.load(positions + last) - back) % SHAPE.lines,
        )
        tl.store(
            ring + line * SHAPE.channels + channels, tl.load(x + (last - back) * SHAPE.width + channels, real), real
        )


@triton.jit
def _tile(base: tl.tensor, index: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + index[:, None] + columns, real[:, None] & (columns < SIZE), 0)


@triton.jit
def _store_tile(base: tl.tensor, index: tl.tensor, real: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + index[:, None] + columns, values, real[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize=["first_row", "rows"])
def solve_chunks(
    x: tl.tensor,
    mixed: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    decays: tl.tensor,
    recalls: tl.tensor,
    updates: tl.tensor,
    overlaps: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One chunk of one value head. Per token and head: g, the two halves of the update, and q·k within the chunk."""
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    dtype: tl.constexpr = mixed.dtype.element_ty
    head = tl.program_id(1)
    row, chunk = find_block(starts, first_row, rows, tl.program_id(0), 1, TOKENS)
    first, end = tl.load(starts + row) + chunk * TOKENS, tl.load(starts + row + 1)
    if first < end:
        order = tl.arange(0, TOKENS)
        tokens, i, j = first + order, order[:, None], order[None, :]
        real, index = tokens < end, tokens * SHAPE.value_heads + head
        strength, log_decay = _gates(x + tokens * SHAPE.width, head, real, log_rate, bias, SHAPE)
        g = tl.cumsum(log_decay, 0)
        tl.store(decays + index, g, real)
        between = tl.exp(tl.where(i >= j, g[:, None] - g[None, :], -float("inf")))
        own = tokens * SHAPE.channels + head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
        q, k = (
            _tile(mixed, own, real, SHAPE.key_size, SHAPE.key_block),
            _tile(mixed + KEYS, own, real, SHAPE.key_size, SHAPE.key_block),
        )
        _store_tile(overlaps, index * TOKENS, real, _dot(q, tl.trans(k), dtype) * between, TOKENS)
        lower = tl.where(i > j, _dot(k, tl.trans(k), dtype) * between * strength[:, None], 0)

        # Inverts blocks of doubling size. A series of powers of A would be as short, but overflows for equal keys.
        # The entries are at most 1, so fp16's longer fraction serves better than bf16's range.
        fine: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
        inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0))
        size = 2
        while size < TOKENS:
            corners = tl.where((i ^ j >= size) & (i ^ j < 2 * size), lower, 0)
            inverse -= _dot(_dot(inverse, corners, fine), inverse, fine)
            size *= 2
        inverse *= strength[None, :]
        _store_tile(recalls, index * SHAPE.key_size, real, _dot(inverse * tl.exp(g)[None, :], k, dtype), SHAPE.key_size)
        v = _tile(
            mixed + 2 * KEYS + head * SHAPE.value_size,
            tokens * SHAPE.channels,
            real,
            SHAPE.value_size,
            SHAPE.value_block,
        )
        _store_tile(updates, index * SHAPE.value_size, real, _dot(inverse, v, dtype), SHAPE.value_size)


@triton.jit(do_not_specialize=["first_row"])
def scan_chunks(
    mixed: tl.tensor,
    decays: tl.tensor,
    recalls: tl.tensor,
    updates: tl.tensor,
    overlaps: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    starts: tl.tensor,
    results: tl.tensor,
    first_row: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries COLUMNS columns of one head's S through a row. Columns are independent, which is all that is parallel."""
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, row = tl.program_id(1), first_row + tl.program_id(2)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    down, across = tl.arange(0, SHAPE.key_block)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = (
        states
        + tl.load(seats + row).to(tl.int64) * SHAPE.slot
        + (head * SHAPE.key_size + down) * SHAPE.value_size
        + across
    )
    held = (down < SHAPE.key_size) & (across < SHAPE.value_size)
    state = tl.load(places, held & (tl.load(positions + start) > 0), 0)
    for first in range(start, end, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        real, index = tokens < end, tokens * SHAPE.value_heads + head
        outputs, inside = index[:, None] * SHAPE.value_size + across, real[:, None] & (across < SHAPE.value_size)
        own = tokens * SHAPE.channels + head // (SHAPE.value_heads // SHAPE.key_heads) * SHAPE.key_size
        last = tl.load(decays + (tl.minimum(first + TOKENS, end) - 1) * SHAPE.value_heads + head)
        g = tl.load(decays + index, real, 0)[:, None]
        recalled = _dot(_tile(recalls, index * SHAPE.key_size, real, SHAPE.key_size, SHAPE.key_block), state, dtype)
        update = tl.load(updates + outputs, inside, 0).to(tl.float32) - recalled
        result = _dot(_tile(mixed, own, real, SHAPE.key_size, SHAPE.key_block), state, dtype) * tl.exp(g)
        result += _dot(_tile(overlaps, index * TOKENS, real, TOKENS, TOKENS), update, dtype)
        tl.store(results + outputs, result, inside)
        k = _tile(mixed + KEYS, own, real, SHAPE.key_size, SHAPE.key_block)
        state = state * tl.exp(last) + _dot(tl.trans(k), update * tl.exp(last - g), dtype)
    tl.store(places, state, held)


@triton.jit(do_not_specialize=["first_token"])
def gated_norm(
    results: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    SHAPE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    token, heads = first_token + tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    index, real, columns = (
        (token * SHAPE.value_heads + heads) * SHAPE.value_size,
        heads < SHAPE.value_heads,
        tl.arange(0, SHAPE.value_block)[None, :],
    )
    z = _tile(
        x + token * SHAPE.width + SHAPE.channels, heads * SHAPE.value_size, real, SHAPE.value_size, SHAPE.value_block
    )
    own = _tile(results, index, real, SHAPE.value_size, SHAPE.value_block).to(tl.float32)
    _store_tile(
        out,
        index,
        real,
        _gated_norm(own, z, tl.load(gains + columns, columns < SHAPE.value_size, 0), SHAPE),
        SHAPE.value_size,
    )
