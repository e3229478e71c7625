"""CDNA4's MXFP4 dot. Its scaled MFMA reads e2m1 codes and their e8m0 scales as a checkpoint stores them."""

import triton
import triton.language as tl


@triton.jit
def scaled_dot(codes: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ. FP8 activations take the scaled MFMA; for 16-bit ones, an instruction widens each pair."""
    FORMAT: tl.constexpr = "e4m3" if PACKING.fp8_inputs else "fp16" if x.dtype == tl.float16 else "bf16"
    return tl.dot_scaled(codes, scales, "e2m1", x.T, None, FORMAT, acc)
