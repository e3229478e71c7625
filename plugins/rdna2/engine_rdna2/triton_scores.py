"""RDNA2's attention scores for wide heads."""

import triton
import triton.language as tl

from engine_kernels.triton_helpers import from_cache, score_in_steps, score_keys

_WIDEST_WHOLE_HEAD = tl.constexpr(256)
_STEP_COLUMNS = tl.constexpr(64)


@triton.jit
def score_wide_keys(
    queries: tl.tensor, stored: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """`score_keys`, in steps for heads over 256. Without matrix instructions, a whole query would spill registers."""
    if stored.shape[1] > _WIDEST_WHOLE_HEAD and queries.dtype == tl.float16:
        return score_in_steps(queries, from_cache(stored, queries.dtype, SHAPE), first, _STEP_COLUMNS)
    else:
        return score_keys(queries, stored, first, SHAPE, TRANSPOSED)
