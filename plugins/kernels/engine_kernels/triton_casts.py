"""Casts to and from narrow number formats.

On a chip without an FP8 cast instruction, the compiler's own cast costs 27 instructions a value. So these are bit
operations, but for `cast_fp8`. A FORMAT has `fnuz`, and the chip's `functions`.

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
def tiny_fp8(codes: tl.tensor, one: tl.tensor = 1) -> tl.tensor:
    """FP8 codes as tiny fp32 numbers: e4m3fn's values × 2⁻¹²⁰, which is e4m3fnuz's × 2⁻¹¹⁹."""
    # Extending the sign puts it in the top five bits; the other four belong to the wider exponent.
    return ((codes.to(tl.int8, bitcast=True).to(tl.int32) << 20 * one) & -0x78100000).to(tl.float32, bitcast=True)


@triton.jit
def split_bytes(words: tl.tensor) -> tl.tensor:
    """The four bytes of each 32-bit word, side by side."""
    return tl.interleave(tl.interleave(words, words >> 16), tl.interleave(words >> 8, words >> 24)).to(tl.uint8)


@triton.jit
def split_pairs(pairs: tl.tensor, dtype: tl.constexpr = tl.float16) -> tl.tensor:
    """The two 16-bit numbers in each integer, side by side."""
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def join_pairs(values: tl.tensor) -> tl.tensor:
    """The inverse of `split_pairs`, for [rows, columns]."""
    low, high = tl.split(tl.reshape(values.to(tl.uint16, bitcast=True), (values.shape[0], values.shape[1] // 2, 2)))
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.jit
def cast_fp8(codes: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """Casts FP8 codes to `dtype`, on a chip that has an instruction for it."""
    return codes.to(tl.float8e4b8 if FNUZ else tl.float8e4nv, bitcast=True).to(dtype)


@triton.jit
def widen_fp8_by_bits(codes: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr, one: tl.tensor = 1) -> tl.tensor:
    """Casts FP8 codes to `dtype`, exactly."""
    if dtype == tl.float16:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << tl.cast(7 * one, tl.int16)) & -0x4001
        return bits.to(tl.float16, bitcast=True) * (128 if FNUZ else 256)
    else:
        values = tiny_fp8(codes, one) * 2.0 ** (119 if FNUZ else 120)
        return cut_to_bf16(values) if dtype == tl.bfloat16 else values


@triton.jit
def widen_fp8_once(codes: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """The same for a tile that several waves need, with shifts by a distance that the compiler cannot see.

    So it cannot move the cast behind LDS, where each wave would repeat it. Nor does it split a shift in two, where one
    instruction can also pick the byte and extend its sign (SDWA).
    """
    return widen_fp8_by_bits(codes, dtype, FNUZ, tl.minimum(tl.num_programs(2), 1))


@triton.jit
def widen_fp8_pairs(words: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Casts FP8 codes, four to a word, to fp16, exactly and two at a time. They come in the order 0, 2, 1, 3."""
    one = tl.minimum(tl.num_programs(2), 1)  # the compiler would split masks that it can see into 16-bit halves
    low = (words & one * 0x00FF00FF) + (words & one * 0x00800080) << 7 * one  # the sum moves the signs up by a bit
    high = words >> 1 & one * 0x3F803F80 | words & one * -0x7FFF8000
    return split_pairs(tl.interleave(low, high)) * (128 if FNUZ else 256)


@triton.jit
def swap_middle_columns(values: tl.tensor) -> tl.tensor:
    """Takes each four columns to the order 0, 2, 1, 3, or back."""
    return tl.reshape(tl.permute(tl.reshape(values, (values.numel // 4, 2, 2)), (0, 2, 1)), values.shape)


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
def from_cache(stored: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Cached values in `dtype`. An FP8 cache's scale is left to the caller, who can apply it to far fewer values."""
    if stored.dtype == tl.uint8:
        return FORMAT.functions.pin_layout(FORMAT.functions.widen_fp8(stored, dtype, FORMAT.fnuz))
    else:
        return stored.to(dtype)


@triton.jit
def load_inside(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """A masked load, without the mask if the tile divides the size EVENly."""
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)
