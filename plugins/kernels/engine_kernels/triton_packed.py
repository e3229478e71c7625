"""Inline assembly on pairs of 16-bit numbers, which the RDNA families share. Their compiler takes such pairs apart.

It is not safe on CDNA, where the compiler must know an instruction to add the waits that an MFMA needs after it.
"""

import triton
import triton.language as tl

from engine_kernels.triton_casts import split_pairs


@triton.jit
def widen_fp8_pairs(words: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """As `triton_casts.widen_fp8_pairs`."""
    high_bytes = tl.interleave(words << 8, words)
    distances = tl.full(high_bytes.shape, 0x00010001, tl.int32)
    SHIFT: tl.constexpr = "v_pk_ashrrev_i16 $0, $1, $2"
    pairs = tl.inline_asm_elementwise(SHIFT, "=v,v,v", [distances, high_bytes], tl.int32, True, 1)
    tiny = split_pairs(pairs & tl.minimum(tl.num_programs(2), 1) * -0x407F4080)  # without the sign's copy
    factors = tl.full(tiny.shape, 128 if FNUZ else 256, tl.float16)
    return tl.inline_asm_elementwise("v_pk_mul_f16 $0, $1, $2", "=v,v,v", [tiny, factors], tl.float16, True, 2)
