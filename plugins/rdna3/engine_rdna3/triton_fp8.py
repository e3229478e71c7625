"""RDNA3's cast of an FP8 cache."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import widen_fp8_by_bits, widen_fp8_once

_WIDEST_HEAD = tl.constexpr(128)


@triton.jit
def widen_fp8(codes: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """A wave holds each WMMA operand twice, so wider heads would spill if they came out of LDS already widened."""
    if codes.shape[1] > _WIDEST_HEAD:
        return widen_fp8_by_bits(codes, dtype, FNUZ)
    else:
        return widen_fp8_once(codes, dtype, FNUZ)
