"""Dense layers' products. x is [tokens, inputs] and out [tokens, OUTPUTS]."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import emit, gate
from engine_kernels.gemm.triton_gemv import row_sums
from engine_kernels.gemm.triton_order import by_die
from engine_kernels.gemm.triton_tile import tile_sums
from engine_kernels.gemm.triton_weights import weight_rows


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
    DEALT: tl.constexpr,
) -> None:
    """Up to TOKENS tokens. Many small programs each read a few whole rows, which keeps the memory system full."""
    EACH: tl.constexpr = ROWS // 2 if GATED else ROWS
    rows, tokens = weight_rows(tl.program_id(0), OUTPUTS, GATED, ROWS), tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * EACH + tl.arange(0, EACH)[None, :]
    places, real = out + tokens[:, None] * OUTPUTS + outputs, (tokens[:, None] < count) & (outputs < OUTPUTS)
    held = tl.load(places, real, 0).to(tl.float32) if RESIDUAL else 0.0  # now, so that the wait for it is hidden
    if TOKENS > 1:
        tokens = tl.minimum(tokens, count - 1)
    result = row_sums(x, tokens, norm, values, scales, zeros, groups, rows, EPSILON, PACKING, COLUMNS, STAGES, DEALT)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (TOKENS, EACH, 2)))
        final = gate(gates, ups)
    else:
        final = result
    tl.store(places, final + held if RESIDUAL else final, real)


@triton.jit
def _sum_slices(products: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """From every slice of a token times every slice of a row, to the sums of those that belong together."""
    own = tl.arange(0, products.shape[0])[:, None] % SLICES == tl.arange(0, products.shape[1])[None, :] % SLICES
    SHAPE: tl.constexpr = (products.shape[0] // SLICES, SLICES, products.shape[1] // SLICES, SLICES)
    return tl.sum(tl.sum(tl.reshape(tl.where(own, products, 0), SHAPE), 3), 1)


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
    SLICES: tl.constexpr,
    DIES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`count` tokens. With SPLITS > 1, out holds `finish_product`'s parts.

    A small batch has too few tiles to occupy a card, so the inputs are split among programs as well. A batch that
    leaves most of a tile spare has a cheaper way: each row of x and of the weight counts as SLICES shorter rows, which
    is what PACKING then describes. The dot does no more work, and a program has all the parts of its sums.
    """
    OWN_TOKENS: tl.constexpr = TOKENS // SLICES
    OWN_ROWS: tl.constexpr = ROWS // SLICES
    EVEN: tl.constexpr = PACKING.inputs % (DEPTH * SPLITS) == 0
    SPAN: tl.constexpr = (PACKING.inputs + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    ROW_TILES: tl.constexpr = (OUTPUTS * (1 + GATED) + OWN_ROWS - 1) // OWN_ROWS
    # Programs that run together cover a compact patch of the result, and so share their reads.
    program, split = by_die(tl.program_id(0), tl.num_programs(0), DIES), tl.program_id(1)
    token_tiles = tl.cdiv(count, OWN_TOKENS)
    token_tile, row_tile = tl.swizzle2d(program // ROW_TILES, program % ROW_TILES, token_tiles, ROW_TILES, 8)
    rows = weight_rows(row_tile, OUTPUTS, GATED, OWN_ROWS, SLICES) * SLICES + tl.arange(0, ROWS) % SLICES
    lines = token_tile * TOKENS + tl.arange(0, TOKENS)
    result = tile_sums(
        x,
        x_scales,
        tl.minimum(lines, count * SLICES - 1),
        lines < count * SLICES,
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
    if SLICES > 1:
        result = _sum_slices(result, SLICES)
    if bias is not None and SPLITS == 1:
        result += tl.load(bias + weight_rows(row_tile, OUTPUTS, GATED, OWN_ROWS)).to(tl.float32)[None, :]
    if GATED:
        result, ups = tl.split(tl.reshape(result, (OWN_TOKENS, OWN_ROWS // 2, 2)))
    tokens = token_tile * OWN_TOKENS + tl.arange(0, OWN_TOKENS)
    outputs = row_tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    real = (tokens[:, None] < count) & (outputs < OUTPUTS)
    if SPLITS > 1:
        parts = out + (tokens[:, None] * SPLITS + split) * (OUTPUTS * (1 + GATED)) + outputs
        tl.store(parts, result, real)
        if GATED:
            tl.store(parts + OUTPUTS, ups, real)
    else:
        emit(out + tokens[:, None] * OUTPUTS + outputs, gate(result, ups) if GATED else result, real, RESIDUAL)
