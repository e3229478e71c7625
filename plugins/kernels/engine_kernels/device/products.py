"""Matrix products against a row-major weight of [weight rows, INPUTS].

A gated weight has its gate rows first and its up rows second. A tile takes them in turns, so that each pair
meets in one program.
"""

import triton
import triton.language as tl

from engine_kernels.device.rows import emit, gate


@triton.jit
def _weight_rows(tile: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's rows. Those past the end repeat the last, which spares the loop a mask."""
    index = tile * ROWS + tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(index, OUTPUTS - 1)
    return rows


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0)


@triton.jit
def matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One token: x is [INPUTS] and out [OUTPUTS].

    Only the weight's bytes count, so there are many small programs that each read a few whole rows, and no
    matrix instructions. Every program sees all of x, which makes the norm free: it is a factor at the end.
    """
    EVEN: tl.constexpr = INPUTS % COLUMNS == 0
    rows = _weight_rows(tl.program_id(0), OUTPUTS, GATED, ROWS)
    starts = weight + rows.to(tl.int64)[:, None] * INPUTS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = columns < INPUTS
        tile = _load(starts + columns, inside, EVEN)
        values = _load(x + columns, inside, EVEN).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= _load(norm + columns, inside, EVEN)
        sums += tile.to(tl.float32) * values
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + EPSILON)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = gate(gates, ups)
    outputs = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    emit(out + outputs, result, outputs < OUTPUTS, RESIDUAL)


@triton.jit(do_not_specialize=["count"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x is [count, INPUTS] and out [count, OUTPUTS]; with SPLITS > 1, out holds `finish_product`'s parts.

    A small batch has too few tiles to occupy a card, so the inputs are split among programs as well. The
    weight is the dot's left side: matrix instructions are narrow only on the right, where the tokens go.
    """
    EVEN: tl.constexpr = INPUTS % (DEPTH * SPLITS) == 0
    SPAN: tl.constexpr = (INPUTS + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    ROW_TILES: tl.constexpr = (OUTPUTS * (1 + GATED) + ROWS - 1) // ROWS
    # Programs that run together cover a compact patch of the result, and so share their reads.
    program, split = tl.program_id(0), tl.program_id(1)
    token_tile, row_tile = tl.swizzle2d(program // ROW_TILES, program % ROW_TILES, tl.cdiv(count, TOKENS), ROW_TILES, 8)
    rows = _weight_rows(row_tile, OUTPUTS, GATED, ROWS)
    tokens = token_tile * TOKENS + tl.arange(0, TOKENS)
    columns = split * SPAN + tl.arange(0, DEPTH)
    weights = weight + rows.to(tl.int64)[:, None] * INPUTS + columns[None, :]
    inputs = x + tl.minimum(tokens, count - 1)[None, :] * INPUTS + columns[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for done in range(0, SPAN, DEPTH):
        inside = columns < INPUTS - done
        tile = _load(weights + done, inside[None, :], EVEN)
        sums = tl.dot(tile, _load(inputs + done, inside[:, None], EVEN), sums, input_precision="ieee")

    result = tl.trans(sums)
    if bias is not None and SPLITS == 1:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        result, ups = tl.split(tl.reshape(result, (TOKENS, ROWS // 2, 2)))
    outputs = row_tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    real = (tokens[:, None] < count) & (outputs < OUTPUTS)
    if SPLITS > 1:
        parts = out + (tokens[:, None] * SPLITS + split) * (OUTPUTS * (1 + GATED)) + outputs
        tl.store(parts, result, real)
        if GATED:
            tl.store(parts + OUTPUTS, ups, real)
    else:
        emit(out + tokens[:, None] * OUTPUTS + outputs, gate(result, ups) if GATED else result, real, RESIDUAL)
