"""RDNA3's cast of an FP8 cache, and its scores for wide heads."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import (
    score_in_slices,
    score_in_steps,
    score_keys_in_slices,
    widen_fp8_by_bits,
    widen_fp8_once,
)

_WIDEST_HEAD = tl.constexpr(128)
_STEP_ELEMENTS = tl.constexpr(1024)  # of the queries
_DECODE_QUERIES = tl.constexpr(16)


@triton.jit
def widen_fp8(codes: tl.tensor, dtype: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """A wave holds each WMMA operand twice, so wider heads would spill if they came out of LDS already widened."""
    if codes.shape[1] > _WIDEST_HEAD:
        return widen_fp8_by_bits(codes, dtype, FNUZ)
    else:
        return widen_fp8_once(codes, dtype, FNUZ)


@triton.jit
def score_wide_keys(
    queries: tl.tensor, stored: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Heads of 256 would keep 128 registers for the queries, which leaves too few to widen FP8 keys.

    So they are scored in steps, and the keys are widened only once. Prefill with a sliding window would spill even
    then, so it splits the head dimension among the waves.
    """
    if stored.dtype == tl.uint8 and stored.shape[1] == 2 * _WIDEST_HEAD and queries.dtype != tl.float32:
        keys = widen_fp8_once(stored, queries.dtype, SHAPE.fnuz)
        if SHAPE.window and queries.shape[0] > _DECODE_QUERIES:
            return score_in_slices(queries, keys)
        else:
            return score_in_steps(queries, keys, first, max(_STEP_ELEMENTS // queries.shape[0], 32))
    else:
        return score_keys_in_slices(queries, stored, first, SHAPE, TRANSPOSED)
