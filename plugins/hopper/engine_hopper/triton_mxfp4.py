"""Hopper's MXFP4 dot. As in `triton_int4`, each packed word belongs to one lane of wgmma's left operand."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import (
    MXFP4_FACTOR,
    interleave4,
    reorder_columns,
    split_pairs,
    unpack_pairs,
    unpack_scales,
)

_SIGNS = tl.constexpr(-0x7FFF8000)
_SIZES = tl.constexpr(0x01C001C0)  # the two lowest bits of a bf16 exponent, and the highest of its mantissa
_BF16_FACTOR = tl.constexpr(2.0**126)
_HEADROOM = tl.constexpr(2.0**48)
_MOST_SCALED_SUMS = tl.constexpr(32)  # tokens


@triton.jit
def _bf16_pairs(words: tl.tensor) -> tl.tensor:
    """Two bf16 numbers in each integer: e2m1 values / _BF16_FACTOR. A multiplication is two shifts at once."""
    first = (words & 0x008E008E) * (2**8 + 2**5) & (_SIGNS | _SIZES)
    second = (words & 0x00710071) * (2**15 + 2**2) & (_SIGNS | _SIZES)
    return interleave4(first, second, words & _SIGNS | words >> 3 & _SIZES, words << 7 & _SIGNS | words >> 6 & _SIZES)


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two numbers an instruction. Left to itself, the compiler shuffles the halves before and after."""
    TEXT: tl.constexpr = "mul.rn.bf16x2 $0, $1, $2;" if a.dtype == tl.bfloat16 else "mul.rn.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(TEXT, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def _by_column(scales: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    BLOCK_N: tl.constexpr = scales.shape[0]
    RUNS: tl.constexpr = scales.shape[1]
    return tl.reshape(tl.broadcast_to(scales[:, :, None], (BLOCK_N, RUNS, BLOCK_K // RUNS)), (BLOCK_N, BLOCK_K))


@triton.jit
def mxfp4_dot(words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ. Moving a code's bits into 16 makes a tiny number, which powers of two then scale exactly.

    The format's factor times a scale could overflow, so they take two multiplications. With few tokens in bf16, one is
    enough: it leaves out _HEADROOM, which multiplies the dot's result. Scales must then be between 2⁻⁷⁷ and 2⁴⁹.
    """
    tl.static_assert(PACKING.k_width == 2, "this dot needs Tiles.mxfp4_matmul and Tiles.int4_k_width=2")
    dtype: tl.constexpr = x.dtype
    BF16: tl.constexpr = dtype == tl.bfloat16
    BLOCK_K: tl.constexpr = x.shape[1]
    codes = reorder_columns(split_pairs(_bf16_pairs(words) if BF16 else unpack_pairs(words, PACKING), dtype), PACKING)
    scales = unpack_scales(stored, PACKING)
    if BF16 and x.shape[0] <= _MOST_SCALED_SUMS:
        factors = (scales * (_BF16_FACTOR / _HEADROOM)).to(dtype)
        return acc + tl.dot(_multiply_pairs(codes, _by_column(factors, BLOCK_K)), x.T) * _HEADROOM
    else:
        values = _multiply_pairs(codes, tl.full(codes.shape, _BF16_FACTOR if BF16 else MXFP4_FACTOR, dtype))
        return tl.dot(values * _by_column(scales.to(dtype), BLOCK_K), x.T, acc)
