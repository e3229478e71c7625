"""The kernels of the n-gram embedding. A ring is [slots, RING_SIZE, size], indexed by a token's position."""

import triton
import triton.language as tl

from engine_kernels.triton_casts import widen_fp8_by_bits


@triton.jit
def _locate(
    token: tl.tensor, cu_seqlens_q: tl.tensor, req_indices: tl.tensor, num_rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A token's request, in int64, and how many of its row's tokens come before it and after it."""
    ended = tl.zeros((256,), tl.int32)
    for first in range(1, num_rows, 256):
        rows = first + tl.arange(0, 256)
        ended += (tl.load(cu_seqlens_q + rows, rows < num_rows, token + 1) <= token).to(tl.int32)
    row = tl.sum(ended)
    before = token - tl.load(cu_seqlens_q + row)
    after = tl.load(cu_seqlens_q + row + 1) - 1 - token
    return tl.load(req_indices + row).to(tl.int64), before, after


@triton.jit(do_not_specialize=["num_rows"])
def remember(
    entries: tl.tensor,
    rings: tl.tensor,
    positions: tl.tensor,
    cu_seqlens_q: tl.tensor,
    req_indices: tl.tensor,
    num_rows: tl.tensor,
    RING_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each row's last entries, from [tokens, SIZE], to its ring. The grid is (tokens, blocks of an entry)."""
    token = tl.program_id(0)
    position = tl.load(positions + token)
    request, _, after = _locate(token, cu_seqlens_q, req_indices, num_rows)
    if (position >= 0) & (after < RING_SIZE):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        entry = tl.load(entries + token * SIZE + columns, columns < SIZE)
        tl.store(rings + (request * RING_SIZE + position % RING_SIZE) * SIZE + columns, entry, columns < SIZE)


@triton.jit(do_not_specialize=["num_rows"])
def look_up_ngrams(
    token_ids: tl.tensor,
    rings: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    directory: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    cu_seqlens_q: tl.tensor,
    req_indices: tl.tensor,
    num_rows: tl.tensor,
    ORDER: tl.constexpr,
    HEADS_PER_ORDER: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BOUNDARY: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Hashes a token, and gathers its rows from the host table that `directory` describes. The grid is (tokens,).

    All of a token's rows are one load, so that it waits for the bus once. The table is FP8 unless `scale` is None.
    """
    HEADS: tl.constexpr = (ORDER - 1) * HEADS_PER_ORDER
    dtype: tl.constexpr = out.dtype.element_ty
    stored: tl.constexpr = dtype if scale is None else tl.uint8
    ROW_BYTES: tl.constexpr = HEAD_SIZE * stored.primitive_bitwidth // 8
    token = tl.program_id(0)
    position = tl.load(positions + token)
    request, before, _ = _locate(token, cu_seqlens_q, req_indices, num_rows)
    heads = tl.arange(0, BLOCK_HEADS)
    hashes = tl.zeros((BLOCK_HEADS,), tl.int64) + tl.load(token_ids + token).to(tl.int64) * tl.load(multipliers)
    cut = position < 0
    for back in tl.static_range(1, ORDER):
        cut |= position < back
        in_step = tl.load(token_ids + token - back, (before >= back) & ~cut, BOUNDARY)
        entry = rings + request * RING_SIZE + (position + RING_SIZE - back) % RING_SIZE
        earlier = tl.load(entry, (before < back) & ~cut, in_step)
        cut |= earlier == BOUNDARY
        mixed = hashes ^ (earlier.to(tl.int64) * tl.load(multipliers + back))
        hashes = tl.where(heads >= (back - 1) * HEADS_PER_ORDER, mixed, hashes)
    size = tl.load(sizes + heads, heads < HEADS, 1)
    rows = hashes % size
    rows = tl.where(rows < 0, rows + size, rows) + tl.load(offsets + heads, heads < HEADS, 0) - tl.load(directory)
    held = (heads < HEADS) & (rows >= 0) & (rows < tl.load(directory + 1)) & (position >= 0)
    chunk_rows = tl.load(directory + 2)
    addresses = tl.load(directory + 3 + rows // chunk_rows, held, 0) + rows % chunk_rows * ROW_BYTES
    starts = addresses.to(tl.pointer_type(stored))
    if ROW_BYTES % 16 == 0:
        starts = tl.multiple_of(starts, 16)
    columns = tl.arange(0, BLOCK_D)[None, :]
    values = tl.load(starts[:, None] + columns, held[:, None] & (columns < HEAD_SIZE), 0)
    if scale is not None:
        values = widen_fp8_by_bits(values, tl.float32, False) * tl.load(scale)
    outputs = out + (token * HEADS + heads[:, None]) * HEAD_SIZE + columns
    tl.store(outputs, values, (heads[:, None] < HEADS) & (columns < HEAD_SIZE))


@triton.jit
def gate_ngrams(
    streams: tl.tensor,
    projected: tl.tensor,
    score_weight: tl.tensor,
    norm_weight: tl.tensor,
    gates: tl.tensor,
    inputs: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A stream's gate, and the convolution's input, norm(gate × value). The grid is (tokens, streams)."""
    token = tl.program_id(0)
    stream = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN_SIZE
    channels = stream * HIDDEN_SIZE + columns
    own = projected + token * ((STREAMS + 1) * HIDDEN_SIZE)
    x = tl.load(streams + token * (STREAMS * HIDDEN_SIZE) + channels, inside, 0).to(tl.float32)
    key = tl.load(own + channels, inside, 0).to(tl.float32)
    value = tl.load(own + STREAMS * HIDDEN_SIZE + columns, inside, 0).to(tl.float32)
    weight = tl.load(norm_weight + channels, inside, 0)
    score = tl.sum(x * key * tl.load(score_weight + channels, inside, 0)) * HIDDEN_SIZE**-0.5
    score *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + EPSILON) * tl.rsqrt(tl.sum(key * key) / HIDDEN_SIZE + EPSILON)
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0)))
    tl.store(gates + token * STREAMS + stream, gate)
    gated = gate * value
    normed = gated * tl.rsqrt(tl.sum(gated * gated) / HIDDEN_SIZE + EPSILON) * weight
    tl.store(inputs + token * (STREAMS * HIDDEN_SIZE) + channels, normed, inside)


