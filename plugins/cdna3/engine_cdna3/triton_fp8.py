"""CDNA3's FP8 dot for small batches."""

import triton
import triton.language as tl


@triton.jit
def weights_right_dot(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """weights · xᵀ, with the weights as the MFMA's right operand.

    Each wave has rows of its own, so the compiler then loads them straight into that operand's registers, and only x
    passes through LDS. On the left they would take 8 KiB of LDS a step, and so leave room for fewer programs.
    """
    return tl.dot(x, weights.T).T
