"""RDNA2's MXFP4 dot. At 16 tokens its `v_dot2` instructions leave too little of the budget to scale each weight.

An e2m1 value times a power of two fills only the high byte of an fp16 number. So a group's eight magnitudes, already
scaled, fit two registers, and one byte permute looks up four weights. That is exact for scales from 2⁻¹⁵ on. Weights
with smaller ones are cut to multiples of 2⁻¹⁶.
"""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import dequantize_dot, interleave4, opaque_one, split_pairs, unpack_scales


@triton.jit
def _permute(high: tl.tensor, low: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """For each byte of `selectors`, that one of the eight bytes, or zero for 12."""
    return tl.inline_asm_elementwise("v_perm_b32 $0, $1, $2, $3", "=v,v,v,v", [high, low, selectors], tl.int32, True, 1)


@triton.jit
def _times(pairs: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    """Multiplies pairs of fp16 numbers by the pair with these bits."""
    return tl.inline_asm_elementwise("v_pk_mul_f16 $0, $1, $2", "=v,v,v", [pairs, FACTORS], tl.int32, True, 1)


@triton.jit
def _rotate(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    unsigned = words.to(tl.uint32)
    return (unsigned >> BITS | unsigned << 32 - BITS).to(tl.int32)


@triton.jit
def mxfp4_dot(words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ, for words as `triton_weights` describes them."""
    if x.dtype != tl.float16:
        return dequantize_dot(words, stored, x, acc, PACKING)
    else:
        BLOCK_N: tl.constexpr = words.shape[0]
        RUNS: tl.constexpr = stored.shape[1]
        scales = unpack_scales(stored, PACKING).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)[:, :, None]
        twice = scales | scales << 16
        small = _permute(_times(twice, 0x3E003C00), _times(twice, 0x38000000), 0x0705030C)  # 0, 0.5, 1, 1.5
        large = _permute(_times(twice, 0x46004400), _times(twice, 0x42004000), 0x07050301)  # 2, 3, 4, 6
        by_run = tl.reshape(words, (BLOCK_N, RUNS, words.shape[1] // RUNS))
        signs = opaque_one() * -0x7F7F7F80
        # One rotation brings down the first codes' magnitudes, and puts each second code's sign atop the byte before.
        rotated = _rotate(by_run, 1)
        firsts = _permute(large, small, rotated & 0x07070707) | by_run & signs
        seconds = _permute(large, small, _rotate(by_run, 12) & 0x07070707) | rotated & signs
        pairs = interleave4(
            _permute(firsts, firsts, 0x020C000C),
            _permute(seconds, seconds, 0x010C030C),
            _permute(firsts, firsts, 0x030C010C),
            _permute(seconds, seconds, 0x020C000C),
        )
        return tl.dot(tl.reshape(split_pairs(pairs), (BLOCK_N, x.shape[1])), x.T, acc)
