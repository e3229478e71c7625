"""The norm and RoPE of compressed attention, on vectors in registers. A SHAPE has rotary_size, epsilon and fnuz."""

import triton
import triton.language as tl

from engine_kernels.triton_casts import narrow_fp8


@triton.jit
def rotate_end(
    x: tl.tensor, rope: tl.tensor, position: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr, INVERSE: tl.constexpr
) -> tl.tensor:
    """RoPE on neighbours at the end of the first SIZE columns of x [n, block], in fp32."""
    HALF: tl.constexpr = SHAPE.rotary_size // 2
    evens, odds = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    pairs = tl.broadcast_to(tl.arange(0, x.shape[1] // 2)[None, :] - (SIZE // 2 - HALF), evens.shape)
    rotates = (pairs >= 0) & (pairs < HALF)
    angles = rope + tl.maximum(position, 0) * SHAPE.rotary_size + pairs
    cos = tl.load(angles, rotates, 1)
    sin = tl.load(angles + HALF, rotates, 0)
    if INVERSE:
        sin = -sin
    return tl.reshape(tl.join(evens * cos - odds * sin, odds * cos + evens * sin), x.shape)


@triton.jit
def normalize(x: tl.tensor, weight: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """RMSNorm of each row of x [n, block], which is 0 beyond SIZE. `weight` may be None."""
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + SHAPE.epsilon)
    if weight is not None:
        columns = tl.arange(0, x.shape[1])[None, :]
        x *= tl.load(weight + columns, columns < SIZE, 0)
    return x


@triton.jit
def store_vector(
    cache: tl.tensor, slot: tl.tensor, x: tl.tensor, dtype: tl.constexpr, SIZE: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    """Writes x [1, block] to a cache of [slots, SIZE], which holds the model's `dtype` or FP8."""
    columns = tl.arange(0, x.shape[1])[None, :]
    stored = x.to(dtype)
    if cache.dtype.element_ty == tl.uint8:
        stored = narrow_fp8(stored.to(tl.float32), SHAPE)
    tl.store(cache + slot.to(tl.int64) * SIZE + columns, stored, columns < SIZE)