@triton.jit(do_not_specialize=["num_rows"])
def add_ngrams(
    streams: tl.tensor,
    projected: tl.tensor,
    gates: tl.tensor,
    inputs: tl.tensor,
    conv_weight: tl.tensor,
    rings: tl.tensor,
    positions: tl.tensor,
    cu_seqlens_q: tl.tensor,
    req_indices: tl.tensor,
    num_rows: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """stream += gate × value + silu(the convolution). The grid is (tokens, streams, blocks of a stream)."""
    WIDTH: tl.constexpr = STREAMS * HIDDEN_SIZE
    token = tl.program_id(0)
    stream = tl.program_id(1)
    position = tl.load(positions + token)
    request, before, _ = _locate(token, cu_seqlens_q, req_indices, num_rows)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN_SIZE
    channels = stream * HIDDEN_SIZE + columns
    acc = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        back = tap * DILATION
        present = inside & (position >= back)
        earlier = tl.load(inputs + (token - back) * WIDTH + channels, present & (before >= back), 0).to(tl.float32)
        if tap > 0:
            entry = rings + (request * RING_SIZE + (position + RING_SIZE - back) % RING_SIZE) * WIDTH
            earlier += tl.load(entry + channels, present & (before < back), 0).to(tl.float32)
        acc += earlier * tl.load(conv_weight + (TAPS - 1 - tap) * WIDTH + channels, inside, 0)
    value = tl.load(projected + token * (WIDTH + HIDDEN_SIZE) + WIDTH + columns, inside, 0).to(tl.float32)
    x = tl.load(streams + token * WIDTH + channels, inside, 0).to(tl.float32)
    x += tl.load(gates + token * STREAMS + stream) * value + acc * tl.sigmoid(acc)
    tl.debug_barrier()  # in a short row, several waves load the same element, and all must do so before it changes
    tl.store(streams + token * WIDTH + channels, x, inside)
