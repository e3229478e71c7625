"""The scores of one tile of keys. A family may replace `score_keys`: see `Functions`."""

import triton
import triton.language as tl

from engine_kernels.attention.triton_softmax import dot
from engine_kernels.triton_casts import from_cache, join_pairs, split_pairs

_WIDEST_WHOLE_HEAD = tl.constexpr(256)
_SLICES = tl.constexpr(8)


@triton.jit
def score_keys(
    queries: tl.tensor, stored: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """queries · keysᵀ, unscaled, for the keys from position `first` as the cache stores them."""
    return dot(queries, from_cache(stored, queries.dtype, SHAPE).T, None, TRANSPOSED)


@triton.jit
def _alternate(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns. A thread has both, so nothing moves."""
    evens, odds = tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))
    return evens, odds


@triton.jit
def dot_in_steps(
    queries: tl.tensor, keys: tl.tensor, scores: tl.tensor, dtype: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """scores + queries · keysᵀ, BLOCK_K columns at a time, to save registers. Both come as `join_pairs` gives them."""
    if 2 * queries.shape[1] > BLOCK_K:
        even_queries, odd_queries = _alternate(queries)
        even_keys, odd_keys = _alternate(keys)
        scores = dot_in_steps(even_queries, even_keys, scores, dtype, BLOCK_K)
        return dot_in_steps(odd_queries, odd_keys, scores, dtype, BLOCK_K)
    else:
        return tl.dot(split_pairs(queries, dtype), split_pairs(keys, dtype).T, scores)


@triton.jit
def score_in_slices(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """queries · keysᵀ, with the head dimension split among the waves."""
    WIDTH: tl.constexpr = keys.shape[1] // _SLICES
    key_slices = tl.reshape(keys, (keys.shape[0], _SLICES, WIDTH))
    slices = tl.permute(tl.reshape(queries, (queries.shape[0], _SLICES, WIDTH)), (1, 0, 2))
    return tl.sum(tl.dot(slices, tl.permute(key_slices, (1, 2, 0)), input_precision="ieee"), 0)


@triton.jit
def score_keys_in_slices(
    queries: tl.tensor, stored: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """`score_keys` for WMMA. Queries of 512 would fill a wave's registers, so each wave scores a slice of them."""
    if stored.shape[1] > _WIDEST_WHOLE_HEAD:
        return score_in_slices(queries, from_cache(stored, queries.dtype, SHAPE))
    else:
        return score_keys(queries, stored, first, SHAPE, TRANSPOSED)


@triton.jit
def score_in_steps(queries: tl.tensor, keys: tl.tensor, first: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """queries · keysᵀ in 16 bits. The queries pass through LDS again for each tile, BLOCK_K columns at a time."""
    key_pairs = join_pairs(keys)
    query_pairs = join_pairs(queries) ^ first >> 31  # a zero that seems to change keeps their loads in the loop
    scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    return dot_in_steps(query_pairs, key_pairs, scores, queries.dtype, BLOCK_K)
