"""RDNA3's cast of an FP8 cache, and its scores for wide heads."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import dot_in_steps, join_pairs, score_keys, widen_fp8_by_bits, widen_fp8_once

_WIDEST_HEAD = tl.constexpr(128)
_STEP_ELEMENTS = tl.constexpr(1024)  # of the queries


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

    So the queries pass through LDS again for each tile, some columns at a time, and the keys are widened only once.
    """
    if stored.dtype == tl.uint8 and stored.shape[1] == 2 * _WIDEST_HEAD and queries.dtype != tl.float32:
        keys = join_pairs(widen_fp8_once(stored, queries.dtype, SHAPE.fnuz))
        pairs = join_pairs(queries) ^ first >> 31  # a zero that seems to change keeps the queries' loads in the loop
        scores = tl.zeros((queries.shape[0], stored.shape[0]), tl.float32)
        return dot_in_steps(pairs, keys, scores, queries.dtype, max(_STEP_ELEMENTS // queries.shape[0], 32))
    else:
        return score_keys(queries, stored, first, SHAPE, TRANSPOSED)
