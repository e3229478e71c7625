"""The inner loop of a product of few tokens, dense or by expert, in any weight format.

Only the weight's bytes count, so there are no matrix instructions: a thread loads 128 bits of each row, and multiplies
them by its own columns of x. What limits a quantized weight is the instructions spent on each code, so whatever can be
is done to x, which all the rows share, or to the sum of a run of columns with one scale.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_weights import (
    INT4_BASE,
    INT4_BASES,
    MXFP4_FACTOR,
    code_pairs,
    from_pairs,
    in_turns,
    load_scales,
    load_stored,
    load_zeros,
    opaque_one,
    scale_places,
)
from engine_kernels.triton_casts import load_inside, tiny_fp8, widen_fp8

# Codes that are only masked or moved are tiny numbers. x grows by this power of two, to keep the products normal.
_GROWTH = tl.constexpr(90)


@triton.jit
def _runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // RUN, RUN))


@triton.jit
def _single_products(stored: tl.tensor, inputs: tl.tensor, PACKING: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Sums of RUN products in fp32, less the factor that `_restored` applies."""
    if PACKING.kind == "int4":
        # In place, the k-th code of a half is a subnormal number: the code × 16ᵏ × 2⁻¹⁴⁹.
        low, high, mask = stored, stored.to(tl.uint32) >> 16, 0xF * opaque_one()
        evens = in_turns(low & mask, low & mask << 4, low & mask << 8, low & mask << 12)
        odds = in_turns(high & mask, high & mask << 4, high & mask << 8, high & mask << 12).to(tl.int32)
        tile = tl.interleave(evens, odds).to(tl.float32, bitcast=True)
        powers = 127 + _GROWTH - tl.arange(0, inputs.shape[2]) % 8 // 2 * 4
        inputs *= (powers << 23).to(tl.float32, bitcast=True)[None, None, :]
    elif PACKING.kind == "mxfp4":
        tile = from_pairs(code_pairs(stored, PACKING)).to(tl.float32)
    elif PACKING.kind == "fp8" and not PACKING.native:
        tile = tiny_fp8(stored)
        inputs *= 2.0**_GROWTH
    else:
        tile = stored.to(tl.float32)
    return tl.sum(_runs(tile * inputs, RUN), 3)


