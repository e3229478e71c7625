"""The gated delta rule for longer rows.

Those go in chunks. With g the running sum of log decays in a chunk, and A[i, j] = β[i] k[i]·k[j] exp(g[i] - g[j])
below the diagonal, the updates of all its tokens are (I + A)⁻¹ β (v - exp(g) k S). `solve_chunks` does the part
that needs no S, for all chunks at once; `scan_chunks` then carries S through them.
"""

import triton
import triton.language as tl

from engine_kernels.attention.triton_softmax import find_block
from engine_kernels.gdn.triton_common import convolved, head_gates, normed_and_gated


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), input_precision="ieee")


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
            result = convolved(
                tokens, earlier, tl.load(positions + start) + earlier, ring, weight, channels, real, SHAPE, True
            )
        else:
            result = convolved(tokens, earlier, None, None, weight, channels, real, SHAPE, False)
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
        strength, log_decay = head_gates(x + tokens * SHAPE.width, head, real, log_rate, bias, SHAPE)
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


@triton.jit
def gated_norm(
    results: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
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
        normed_and_gated(own, z, tl.load(gains + columns, columns < SHAPE.value_size, 0), SHAPE),
        SHAPE.value_size,
    )
