"""Hopper's int4 dot. wgmma takes its left operand from registers, and 16-bit arithmetic works on pairs.

The weights are packed so that each word belongs to one lane of that operand. The compiler then moves only packed words
through shared memory, as long as everything between the load and the dot is elementwise or a reshape, on loaded values
and literal constants.
"""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import (
    interleave4,
    reorder_columns,
    split_pairs,
    unpack_scales,
    unpack_zero_points,
)

_LOW = tl.constexpr(0x000F000F)
_HIGH = tl.constexpr(0x00F000F0)


@triton.jit
def _by_column(low: tl.tensor, high: tl.tensor, BLOCK_K: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] in `dtype`, from two values for each run: for codes in low nibbles, and in high nibbles."""
    BLOCK_N: tl.constexpr = low.shape[0]
    RUNS: tl.constexpr = low.shape[1]
    both = tl.join(low, high).to(dtype)[:, :, None, :, None]
    return tl.reshape(tl.broadcast_to(both, (BLOCK_N, RUNS, BLOCK_K // RUNS // 16, 2, 8)), (BLOCK_N, BLOCK_K))


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a × b + c, two numbers an instruction. Left to itself, the compiler shuffles the halves before and after."""
    TEXT: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], a.dtype, True, 2)


@triton.jit
def int4_dot(words: tl.tensor, stored: tl.tensor, x: tl.tensor, acc: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """acc + weights · xᵀ. Each weight is rounded once, as dequantizing in fp32 would round it.

    A nibble that is only masked is a tiny 16-bit number already, 16 times larger if it is a byte's high nibble. One FMA
    takes it exactly to (code - zero point) / 512, and a multiplication by 512 × scale gives the weight. So in fp16
    scales must be under 128.
    """
    tl.static_assert(PACKING.k_width == 2, "this dot needs Tiles.int4_k_width=2")
    dtype: tl.constexpr = x.dtype
    BLOCK_K: tl.constexpr = x.shape[1]
    upper = words >> 8
    pairs = interleave4(words & _LOW, words & _HIGH, upper & _LOW, upper & _HIGH)
    codes = reorder_columns(split_pairs(pairs, dtype), PACKING)
    growth = tl.full(stored.shape, 2.0**124 if dtype == tl.bfloat16 else 2.0**15, tl.float32)
    offsets = unpack_zero_points(stored, PACKING) * (-1 / 512)
    scales = unpack_scales(stored, PACKING) * 512
    growths = _by_column(growth, growth * (1 / 16), BLOCK_K, dtype)
    centred = _fma_pairs(codes, growths, _by_column(offsets, offsets, BLOCK_K, dtype))
    return tl.dot(centred * _by_column(scales, scales, BLOCK_K, dtype), x.T, acc)
