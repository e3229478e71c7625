"""Dense layers' products. x is [tokens, inputs] and out [tokens, OUTPUTS]."""

import triton
import triton.language as tl

from engine_kernels.device.rows import emit, gate
from engine_kernels.device.sums import row_sums, tile_sums, weight_rows


@triton.jit
def matvec(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One token. Many small programs each read a few whole rows, which keeps the memory system full."""
    rows = weight_rows(tl.program_id(0), OUTPUTS, GATED, ROWS)
    result = row_sums(x, norm, values, scales, zeros, groups, rows, EPSILON, PACKING, COLUMNS)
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
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`count` tokens. With SPLITS > 1, out holds `finish_product`'s parts.

    A small batch has too few tiles to occupy a card, so the inputs are split among programs as well.
    """
    EVEN: tl.constexpr = PACKING.inputs % (DEPTH * SPLITS) == 0
    SPAN: tl.constexpr = (PACKING.inputs + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    ROW_TILES: tl.constexpr = (OUTPUTS * (1 + GATED) + ROWS - 1) // ROWS
    # Programs that run together cover a compact patch of the result, and so share their reads.
    program, split = tl.program_id(0), tl.program_id(1)
    token_tile, row_tile = tl.swizzle2d(program // ROW_TILES, program % ROW_TILES, tl.cdiv(count, TOKENS), ROW_TILES, 8)
    rows = weight_rows(row_tile, OUTPUTS, GATED, ROWS)
    tokens = token_tile * TOKENS + tl.arange(0, TOKENS)
    result = tile_sums(
        x,
        x_scales,
        tl.minimum(tokens, count - 1),
        values,
        scales,
        zeros,
        groups,
        rows,
        split * SPAN,
        PACKING,
        SPAN,
        DEPTH,
        EVEN,
    )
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
