"""The kernels of a hyper-connection. The streams are [tokens, streams, hidden_size].

The projection sums over all of a token's streams, and the read depends on it. So `mix_streams` splits the columns over
programs and leaves partial sums, as [tokens, splits, mix_block], and `read_streams` finishes them. The norm before the
projection is only a factor, so it is applied afterwards, from a sum of squares in column `mixes`.
"""

import triton
import triton.language as tl

from engine_kernels.triton_layouts import computed_once


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_split"])
def mix_streams(
    streams: tl.tensor,
    update: tl.tensor,
    gates: tl.tensor,
    projection: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    blocks_per_split: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """x = post × update + Cᵀx in place, unless `update` is None, and the partial sums, unless `projection` is.

    The grid is (splits, tiles of tokens). A program has its columns of every stream, so no other reads what it writes.
    """
    N: tl.constexpr = SHAPE.streams
    WIDTH: tl.constexpr = N * SHAPE.hidden_size
    dtype: tl.constexpr = streams.dtype.element_ty
    TERMS: tl.constexpr = 2 if dtype == tl.bfloat16 else 1
    tokens = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    real = tokens < num_tokens
    own_gates = ()
    if update is not None:
        for index in tl.static_range(N + N * N):
            own_gates += (tl.load(gates + tokens * (N + N * N) + index, real, 0),)  # type: ignore[assignment]
    outputs = tl.arange(0, TERMS * SHAPE.mix_block)[None, :]
    acc = tl.zeros((BLOCK_T, TERMS * SHAPE.mix_block), tl.float32)
    squares = tl.zeros((BLOCK_T, BLOCK_H), tl.float32)
    first_block = tl.program_id(0) * blocks_per_split
    end_block = tl.minimum(first_block + blocks_per_split, tl.cdiv(SHAPE.hidden_size, BLOCK_H))
    for block in tl.range(first_block, end_block, num_stages=1, disable_licm=True):
        columns = block * BLOCK_H + tl.arange(0, BLOCK_H)
        inside = real & (columns[None, :] < SHAPE.hidden_size)
        pointers = streams + tokens * WIDTH + columns[None, :]
        before = ()
        weights = ()
        for stream in tl.static_range(N):  # all loads come before the barriers, so that they are in flight together
            before += (tl.load(pointers + stream * SHAPE.hidden_size, inside, 0),)  # type: ignore[assignment]
            if projection is not None:
                rows = projection + (stream * SHAPE.hidden_size + columns[:, None]) * (TERMS * SHAPE.mix_block)
                weights += (tl.load(rows + outputs, columns[:, None] < SHAPE.hidden_size, 0),)  # type: ignore[assignment]
        if update is not None:
            updates = update + tokens * SHAPE.hidden_size + columns[None, :]
            added = tl.load(updates, inside, 0)
            tl.debug_barrier()  # several waves may load the same element, and all must do so before it changes
            tl.store(updates, tl.zeros_like(added), inside)
        for stream in tl.static_range(N):
            if update is None:
                x = before[stream]  # type: ignore[var-annotated]
            else:
                x = own_gates[stream] * added.to(tl.float32)
                for source in tl.static_range(N):
                    x += own_gates[N + source * N + stream] * before[source].to(tl.float32)
                x = x.to(dtype)
                tl.store(pointers + stream * SHAPE.hidden_size, x, inside)
            if projection is not None:
                squares += x.to(tl.float32) * x.to(tl.float32)
                acc = tl.dot(computed_once(x, SHAPE.same_register), weights[stream], acc, input_precision="ieee")
    if projection is not None:
        mixes = tl.arange(0, SHAPE.mix_block)[None, :]
        sums = tl.sum(tl.reshape(acc, (BLOCK_T, SHAPE.mix_block, TERMS)), 2)
        sums = tl.where(mixes == SHAPE.mixes, tl.sum(squares, 1, keep_dims=True), sums)
        tl.store(partials + (tokens * tl.num_programs(0) + tl.program_id(0)) * SHAPE.mix_block + mixes, sums, real)


@triton.jit
def _rstd(squares: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / (SHAPE.streams * SHAPE.hidden_size) + SHAPE.mix_epsilon)


@triton.jit
def _write_gates(
    partials: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    gates: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """`post` and C for some tokens, as [tokens, rows, columns]: each thread has an entry, and sums stay in a warp."""
    N: tl.constexpr = SHAPE.streams
    UNROLLED: tl.constexpr = 8  # so that their loads are in flight together
    rows = tl.arange(0, SHAPE.stream_block)[None, :, None]
    columns = tl.arange(0, SHAPE.stream_block)[None, None, :]
    in_matrix = (rows < N) & (columns < N)
    post_index = N + tl.minimum(columns, N - 1)
    matrix_index = 2 * N + tl.minimum(rows, N - 1) * N + tl.minimum(columns, N - 1)
    if tokens.shape[0] == 1:  # one token has many splits, so the first axis loads them all at once
        split = tl.arange(0, MOST_SPLITS)[:, None, None]
        own = partials + (tokens * splits + split) * SHAPE.mix_block
        squares = tl.load(own + SHAPE.mixes, split < splits, 0)
        post = tl.load(own + post_index, split < splits, 0)
        logits = tl.load(own + matrix_index, split < splits, 0)
        squares = tl.sum(squares, 0, keep_dims=True)
        post = tl.sum(post, 0, keep_dims=True)
        logits = tl.sum(logits, 0, keep_dims=True)
    else:
        squares = tl.zeros(tokens.shape, tl.float32)
        post = squares + tl.zeros(columns.shape, tl.float32)
        logits = post + tl.zeros(rows.shape, tl.float32)
        for first in range(0, splits, UNROLLED):
            for offset in tl.static_range(UNROLLED):
                own = partials + (tokens * splits + first + offset) * SHAPE.mix_block
                present = real & (first + offset < splits)
                squares += tl.load(own + SHAPE.mixes, present, 0)
                post += tl.load(own + post_index, present, 0)
                logits += tl.load(own + matrix_index, present, 0)
    rstd = _rstd(squares, SHAPE)
    own_gates = gates + tokens * (N + N * N)
    post = 2 * tl.sigmoid(post * rstd * tl.load(scale + post_index) + tl.load(base + post_index))
    tl.store(own_gates + columns, post, real & (columns < N))
    logits = logits * rstd * tl.load(scale + matrix_index) + tl.load(base + matrix_index)
    matrix = tl.where(columns < N, tl.exp(logits - tl.max(logits, 2, keep_dims=True)), 0)
    matrix = tl.where(in_matrix, matrix / tl.sum(matrix, 2, keep_dims=True) + SHAPE.epsilon, 0)
    matrix /= tl.sum(matrix, 1, keep_dims=True) + tl.where(columns < N, SHAPE.epsilon, 1.0)
    for _ in range(SHAPE.iterations - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + tl.where(rows < N, SHAPE.epsilon, 1.0)
        matrix /= tl.sum(matrix, 1, keep_dims=True) + tl.where(columns < N, SHAPE.epsilon, 1.0)
    tl.store(own_gates + N + rows * N + columns, matrix, real & in_matrix)


@triton.jit(do_not_specialize=["num_tokens", "splits"])
def read_streams(
    streams: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm_weight: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """out = norm(Σ pre × x), or the mean without `partials`, with a program for each token.

    Unless `gates` is None, further programs make the new gates of BLOCK_T tokens each. Sinkhorn's iteration is one long
    chain, and so runs beside the read and not before it.
    """
    token = tl.program_id(0)
    if token < num_tokens:
        columns = tl.arange(0, BLOCK)
        inside = columns < SHAPE.hidden_size
        rows = ()
        for stream in tl.static_range(SHAPE.streams):  # before the sums, whose barriers no load is moved across
            offset = (token * SHAPE.streams + stream) * SHAPE.hidden_size
            rows += (tl.load(streams + offset + columns, inside, 0),)  # type: ignore[assignment]
        if norm_weight is not None:
            weight = tl.load(norm_weight + columns, inside, 0)
        if partials is not None:
            split = tl.arange(0, MOST_SPLITS)
            own = partials + (token * splits + split) * SHAPE.mix_block
            rstd = _rstd(tl.sum(tl.load(own + SHAPE.mixes, split < splits, 0)), SHAPE)
        total = tl.zeros((BLOCK,), tl.float32)
        for stream in tl.static_range(SHAPE.streams):
            if partials is None:
                pre = 1 / SHAPE.streams
            else:
                mix = tl.sum(tl.load(own + stream, split < splits, 0)) * rstd
                pre = tl.sigmoid(mix * tl.load(scale + stream) + tl.load(base + stream)) + SHAPE.epsilon
            total += pre * rows[stream].to(tl.float32)
        if norm_weight is not None:
            total *= tl.rsqrt(tl.sum(total * total) / SHAPE.hidden_size + EPSILON) * weight
        tl.store(out + token * SHAPE.hidden_size + columns, total, inside)
    elif gates is not None:
        tokens = (token - num_tokens) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
        _write_gates(partials, scale, base, gates, tokens, tokens < num_tokens, splits, SHAPE, MOST_SPLITS)
