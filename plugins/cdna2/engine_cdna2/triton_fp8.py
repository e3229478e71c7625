"""CDNA2's dot for FP8 weights. The chip has no FP8 instruction, so each code is widened by bit operations."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import dequantize_dot, halves, split_bytes, unpack_scales, widen_fp8_by_bits

_MOST_TOKENS = tl.constexpr(32)
_MOST_WORDS = tl.constexpr(16)


@triton.jit
def fp8_dot(words: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ, scaling each group's sums and not its weights, which therefore stay exact.

    Halving the tile makes the compiler move packed words through LDS, not widened weights. A tall tile has more
    sums than weights, so it dequantizes instead.
    """
    if x.shape[0] > _MOST_TOKENS:
        return dequantize_dot(split_bytes(words), scales, x, acc, PACKING)
    elif scales.shape[1] > 1 or words.shape[1] > _MOST_WORDS:
        left_words, right_words = halves(words)
        left_scales, right_scales = halves(scales)
        left_x, right_x = halves(x)
        acc = fp8_dot(left_words, left_scales, left_x, acc, PACKING)
        return fp8_dot(right_words, right_scales, right_x, acc, PACKING)
    else:
        return acc + tl.dot(widen_fp8_by_bits(split_bytes(words), x.dtype, PACKING.fnuz), x.T) * unpack_scales(
            scales, PACKING
        )
