"""Sampling by the Gumbel-max trick, with min-p, top-k and top-p, and without sorting.

`summarize` spreads over the card and reduces each group of GROUP_SIZE logits to a few numbers. Those settle a row that
has no filters. For the others, `pick` reads again only the groups that can still matter. A token's score is its
logit / temperature plus its noise.

logits is [rows, VOCAB]. group_stats is [rows, 3, GROUPS]: a group's highest logit, then its sum of exponentials and its
best score, both relative to that logit. group_ids is [rows, 2, GROUPS]: the best score's token, then scratch space for
a list of groups.
"""

import triton
import triton.language as tl

GROUP_SIZE = tl.constexpr(128)
NOISE_GROUPS = tl.constexpr(16)  # to a tile where noise is computed, which takes many registers
_SCAN_GROUPS = tl.constexpr(64)  # to a tile elsewhere
_INFINITY = tl.constexpr(float("inf"))
_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The tokens' noise, as `engine.model.reference.sampling.gumbel_noise` defines it."""
    first = tl.load(key).to(tl.uint32)
    second = tl.load(key + 1).to(tl.uint32)
    bits = _hash(_hash(tokens.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Small values win the draw, and 1 - u would round them away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))


@triton.jit
def summarize(
    logits: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    group_stats: tl.tensor,
    group_ids: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Fills group_stats and group_ids. The grid is (rows, tiles of NOISE_GROUPS groups), so one row fills the card."""
    row = tl.program_id(0)
    groups = tl.program_id(1) * NOISE_GROUPS + tl.arange(0, NOISE_GROUPS)
    real = groups < GROUPS
    tokens = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, -_INFINITY)
    values = tl.where(values == values, values, _INFINITY)  # NaN then shows in the maximum
    maxima = tl.max(values, 1)
    finite = tl.abs(values) < _INFINITY
    scores = tl.where(finite, values, 0) - tl.where(tl.abs(maxima) < _INFINITY, maxima, 0)[:, None]
    scores = tl.where(finite, scores, -_INFINITY)
    temperature = tl.load(filters + 4 * row)
    group_stats += row * 3 * GROUPS + groups
    if temperature > 0:
        scores /= temperature
        tl.store(group_stats + GROUPS, tl.sum(tl.exp(scores), 1), real)
        scores += _gumbel_noise(keys + 2 * row, tokens)
    best = tl.max(scores, 1)
    tl.store(group_stats, maxima, real)
    tl.store(group_stats + 2 * GROUPS, best, real)
    tl.store(
        group_ids + row * 2 * GROUPS + groups, tl.min(tl.where(scores == best[:, None], tokens, _INT32_MAX), 1), real
    )


@triton.jit
def _swap_order(bits: tl.tensor) -> tl.tensor:
    """Converts between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & _INT32_MAX)


