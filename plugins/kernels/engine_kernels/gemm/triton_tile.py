"""The inner loop of a product of many tokens, dense or by expert, in any weight format."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_weights import (
    INT4_BASE,
    INT4_BASES,
    INT4_FACTOR,
    MXFP4_FACTOR,
    code_pairs,
    first_scales,
    from_pairs,
    load_scales,
    load_stored,
    load_zeros,
    scale_places,
)
from engine_kernels.triton_casts import cut_to_bf16, load_inside, settled, tiny_fp8

# Cutting a value that was raised by this much errs by at most 0.71 of a step of bf16, where rounding errs by 0.5.
_NUDGE = tl.constexpr(1 + 2.0**-8.5)


@triton.jit
def _dequantized(
    stored: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    places: tl.tensor,
    dtype: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """Whatever factor a format needs goes into the scales, so that a weight costs one multiplication."""
    CUT: tl.constexpr = PACKING.cut and dtype == tl.bfloat16
    ROWS: tl.constexpr = stored.shape[0]
    DEPTH: tl.constexpr = stored.shape[1] * PACKING.each
    factors = load_scales(scales + places, PACKING)[:, :, None] * (_NUDGE if CUT else 1.0)
    RUNS: tl.constexpr = places.shape[1]
    if PACKING.kind == "int4" and dtype == tl.float16:  # two weights to an instruction
        codes = tl.reshape(from_pairs(code_pairs(stored, PACKING) | INT4_BASES), (ROWS, RUNS, DEPTH // RUNS))
        tile = (codes - (load_zeros(zeros, places) + INT4_BASE)[:, :, None].to(dtype)) * factors.to(dtype)
    else:
        if PACKING.kind != "fp8":
            codes = from_pairs(code_pairs(stored, PACKING))
            factor = MXFP4_FACTOR if PACKING.kind == "mxfp4" else INT4_FACTOR
        elif PACKING.native:
            codes = stored
            factor = 1.0
        else:
            codes = tiny_fp8(stored)
            factor = 2.0 ** (119 if PACKING.fnuz else 120)
        tile = tl.reshape(codes, (ROWS, RUNS, DEPTH // RUNS)).to(tl.float32) * (factors * factor)
        if PACKING.kind == "int4":
            tile -= load_zeros(zeros, places)[:, :, None] * factors
    weights = tl.reshape(cut_to_bf16(tile) if CUT else tile.to(dtype), (ROWS, DEPTH))
    return settled(weights, PACKING) if PACKING.kind == "fp8" and not PACKING.native else weights


@triton.jit
def _fp8_scales(scales: tl.tensor, rows: tl.tensor, first: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return tl.load(scales + first_scales(rows, PACKING) + first // PACKING.group)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Tokens that are not `real` repeat one that is."""
    columns = first + tl.arange(0, WIDTH)[None, :]
    pointers, inside = x + tokens[:, None] * PACKING.inputs + columns, columns < PACKING.inputs
    if PACKING.nvidia:  # its copies pass the nearest cache by, so the repeats would queue up at the next
        return tl.load(pointers, real[:, None] if EVEN else real[:, None] & inside, 0.0)
    else:
        return load_inside(pointers, inside, EVEN)


@triton.jit
def tile_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    PACKING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]: the product over SPAN columns from `start`.

    The weight is the dot's left side, because matrix instructions are narrow only on the right, and take only the left
    from registers. With many tokens and nothing to decode it is the right, so that the result needs no transposing.
    """
    ROWS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = tokens.shape[0]
    RUN: tl.constexpr = min(PACKING.unit, DEPTH)
    dtype: tl.constexpr = x.dtype.element_ty
    FLIPPED: tl.constexpr = TOKENS >= 64 and (scales is None or (PACKING.fp8_inputs and PACKING.kind == "fp8"))
    # If each half of a tile is within one block of scales, a sum costs one multiplication in place of two.
    BLOCKED: tl.constexpr = PACKING.block_rows % (ROWS // 2) == 0 and OUTPUTS % (ROWS // 2 if GATED else ROWS) == 0
    starts = values + rows[:, None] * PACKING.row_length
    lowest = tl.min(rows)
    sums = tl.zeros((TOKENS, ROWS) if FLIPPED else (ROWS, TOKENS), tl.float32)
    for done in range(0, SPAN, DEPTH):
        first = tl.multiple_of(start + done, DEPTH)
        stored = load_stored(starts, first, PACKING, DEPTH, EVEN, TOKENS < 64)
        inputs = _load_inputs(x, tokens, real, first, PACKING, DEPTH, EVEN)
        if PACKING.fp8_inputs:
            theirs = tl.load(x_scales + tokens * (PACKING.inputs // DEPTH) + first // DEPTH)
        if scales is None and FLIPPED:
            sums = tl.dot(inputs, stored.T, sums, input_precision="ieee")
        elif scales is None:
            sums = tl.dot(stored, inputs.T, sums, input_precision="ieee")
        elif PACKING.scaled_dot:
            powers = tl.load(scales + scale_places(rows, groups, first, PACKING, DEPTH, RUN))
            if PACKING.fp8_inputs:
                sums += tl.dot_scaled(stored, powers, "e2m1", inputs.T, None, "e4m3") * theirs[None, :]
            else:
                FORMAT: tl.constexpr = "fp16" if dtype == tl.float16 else "bf16"
                sums = tl.dot_scaled(stored, powers, "e2m1", inputs.T, None, FORMAT, sums)
        elif PACKING.fp8_inputs:
            if PACKING.groups == 1:
                own = tl.full((ROWS,), 1, tl.float32)
            elif BLOCKED and PACKING.slices == 1:
                own = tl.zeros((ROWS,), tl.float32) + _fp8_scales(scales, lowest, first, PACKING)
                if GATED or PACKING.block_rows % ROWS != 0:
                    others = _fp8_scales(scales, lowest + (OUTPUTS if GATED else ROWS // 2), first, PACKING)
                    index = tl.arange(0, ROWS)
                    own = tl.where(index % 2 == 0 if GATED else index < ROWS // 2, own, others)
            else:
                own = _fp8_scales(scales, rows, first, PACKING)
            if FLIPPED:
                sums += tl.dot(inputs, stored.T) * (theirs[:, None] * own[None, :])
            else:
                sums += tl.dot(stored, inputs.T) * (own[:, None] * theirs[None, :])
        else:
            places = scale_places(rows, groups, first, PACKING, DEPTH, RUN)
            tile = _dequantized(stored, scales, zeros, places, dtype, PACKING)
            sums = tl.dot(tile, inputs.T, sums, input_precision="ieee")
        if PACKING.nvidia and scales is not None and not PACKING.fp8_inputs:
            # On Hopper, Triton 3.6 can decode the next weights into registers that this dot is still reading. A use of
            # the sums, though it does nothing, makes it wait.
            sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, True, 1)
    result = sums if FLIPPED else tl.trans(sums)
    if PACKING.fp8_inputs and PACKING.kind == "fp8" and PACKING.groups == 1:
        result *= _fp8_scales(scales, rows, 0, PACKING)[None, :]
    return result
