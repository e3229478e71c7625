"""Casts to and from narrow number formats.

On a chip without an FP8 cast instruction, the compiler's own cast costs 27 instructions a value. So these are bit
operations, unless `FORMAT.native` says that the chip has one.

Bits that are merely moved into a wider format make a tiny number, often a subnormal one. Vector instructions keep
those, but some matrix units flush them, so the multiplication that restores the size comes before any dot.
"""

import triton
import triton.language as tl


@triton.jit
def cut_to_bf16(values: tl.tensor) -> tl.tensor:
    """Truncates fp32 values to bf16. Before CDNA4, rounding them costs five instructions more."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def tiny_fp8(codes: tl.tensor) -> tl.tensor:
    """FP8 codes as tiny fp32 numbers: e4m3fn's values × 2⁻¹²⁰, which is e4m3fnuz's × 2⁻¹¹⁹."""
    # Extending the sign puts it in the top five bits; the other four belong to the wider exponent.
    return ((codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & -0x78100000).to(tl.float32, bitcast=True)


@triton.jit
def widen_fp8(codes: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Casts FP8 codes to `dtype`, exactly."""
    if FORMAT.native:
        return codes.to(tl.float8e4b8 if FORMAT.fnuz else tl.float8e4nv, bitcast=True).to(dtype)
    elif dtype == tl.float16:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        return bits.to(tl.float16, bitcast=True) * (128 if FORMAT.fnuz else 256)
    else:
        values = tiny_fp8(codes) * 2.0 ** (119 if FORMAT.fnuz else 120)
        return cut_to_bf16(values) if dtype == tl.bfloat16 else values


@triton.jit
def narrow_fp8(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Casts fp32 to FP8 codes, rounding to nearest even. Values out of range saturate."""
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
def pin_layout(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The same values [rows, columns], past which the compiler will not hoist a dot's layout conversion.

    It would otherwise dequantize in the dot's layout, where every wave that needs a value repeats the work.
    """
    if FORMAT.nvidia and min(values.shape[0], values.shape[1]) <= 16:
        return values  # for Hopper, Triton 3.6 would lay out so shallow a dot as if it were 32 deep, and sum it twice
    else:
        evens, odds = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return tl.interleave(evens, odds)


@triton.jit
def from_cache(stored: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Cached values in `dtype`. An FP8 cache's scale is left to the caller, who can apply it to far fewer values."""
    return pin_layout(widen_fp8(stored, dtype, FORMAT), FORMAT) if stored.dtype == tl.uint8 else stored.to(dtype)


@triton.jit
def load_inside(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """A masked load, without the mask if the tile divides the size EVENly."""
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)
