"""RDNA2's int4 dot. At 16 tokens, `v_dot2` leaves 3.8 instructions a byte to dequantize at memory speed."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import (
    FP16_MAGIC,
    FP16_MAGIC_PAIR,
    dequantize_dot,
    interleave4,
    opaque_one,
    split_pairs,
    unpack_scales,
    unpack_zero_points,
)

# In fp16, the bit that counts 1 in 64 is the lowest of a byte's high nibble.
_HIGH_MAGIC = tl.constexpr(64)
_HIGH_MAGIC_PAIR = tl.constexpr(0x54005400)


@triton.jit
def int4_dot(words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ. High nibbles get a magic number of their own, so a word of eight codes takes one shift."""
    if x.dtype != tl.float16:
        return dequantize_dot(words, stored, x, acc, PACKING)
    else:
        BLOCK_N: tl.constexpr = words.shape[0]
        BLOCK_K: tl.constexpr = x.shape[1]
        RUNS: tl.constexpr = stored.shape[1]
        low = opaque_one() * 0x000F000F
        high = opaque_one() * 0x00F000F0
        upper = words >> 8
        pairs = interleave4(
            words & low | FP16_MAGIC_PAIR,
            words & high | _HIGH_MAGIC_PAIR,
            upper & low | FP16_MAGIC_PAIR,
            upper & high | _HIGH_MAGIC_PAIR,
        )
        codes = tl.reshape(split_pairs(pairs), (BLOCK_N, RUNS, BLOCK_K // RUNS // 4, 2, 2))
        zero_points = unpack_zero_points(stored, PACKING)
        excess = tl.join(zero_points + FP16_MAGIC, zero_points + _HIGH_MAGIC).to(tl.float16)
        scales = unpack_scales(stored, PACKING).to(tl.float16)
        weights = (codes - excess[:, :, None, :, None]) * scales[:, :, None, None, None]
        return tl.dot(tl.reshape(weights, (BLOCK_N, BLOCK_K)), x.T, acc)
