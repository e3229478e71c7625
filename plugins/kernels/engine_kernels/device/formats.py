"""Narrow number formats. Without an instruction for it, the compiler's own FP8 cast costs 27 a value, and the
interpreter's is wrong; so conversions are bit operations unless `native` says that the chip has one."""

import triton
import triton.language as tl


@triton.jit
def widen_fp8(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """To fp16, exactly. The multiplication comes before any dot, because some matrix units flush subnormals."""
    if FORMAT.native:
        return codes.to(tl.float8e4b8 if FORMAT.fnuz else tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Extending the sign puts it in the top two bits; the second of them belongs to fp16's exponent.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        return bits.to(tl.float16, bitcast=True) * (128 if FORMAT.fnuz else 256)


@triton.jit
def narrow_fp8(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From fp32 to bytes, to the nearest or the even code. Values out of range get the largest."""
    BIAS: tl.constexpr = 8 if FORMAT.fnuz else 7
    size = tl.minimum(tl.abs(values), 240.0 if FORMAT.fnuz else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    # Adding 2²³ leaves the rounded integer in the low bits.
    subnormal = (size * 2.0 ** (BIAS + 2) + 2.0**23).to(tl.int32, bitcast=True) & 15
    code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    return tl.where((values < 0) & (code > 0), code | 0x80, code).to(tl.uint8)


@triton.jit
def to_cache(values: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What a cache stores for values of the model's dtype. `scale` points to an FP8 cache's."""
    if scale is None:
        return values
    else:
        return narrow_fp8(tl.div_rn(values.to(tl.float32), tl.load(scale)), FORMAT)


@triton.jit
def from_cache(stored: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Leaves an FP8 cache's scale to the caller, who can apply it to far fewer values."""
    if stored.dtype == tl.uint8:
        stored = widen_fp8(stored, FORMAT)
    return stored.to(dtype)


@triton.jit
def load_inside(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)


@triton.jit
def load_stored(
    starts: tl.tensor, first: tl.tensor, PACKING: tl.constexpr, WIDTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """WIDTH columns of the rows at `starts`, as they are stored."""
    EACH: tl.constexpr = PACKING.inputs // PACKING.row_length
    places = tl.multiple_of(first // EACH, WIDTH // EACH) + tl.arange(0, WIDTH // EACH)[None, :]
    return load_inside(starts + places, places < PACKING.row_length, EVEN)


@triton.jit
def decode(stored: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The values of the codes, before any zero point and scale."""
    if PACKING.kind == "dense":
        return stored
    elif PACKING.kind == "fp8":
        return widen_fp8(stored, PACKING)
    else:
        codes = tl.interleave(stored & 15, stored >> 4).to(tl.uint16)
        if PACKING.kind == "int4":
            return (codes | 0x6400).to(tl.float16, bitcast=True) - 1032  # 0x6400 is 1024, whose last bit counts 1
        else:
            return ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True) * 16384


@triton.jit
def scale_places(
    rows: tl.tensor, groups: tl.tensor, first: tl.tensor, PACKING: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """For each row, where the scale of each run of RUN columns is."""
    columns = tl.minimum(first + tl.arange(0, WIDTH // RUN) * RUN, PACKING.inputs - 1)
    group = columns // PACKING.group if groups is None else tl.load(groups + columns)
    return (rows // PACKING.block_rows).to(tl.int64)[:, None] * PACKING.groups + group[None, :]


@triton.jit
def load_scales(pointers: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    scales = tl.load(pointers)
    if PACKING.kind == "mxfp4":
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)
