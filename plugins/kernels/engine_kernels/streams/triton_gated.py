"""The kernels of gated streams. The streams and their norm are [tokens, STREAMS, HIDDEN_SIZE]."""

import triton
import triton.language as tl

from engine_kernels.triton_layouts import computed_once


@triton.jit
def add_and_norm_streams(
    streams: tl.tensor,
    update: tl.tensor,
    logits: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Adds the update and zeroes it, unless `logits` is None, and normalises each stream, unless `out` is.

    The grid is (tokens,). A program has all of a token's streams, since none may zero an update that another reads.
    """
    token = tl.program_id(0)
    rows = tl.arange(0, BLOCK_S)[:, None]
    columns = tl.arange(0, BLOCK_H)[None, :]
    inside = (rows < STREAMS) & (columns < HIDDEN_SIZE)
    in_token = rows * HIDDEN_SIZE + columns
    offsets = token * (STREAMS * HIDDEN_SIZE) + in_token
    x = tl.load(streams + offsets, inside, 0)
    if out is not None:
        weight = tl.load(norm_weight + in_token, inside, 0)
    if logits is not None:
        updates = update + token * HIDDEN_SIZE + columns
        added = tl.load(updates, columns < HIDDEN_SIZE, 0)
        own = tl.load(logits + token * (RANK + STREAMS) + RANK + rows, rows < STREAMS, 0).to(tl.float32)
        x = (x.to(tl.float32) + 2 * tl.sigmoid(own / STREAMS) * added.to(tl.float32)).to(x.dtype)
        tl.debug_barrier()  # several waves may load the same element, and all must do so before it changes
        tl.store(streams + offsets, x, inside)
        tl.store(updates, tl.zeros_like(added), columns < HIDDEN_SIZE)
    if out is not None:
        wide = x.to(tl.float32)
        rstd = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / HIDDEN_SIZE + EPSILON)
        tl.store(out + offsets, wide * rstd * weight, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def gate_streams(
    normed: tl.tensor,
    logits: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    LOGITS: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    SAME_REGISTER: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A GEMM with SiLU before it, and the gates and the mean after it, so that the gates never reach memory.

    The grid is (tiles of BLOCK_H columns, tiles of tokens). A tile has those columns of every stream.
    """
    tokens = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    real = tokens < num_tokens
    in_tile = tl.arange(0, BLOCK_S * BLOCK_H)[None, :]
    stream = in_tile // BLOCK_H
    column = tl.program_id(0) * BLOCK_H + in_tile % BLOCK_H
    channels = stream * HIDDEN_SIZE + column
    inside = (stream < STREAMS) & (column < HIDDEN_SIZE)
    acc = tl.zeros((BLOCK_T, BLOCK_S * BLOCK_H), tl.float32)
    for first in range(0, RANK, BLOCK_K):
        depth = first + tl.arange(0, BLOCK_K)
        inner = tl.load(logits + tokens * LOGITS + depth[None, :], real & (depth[None, :] < RANK), 0)
        scaled = inner.to(tl.float32) / STREAMS
        weight = tl.load(up + channels * RANK + depth[:, None], inside & (depth[:, None] < RANK), 0)
        activated = computed_once((scaled * tl.sigmoid(scaled)).to(weight.dtype), SAME_REGISTER)
        acc = FUNCTIONS.await_dot(tl.dot(activated, weight, acc, input_precision="ieee"))
    values = tl.load(normed + tokens * (STREAMS * HIDDEN_SIZE) + channels, real & inside, 0).to(tl.float32)
    mean = tl.sum(tl.reshape(tl.sigmoid(acc) * values, (BLOCK_T, BLOCK_S, BLOCK_H)), 1) / STREAMS
    columns = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    tl.store(out + tokens * HIDDEN_SIZE + columns, mean, real & (columns < HIDDEN_SIZE))