@triton.jit
def _restored(sums: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.kind == "int4":
        return sums * 2.0 ** (149 - _GROWTH)
    elif PACKING.kind == "mxfp4":
        return sums * MXFP4_FACTOR
    elif PACKING.kind == "fp8" and not PACKING.native:
        return sums * 2.0 ** ((119 if PACKING.fnuz else 120) - _GROWTH)
    else:
        return sums


@triton.jit
def _to_pairs(values: tl.tensor) -> tl.tensor:
    low, high = tl.split(_runs(values.to(tl.float16).to(tl.uint16, bitcast=True), 2))
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.jit
def _chain(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the dot products of the fp16 pairs to `sums`, neighbouring pairs to the same one."""
    if left.shape[2] == sums.shape[2]:
        text: tl.constexpr = "v_dot2_f32_f16 $0, $1, $2, $3"
        return tl.inline_asm_elementwise(text, "=v,v,v,v", [left, right, sums], tl.float32, True, 1)
    else:
        left_evens, left_odds = tl.split(_runs(left, 2))
        right_evens, right_odds = tl.split(_runs(right, 2))
        return _chain(left_odds, right_odds, _chain(left_evens, right_evens, sums))


@triton.jit
def _pair_products(stored: tl.tensor, inputs: tl.tensor, PACKING: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Likewise, two products to an instruction, which takes fp16."""
    if PACKING.kind == "dense":
        pairs = _to_pairs(stored)
    elif PACKING.kind == "fp8":
        pairs = _to_pairs(widen_fp8(stored, tl.float16, PACKING))
    elif PACKING.kind == "int4":
        pairs = code_pairs(stored, PACKING) | INT4_BASES
    else:
        pairs = _to_pairs(from_pairs(code_pairs(stored, PACKING)) * MXFP4_FACTOR)
    sums = tl.zeros((inputs.shape[0], stored.shape[1], inputs.shape[2] // RUN), tl.float32)
    return _chain(pairs, _to_pairs(inputs), sums)


@triton.jit
def _shrinkage(x: tl.tensor, EPSILON: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((x.shape[0], 1, COLUMNS), tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, None, :]
        inputs = load_inside(x + columns, columns < INPUTS, INPUTS % COLUMNS == 0).to(tl.float32)
        squares += inputs * inputs
    return tl.rsqrt(tl.sum(squares, 2, keep_dims=True) / INPUTS + EPSILON)


@triton.jit
def _load_lines(
    starts: tl.tensor, inside: tl.tensor, LENGTH: tl.constexpr, STEP: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """[1, lines, LENGTH], in pieces of 128 bits that are STEP apart.

    One load would deal a line's pieces out to neighbouring threads. Loaded one by one, they all arrive in the same.
    """
    PIECE: tl.constexpr = 128 // starts.dtype.element_ty.primitive_bitwidth
    if LENGTH <= PIECE:
        return load_inside(starts + tl.arange(0, LENGTH)[None, None, :], inside, EVEN)
    else:
        low = _load_lines(starts, inside, LENGTH // 2, STEP, EVEN)
        high = _load_lines(starts + LENGTH // 2 // PIECE * STEP, inside, LENGTH // 2, STEP, EVEN)
        return tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (1, starts.shape[1], LENGTH))


@triton.jit
def _load_columns(
    vector: tl.tensor,
    first: tl.tensor,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEALT: tl.constexpr,
    GAINS: tl.constexpr,
) -> tl.tensor:
    """If DEALT, each thread loads the columns for which it has weights, and gains are as `Operand.deal` leaves them."""
    EVEN: tl.constexpr = PACKING.inputs % COLUMNS == 0
    if DEALT:
        LINES: tl.constexpr = PACKING.inputs // PACKING.line
        PIECE: tl.constexpr = 128 // vector.dtype.element_ty.primitive_bitwidth
        lines = first // PACKING.line + tl.arange(0, COLUMNS // PACKING.line)[None, :, None]
        starts = vector + lines * (PIECE if GAINS else PACKING.line)
        values = _load_lines(starts, lines < LINES, PACKING.line, PIECE * LINES if GAINS else PIECE, EVEN)
        return tl.reshape(values, (1, 1, COLUMNS))
    else:
        columns = first + tl.arange(0, COLUMNS)[None, None, :]
        return load_inside(vector + columns, columns < PACKING.inputs, EVEN)


@triton.jit
def row_sums(
    x: tl.tensor,
    tokens: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    EPSILON: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    DEALT: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]. The program sees all of x, which makes the norm nearly free: it is a factor at the end.

    A run is the columns that one thread holds, as far as they share a scale.
    """
    TOKENS: tl.constexpr = tokens.shape[0]
    EVEN: tl.constexpr = PACKING.inputs % COLUMNS == 0
    RUN: tl.constexpr = min(PACKING.unit, PACKING.line)
    x += tokens[:, None, None] * PACKING.inputs
    starts = values + rows[None, :, None] * PACKING.row_length
    sums = tl.zeros((TOKENS, rows.shape[0], COLUMNS // RUN), tl.float32)
    SQUARED: tl.constexpr = PACKING.line if DEALT else min(RUN, 4)
    squares = tl.zeros((TOKENS, 1, COLUMNS // SQUARED), tl.float32)
    if norm is not None and PACKING.pairs:  # fp16 cannot hold x until it is normalised
        shrinkage = _shrinkage(x, EPSILON, PACKING.inputs, COLUMNS)
    for first in tl.range(0, PACKING.inputs, COLUMNS, num_stages=STAGES):
        given = _load_columns(x, first, PACKING, COLUMNS, DEALT, False)
        if norm is not None:
            gains = _load_columns(norm, first, PACKING, COLUMNS, DEALT, True)
        if scales is not None:
            # Loaded as one line, each scale arrives in the thread that needs it.
            places = tl.ravel(scale_places(rows, groups, first, PACKING, COLUMNS, RUN))
            factors = tl.reshape(load_scales(scales + places, PACKING), (1, rows.shape[0], COLUMNS // RUN))
            offsets = 8.0 if zeros is None else tl.reshape(load_zeros(zeros, places), factors.shape)
        # Where layouts meet, the compiler keeps that of the last load. So if anything moves, it is x.
        stored = load_stored(starts, first, PACKING, COLUMNS, EVEN, True)
        inputs = given.to(tl.float32)
        if norm is not None:
            if PACKING.pairs:
                inputs *= shrinkage
            else:
                squares += tl.sum(_runs(inputs * inputs, SQUARED), 3)
            inputs *= gains
        if PACKING.pairs:
            inputs = inputs.to(tl.float16).to(tl.float32)
            runs = _pair_products(stored, inputs, PACKING, RUN)
        else:
            runs = _single_products(stored, inputs, PACKING, RUN)
        if PACKING.kind == "int4":
            totals = tl.sum(_runs(inputs, RUN), 3)
            runs -= (offsets + INT4_BASE) * totals if PACKING.pairs else offsets * (totals * 2.0 ** (_GROWTH - 149))
        sums += runs if scales is None else runs * factors
    result = tl.sum(sums, 2) if PACKING.pairs else _restored(tl.sum(sums, 2), PACKING)
    if norm is not None and not PACKING.pairs:
        result *= tl.rsqrt(tl.sum(squares, 2) / PACKING.inputs + EPSILON)
    return result
