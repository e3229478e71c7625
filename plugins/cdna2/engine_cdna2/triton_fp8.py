"""CDNA2's dot for FP8 weights. The chip has no FP8 instruction, so each code is widened by bit operations."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import scale_group_sums, split_bytes, widen_fp8_by_bits


@triton.jit
def _sums(words: tl.tensor, scales: tl.tensor, x: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return tl.dot(widen_fp8_by_bits(split_bytes(words), x.dtype, PACKING.fnuz), x.T)


@triton.jit
def fp8_dot(words: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ, scaling each group's sums and not its weights, which therefore stay exact."""
    return scale_group_sums(words, scales, x, acc, PACKING, _sums)
