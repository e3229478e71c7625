"""An int4 dot (see `Functions`) for chips whose matrix units have more time to spare than their vector units."""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_dot import dequantize_dot
from engine_kernels.gemm.triton_weights import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    interleave4,
    opaque_one,
    reorder_columns,
    unpack_scales,
    unpack_zero_points,
)
from engine_kernels.triton_casts import split_bytes, split_pairs

_BF16_MAGIC = tl.constexpr(128)
_BF16_MAGIC_PAIR = tl.constexpr(0x43004300)
_MOST_TOKENS = tl.constexpr(32)
_MOST_WORDS = tl.constexpr(16)


@triton.jit
def halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right half of the columns. A single column belongs to both."""
    if values.shape[1] == 1:
        return values, values
    else:
        left, right = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1)))
        return left, right


@triton.jit
def scale_group_sums(
    words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr, SUMS: tl.constexpr
) -> tl.tensor:
    """acc + weights · xᵀ, where `SUMS(words, stored, x, PACKING)` gives that product for one group, before its scale.

    Halving the tile also makes the compiler move packed words through LDS, not unpacked weights. A tall tile has more
    sums than weights, so it dequantizes instead.
    """
    if x.shape[0] > _MOST_TOKENS:
        return dequantize_dot(split_bytes(words) if PACKING.fp8_words else words, stored, x, acc, PACKING)
    elif stored.shape[1] > 1 or words.shape[1] > _MOST_WORDS:
        left_words, right_words = halves(words)
        left_stored, right_stored = halves(stored)
        left_x, right_x = halves(x)
        acc = scale_group_sums(left_words, left_stored, left_x, acc, PACKING, SUMS)
        return scale_group_sums(right_words, right_stored, right_x, acc, PACKING, SUMS)
    else:
        return acc + SUMS(words, stored, x, PACKING) * unpack_scales(stored, PACKING)


@triton.jit
def _int4_sums(words: tl.tensor, stored: tl.tensor, x: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """A code OR-ed into the magic number is magic + code, for one shift and one AND-OR a pair.

    A second dot, on the constant -(magic + zero point), takes the excess out again.
    """
    BF16: tl.constexpr = x.dtype == tl.bfloat16
    # An AND-OR takes only one scalar operand. A zero that seems to vary by lane puts the other in a register.
    zero = tl.arange(0, words.shape[0])[:, None] * (opaque_one() - 1)
    magic = zero + (_BF16_MAGIC_PAIR if BF16 else FP16_MAGIC_PAIR)
    pairs = interleave4(words, words >> 4, words >> 8, words >> 12) & 0x000F000F | magic
    codes = reorder_columns(split_pairs(pairs, x.dtype), PACKING)
    excess = unpack_zero_points(stored, PACKING) + (_BF16_MAGIC if BF16 else FP16_MAGIC)
    return tl.dot(codes, x.T, tl.dot(tl.broadcast_to((-excess).to(x.dtype), codes.shape), x.T))


@triton.jit
def group_sums_dot(
    words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """acc + weights · xᵀ for int4 weights, scaling each group's sums and not its weights."""
    return scale_group_sums(words, stored, x, acc, PACKING, _int4_sums)
