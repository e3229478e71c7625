"""Sampling without sorting.

`summarize` spreads over the card and reduces each group of WIDTH logits to a few numbers. Those settle a row
that has no filters. For the others, `pick` reads again only the groups whose maximum can still matter.

logits is [rows, VOCAB]. Per row and group, `floats` holds the maximum, then the mass and the best noisy score
relative to it; `integers` holds that score's token, then room for a list of groups.
"""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """As `engine.model.reference.sampling.gumbel_noise` defines it."""
    first, second = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Small values win the draw, and 1 - u would round them away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))


@triton.jit
def summarize(
    logits: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    groups = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    tokens = groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, -_INFINITY)
    values = tl.where(values == values, values, _INFINITY)  # NaN then shows in the maximum
    highest = tl.max(values, 1)
    usable = tl.abs(values) < _INFINITY
    scores = tl.where(usable, values, 0) - tl.where(tl.abs(highest) < _INFINITY, highest, 0)[:, None]
    scores = tl.where(usable, scores, -_INFINITY)
    temperature, real = tl.load(filters + 4 * row), groups < GROUPS
    floats += row * 3 * GROUPS + groups
    if temperature > 0:
        scores /= temperature
        tl.store(floats + GROUPS, tl.sum(tl.exp(scores), 1), real)
        scores += _noise(keys + 2 * row, tokens)
    best = tl.max(scores, 1)
    tl.store(floats, highest, real)
    tl.store(floats + 2 * GROUPS, best, real)
    tl.store(
        integers + row * 2 * GROUPS + groups,
        tl.min(tl.where(scores == best[:, None], tokens, _LAST), 1),
        real,
    )


@triton.jit
def _ordinal(x: tl.tensor) -> tl.tensor:
    """Swaps between a float's bits and an integer that sorts as the float does."""
    return x ^ ((x >> 31) & _LAST)


@triton.jit
def _from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return _ordinal(ordinal.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _list_groups(listing: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Writes the numbers of the live groups to `listing`, and returns how many there are."""
    tl.debug_barrier()
    tl.store(listing + tl.cumsum(live.to(tl.int32), 0) - 1, tl.arange(0, live.shape[0]), live)
    tl.debug_barrier()
    return tl.sum(live.to(tl.int32))


@triton.jit
def _listed(
    logits: tl.tensor,
    listing: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    index = first + tl.arange(0, AT_ONCE)[:, None]
    tokens = tl.load(listing + index, index < count, 0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(logits + tokens, (index < count) & (tokens < VOCAB), -_INFINITY), tokens


@triton.jit
def _top_k_floor(
    logits: tl.tensor,
    listing: tl.tensor,
    maxima: tl.tensor,
    floor: tl.tensor,
    top_k: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Raises the floor to the k-th logit by bisection: first among the groups' maxima, which bound it."""
    low = _ordinal(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    top = _ordinal(tl.max(maxima).to(tl.int32, bitcast=True)).to(tl.int64) + 1
    high = top
    while high - low > 1:
        middle = (low + high) >> 1
        above = tl.sum((maxima >= _from_ordinal(middle)).to(tl.int32))
        low = tl.where(above >= top_k, middle, low)
        high = tl.where(above > top_k, high, middle)
    count = _list_groups(listing, (maxima >= _from_ordinal(low)) & (maxima > -_INFINITY))
    high = top
    while high - low > 1:
        middle = (low + high) >> 1
        counts = tl.zeros((AT_ONCE, WIDTH), tl.int32)
        for first in range(0, count, AT_ONCE):
            values, _ = _listed(logits, listing, first, count, VOCAB, WIDTH, AT_ONCE)
            counts += (values >= _from_ordinal(middle)).to(tl.int32)
        above = tl.sum(counts)
        low = tl.where(above >= top_k, middle, low)
        high = tl.where(above > top_k, high, middle)
    return _from_ordinal(low)


@triton.jit
def _scan(
    logits: tl.tensor,
    listing: tl.tensor,
    maxima: tl.tensor,
    floor: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    STRICT: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mass of the tokens from the floor up (above it, if STRICT) and, given a key, the draw among them."""
    count, highest = _list_groups(listing, maxima > floor if STRICT else maxima >= floor), tl.max(maxima)
    masses = tl.zeros((AT_ONCE, WIDTH), tl.float32)
    best, winners = masses - _INFINITY, tl.zeros((AT_ONCE, WIDTH), tl.int32)
    for first in range(0, count, AT_ONCE):
        values, tokens = _listed(logits, listing, first, count, VOCAB, WIDTH, AT_ONCE)
        scores = tl.where(values > floor if STRICT else values >= floor, (values - highest) / temperature, -_INFINITY)
        masses += tl.exp(scores)
        if key is not None:
            scores += _noise(key, tokens)
            best, winners = tl.maximum(best, scores), tl.where(scores > best, tokens, winners)
    return tl.sum(masses), tl.min(tl.where(best == tl.max(best), winners, _LAST))


@triton.jit
def pick(
    logits: tl.tensor,
    filters: tl.tensor,
    keys: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One program a row. Top-p is by rejection: a winner outside the nucleus rules out all that are no likelier."""
    row, groups = tl.program_id(0), tl.arange(0, BLOCK)
    real = groups < GROUPS
    logits += row * VOCAB
    floats += row * 3 * GROUPS + groups
    integers += row * 2 * GROUPS
    key, listing = keys + 2 * row, integers + GROUPS
    temperature, min_p = tl.load(filters + 4 * row), tl.load(filters + 4 * row + 1)
    top_k, top_p = tl.load(filters + 4 * row + 2).to(tl.int32), tl.load(filters + 4 * row + 3)
    maxima = tl.load(floats, real, -_INFINITY)
    highest = tl.max(maxima)
    token = -1
    if tl.abs(highest) < _INFINITY:
        behind = (maxima - highest) / tl.where(temperature > 0, temperature, 1)
        scores = behind + tl.load(floats + 2 * GROUPS, real, 0)
        token = tl.min(tl.where(scores == tl.max(scores), tl.load(integers + groups, real, _LAST), _LAST))
        if temperature > 0:
            mass = tl.sum(tl.exp(behind) * tl.load(floats + GROUPS, real, 0))
            floor = tl.where(min_p > 0, highest + temperature * tl.log(tl.maximum(min_p, 1e-37)), -_INFINITY)
            if top_k < VOCAB:
                floor = _top_k_floor(logits, listing, maxima, floor, top_k, VOCAB, WIDTH, AT_ONCE)
            if floor > -_INFINITY:
                mass, token = _scan(logits, listing, maxima, floor, temperature, key, False, VOCAB, WIDTH, AT_ONCE)
            pending_drafts = top_p < 1
            while pending_drafts:
                value = tl.load(logits + token)
                ahead, _unused = _scan(logits, listing, maxima, value, temperature, None, True, VOCAB, WIDTH, AT_ONCE)
                pending_drafts = (ahead >= top_p * mass) & (value < highest)
                if pending_drafts:
                    ahead, token = _scan(logits, listing, maxima, value, temperature, key, True, VOCAB, WIDTH, AT_ONCE)
    tl.store(out + row, token)
