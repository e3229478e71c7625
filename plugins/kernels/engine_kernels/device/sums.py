"""The two inner loops that every product shares, dense or by expert, in any weight format.

A weight is row-major, and experts are further rows. A gated weight has its gate rows first and its up rows
second; a tile takes them in turns, so that each pair meets in one program.
"""

import triton
import triton.language as tl

from engine_kernels.device.formats import decode, load_inside, load_scales, load_stored, scale_places


@triton.jit
def weight_rows(tile: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's rows. Those past the end repeat the last, which spares the loop a mask."""
    index = tile * ROWS + tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(index, OUTPUTS - 1)
    return rows


@triton.jit
def row_sums(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[rows]: one token's product.

    Only the weight's bytes count, so there are no matrix instructions. The program sees all of x, which makes
    the norm free: it is a factor at the end. A scale is applied once to the run of columns that a thread holds.
    """
    ROWS: tl.constexpr = rows.shape[0]
    EVEN: tl.constexpr = PACKING.inputs % COLUMNS == 0
    RUN: tl.constexpr = 1 if scales is None else min(PACKING.unit, 16 * PACKING.inputs // PACKING.row_length)
    starts = values + rows.to(tl.int64)[:, None] * PACKING.row_length
    sums = tl.zeros((ROWS, COLUMNS // RUN), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, PACKING.inputs, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = columns < PACKING.inputs
        tile = decode(load_stored(starts, first, PACKING, COLUMNS, EVEN), PACKING).to(tl.float32)
        inputs = load_inside(x + columns, inside, EVEN).to(tl.float32)
        if norm is not None:
            squares += inputs * inputs
            inputs *= load_inside(norm + columns, inside, EVEN)
        if scales is None:
            sums += tile * inputs
        else:
            places = scale_places(rows, groups, first, PACKING, COLUMNS, RUN)
            runs = tl.sum(tl.reshape(tile * inputs, (ROWS, COLUMNS // RUN, RUN)), 2)
            if zeros is not None:
                runs -= (tl.load(zeros + places).to(tl.float32) - 8) * tl.sum(
                    tl.reshape(inputs, (1, COLUMNS // RUN, RUN)), 2
                )
            sums += runs * load_scales(scales + places, PACKING)
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / PACKING.inputs + EPSILON)
    return result


@triton.jit
def tile_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    PACKING: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]: the product over SPAN columns from `start`.

    The weight is the dot's left side: matrix instructions are narrow only on the right, where the tokens go.
    """
    ROWS: tl.constexpr = rows.shape[0]
    RUN: tl.constexpr = min(PACKING.unit, DEPTH)
    dtype: tl.constexpr = x.dtype.element_ty
    starts = values + rows.to(tl.int64)[:, None] * PACKING.row_length
    sums = tl.zeros((ROWS, tokens.shape[0]), tl.float32)
    for done in range(0, SPAN, DEPTH):
        first = tl.multiple_of(start + done, DEPTH)
        columns = first + tl.arange(0, DEPTH)[:, None]
        stored = load_stored(starts, first, PACKING, DEPTH, EVEN)
        inputs = load_inside(x + tokens[None, :] * PACKING.inputs + columns, columns < PACKING.inputs, EVEN)
        if scales is None:
            sums = tl.dot(stored, inputs, sums, input_precision="ieee")
        elif PACKING.fp8_inputs:
            own = tl.load(scales + rows // PACKING.block_rows * PACKING.groups + first // PACKING.group)
            theirs = tl.load(x_scales + tokens * (PACKING.inputs // DEPTH) + first // DEPTH)
            sums += tl.dot(stored, inputs) * own[:, None] * theirs[None, :]
        elif PACKING.scaled_dot:
            own = tl.load(scales + scale_places(rows, groups, first, PACKING, DEPTH, RUN))
            sums = tl.dot_scaled(stored, own, "e2m1", inputs, None, "fp16" if dtype == tl.float16 else "bf16", sums)
        else:
            places = scale_places(rows, groups, first, PACKING, DEPTH, RUN)
            tile = tl.reshape(decode(stored, PACKING), (ROWS, DEPTH // RUN, RUN))
            if zeros is not None:
                tile -= (tl.load(zeros + places).to(tl.float16) - 8)[:, :, None]
            tile = tile.to(tl.float32) * load_scales(scales + places, PACKING)[:, :, None]
            sums = tl.dot(tl.reshape(tile.to(dtype), (ROWS, DEPTH)), inputs, sums, input_precision="ieee")
    return tl.trans(sums)
