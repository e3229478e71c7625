"""Dense layers' products. x is [tokens, inputs] and out [tokens, OUTPUTS]."""

import triton
import triton.language as tl

from engine_kernels.device.order import by_die
from engine_kernels.device.row_sums import row_sums
from engine_kernels.device.rows import emit, gate
from engine_kernels.device.tile_sums import tile_sums
from engine_kernels.device.weights import weight_rows


@triton.jit(do_not_specialize=["count"])
def matvec(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Up to TOKENS tokens. Many small programs each read a few whole rows, which keeps the memory system full."""
    EACH: tl.constexpr = ROWS // 2 if GATED else ROWS
    rows, tokens = weight_rows(tl.program_id(0), OUTPUTS, GATED, ROWS), tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * EACH + tl.arange(0, EACH)[None, :]
    places, real = out + tokens[:, None] * OUTPUTS + outputs, (tokens[:, None] < count) & (outputs < OUTPUTS)
    held = tl.load(places, real, 0).to(tl.float32) if RESIDUAL else 0.0  # now, so that the wait for it is hidden
    if TOKENS > 1:
        tokens = tl.minimum(tokens, count - 1)
    result = row_sums(x, tokens, norm, values, scales, zeros, groups, rows, EPSILON, PACKING, COLUMNS, STAGES)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (TOKENS, EACH, 2)))
        final = gate(gates, ups)
    else:
        final = result
    tl.store(places, final + held if RESIDUAL else final, real)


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
    DIES: tl.constexpr,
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
    program, split = by_die(tl.program_id(0), tl.num_programs(0), DIES), tl.program_id(1)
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
        OUTPUTS,
        GATED,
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