@triton.jit
def _to_ordinal(value: tl.tensor) -> tl.tensor:
    return _swap_order(value.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return _swap_order(ordinal.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _list_groups(group_list: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Writes the indices of the wanted groups to `group_list`, and returns how many there are."""
    tl.debug_barrier()
    tl.store(group_list + tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32))


@triton.jit
def _listed_tokens(
    group_list: tl.tensor, first: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The tokens of TILE listed groups, as [TILE, GROUP_SIZE]. Past the list's end, they are past the vocabulary."""
    index = first + tl.arange(0, TILE)[:, None]
    return tl.load(group_list + index, index < count, VOCAB) * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]


@triton.jit
def _top_k_threshold(row: tl.tuple, threshold: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Raises the threshold to the k-th logit, by bisection: first among the groups' maxima, which bound it.

    The first tile of the groups that remain stays in registers, so a usual top_k loads nothing in the loop.
    """
    logits, group_list, maxima, _, _ = row
    low = _to_ordinal(threshold)
    top = _to_ordinal(tl.max(maxima)) + 1
    high = top
    while high - low > 1:
        middle = (low + high) >> 1
        kept = tl.sum((maxima >= _from_ordinal(middle)).to(tl.int32))
        low = tl.where(kept >= top_k, middle, low)
        high = tl.where(kept > top_k, high, middle)
    count = _list_groups(group_list, (maxima >= _from_ordinal(low)) & (maxima > -_INFINITY))
    first_tokens = _listed_tokens(group_list, 0, count, VOCAB, _SCAN_GROUPS)
    first_values = tl.load(logits + first_tokens, first_tokens < VOCAB, -_INFINITY)
    high = top
    while high - low > 1:
        middle = (low + high) >> 1
        counts = (first_values >= _from_ordinal(middle)).to(tl.int32)
        for first in range(_SCAN_GROUPS, count, _SCAN_GROUPS):
            tokens = _listed_tokens(group_list, first, count, VOCAB, _SCAN_GROUPS)
            counts += (tl.load(logits + tokens, tokens < VOCAB, -_INFINITY) >= _from_ordinal(middle)).to(tl.int32)
        kept = tl.sum(counts)
        low = tl.where(kept >= top_k, middle, low)
        high = tl.where(kept > top_k, high, middle)
    return _from_ordinal(low)


@triton.jit
def _is_kept(values: tl.tensor, threshold: tl.tensor, STRICT: tl.constexpr) -> tl.tensor:
    return values > threshold if STRICT else values >= threshold


@triton.jit
def _sum_kept(row: tl.tuple, threshold: tl.tensor, STRICT: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    """The unnormalized probability of the tokens from the threshold up, or above it if STRICT."""
    logits, group_list, maxima, max_logit, temperature = row
    count = _list_groups(group_list, _is_kept(maxima, threshold, STRICT))
    acc = tl.zeros((_SCAN_GROUPS, GROUP_SIZE), tl.float32)
    tokens = _listed_tokens(group_list, 0, count, VOCAB, _SCAN_GROUPS)
    for first in range(0, count, _SCAN_GROUPS):
        values = tl.load(logits + tokens, tokens < VOCAB, -_INFINITY)
        tokens = _listed_tokens(group_list, first + _SCAN_GROUPS, count, VOCAB, _SCAN_GROUPS)  # while those load
        acc += tl.where(_is_kept(values, threshold, STRICT), tl.exp((values - max_logit) / temperature), 0)
    return tl.sum(acc)


@triton.jit
def _draw_kept(
    row: tl.tuple, draw: tl.tuple, threshold: tl.tensor, STRICT: tl.constexpr, VOCAB: tl.constexpr
) -> tl.tensor:
    """The token with the best score among those from the threshold up, or above it if STRICT.

    A group's best score bounds all of its tokens'. So only groups that reach the best kept winner are read again.
    """
    logits, group_list, maxima, max_logit, temperature = row
    key, group_scores, winner_logits = draw
    to_beat = tl.max(tl.where(_is_kept(winner_logits, threshold, STRICT), group_scores, -_INFINITY))
    count = _list_groups(group_list, _is_kept(maxima, threshold, STRICT) & (group_scores >= to_beat))
    best = tl.full((NOISE_GROUPS, GROUP_SIZE), -_INFINITY, tl.float32)
    winners = tl.zeros((NOISE_GROUPS, GROUP_SIZE), tl.int32)
    for first in range(0, count, NOISE_GROUPS):
        tokens = _listed_tokens(group_list, first, count, VOCAB, NOISE_GROUPS)
        values = tl.load(logits + tokens, tokens < VOCAB, -_INFINITY)
        scores = tl.where(_is_kept(values, threshold, STRICT), (values - max_logit) / temperature, -_INFINITY)
        scores += _gumbel_noise(key, tokens)
        winners = tl.where(scores > best, tokens, winners)
        best = tl.maximum(best, scores)
    return tl.min(tl.where(best == tl.max(best), winners, _INT32_MAX))


@triton.jit
def pick(
    logits: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    group_stats: tl.tensor,
    group_ids: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each row's token to out [rows]. One program takes a row, with all its groups' numbers in registers.

    Min-p and top-k become a threshold on the logits. Top-p is by rejection: a winner outside the nucleus rules out all
    tokens that are no likelier, and the draw is repeated among the rest.
    """
    index = tl.program_id(0)
    groups = tl.arange(0, BLOCK)
    real = groups < GROUPS
    logits += index * VOCAB
    group_stats += index * 3 * GROUPS + groups
    group_ids += index * 2 * GROUPS
    temperature = tl.load(filters + 4 * index)
    min_p = tl.load(filters + 4 * index + 1)
    top_k = tl.load(filters + 4 * index + 2).to(tl.int32)
    top_p = tl.load(filters + 4 * index + 3)
    maxima = tl.load(group_stats, real, -_INFINITY)
    relative_scores = tl.load(group_stats + 2 * GROUPS, real, 0)
    winners = tl.load(group_ids + groups, real, _INT32_MAX)
    max_logit = tl.max(maxima)
    token = -1
    if tl.abs(max_logit) < _INFINITY:
        offsets = (maxima - max_logit) / tl.where(temperature > 0, temperature, 1)
        group_scores = offsets + relative_scores
        token = tl.min(tl.where(group_scores == tl.max(group_scores), winners, _INT32_MAX))
        if (temperature > 0) & ((min_p > 0) | (top_k < VOCAB) | (top_p < 1)):
            row = (logits, group_ids + GROUPS, maxima, max_logit, temperature)
            draw = (keys + 2 * index, group_scores, tl.load(logits + winners, winners < VOCAB, -_INFINITY))
            group_sums = tl.exp(offsets) * tl.load(group_stats + GROUPS, real, 0)
            total = tl.sum(group_sums)
            threshold = tl.where(min_p > 0, max_logit + temperature * tl.log(tl.maximum(min_p, 1e-37)), -_INFINITY)
            if top_k < VOCAB:
                threshold = _top_k_threshold(row, threshold, top_k, VOCAB)
            if threshold > -_INFINITY:
                token = _draw_kept(row, draw, threshold, False, VOCAB)
                if top_p < 1:
                    total = _sum_kept(row, threshold, False, VOCAB)
            undecided = top_p < 1
            while undecided:
                logit = tl.load(logits + token)
                # The groups that hold a likelier token bound those tokens' sum, which often spares reading them.
                undecided = (logit < max_logit) & (tl.sum(tl.where(maxima > logit, group_sums, 0)) >= top_p * total)
                if undecided:
                    undecided = _sum_kept(row, logit, True, VOCAB) >= top_p * total
                if undecided:
                    token = _draw_kept(row, draw, logit, True, VOCAB)
    tl.store(out + index, token)
