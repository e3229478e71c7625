"""What attention kernels share: the running softmax, and the split of a context among programs.

Scores are in base 2. The running state is each query's highest score, its sum of weights, and its weighted
sum of values.
"""

import triton
import triton.language as tl

# Finite, so that a query that has seen no key yet gives no NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, sums: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    """left · right + sums. Waves share out the rows of a dot's left side, so few queries do better on its right."""
    if FLIPPED:
        return tl.dot(right.T, left.T, None if sums is None else sums.T, input_precision="ieee").T
    else:
        return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def accumulate(
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    FLIPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`scale` is for all the scores, or for each query's. It comes last, where it fuses with a subtraction."""
    scales = tl.zeros(highest.shape, tl.float32) + scale
    new_highest = tl.maximum(highest, tl.max(scores, 1) * scales)
    weights = tl.exp2(scores * scales[:, None] - new_highest[:, None])
    decay = tl.exp2(highest - new_highest)
    sums = product(weights.to(values.dtype), values, sums * decay[:, None], FLIPPED)
    return new_highest, total * decay + tl.sum(weights, 1), sums


@triton.jit
def split_context(
    history: tl.tensor, context: tl.tensor, most: tl.tensor, SHARES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many programs a row's history gets, and how many keys each of them.

    The batch's `context` tokens make SHARES equal shares, and a row gets programs by its length. So one long
    request among short ones is still spread over the card, and the grid depends on nothing but the row count.
    """
    share = tl.maximum(tl.load(context) // SHARES, KEYS)
    wanted = tl.minimum(tl.maximum((history + share // 2) // share, 1), most)
    span = tl.maximum(tl.cdiv(history, wanted * KEYS), 1) * KEYS
    return tl.maximum(tl.cdiv(history, span), 1), span


@triton.jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """This program's share of a row. A job is COLUMNS of one head, whose splits it takes SPLITS at a time."""
    PIECES: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    for job in range(tl.program_id(1), HEADS * PIECES, tl.num_programs(1)):
        head, columns = tl.program_id(0) * HEADS + job // PIECES, job % PIECES * COLUMNS + tl.arange(0, COLUMNS)
        # Each line of the tile has a running state of its own, so that no load waits for another.
        highest, total = tl.full((SPLITS, 1), NO_SCORE, tl.float32), tl.zeros((SPLITS, 1), tl.float32)
        sums = tl.zeros((SPLITS, COLUMNS), tl.float32)
        for first in range(0, count, SPLITS):
            splits = first + tl.arange(0, SPLITS)[:, None]
            places, inside = head * most + splits, splits < count
            mass = tl.load(masses + places, inside, -float("inf"))
            values = tl.load(parts + places * SIZE + columns[None, :], inside & (columns < SIZE)[None, :], 0)
            higher = tl.maximum(highest, mass)
            decay, weight = tl.exp2(highest - higher), tl.exp2(mass - higher)
            highest, total, sums = higher, total * decay + weight, sums * decay + values * weight
        shares = tl.exp2(highest - tl.max(highest))
        tl.store(out + head * SIZE + columns, tl.sum(sums * shares, 0) / tl.sum(total * shares), columns < SIZE)


@triton.jit
def _rounds(
    count: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """How often a program of `_merge` waits for memory."""
    return tl.cdiv(HEADS * ((SIZE + COLUMNS - 1) // COLUMNS), tl.num_programs(1)) * tl.cdiv(count, SPLITS)


@triton.jit(do_not_specialize=["most"])
def merge_splits(
    parts: tl.tensor,
    masses: tl.tensor,
    positions: tl.tensor,
    context: tl.tensor,
    out: tl.tensor,
    most: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    RUN: tl.constexpr,
    SHARES: tl.constexpr,
    KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Averages parts [rows, HEADS, most, SIZE] by the base-2 masses [rows, HEADS, most], into out.

    For a row of RUN tokens, HEADS counts those of all of them. A tile has AT_ONCE elements. Many rows have few splits
    and few programs each, which suits a WIDE tile; a long row with the card to itself does better with a NARROW one.
    """
    count, _ = split_context(tl.load(positions + tl.program_id(0) * RUN) + OWN, context, most, SHARES, KEYS)
    if count > 1:
        FEW: tl.constexpr = AT_ONCE // WIDE
        MANY: tl.constexpr = AT_ONCE // NARROW
        if NARROW < WIDE and _rounds(count, HEADS, SIZE, MANY, NARROW) < _rounds(count, HEADS, SIZE, FEW, WIDE):
            _merge(parts, masses, out, count, most, HEADS, SIZE, MANY, NARROW)
        else:
            _merge(parts, masses, out, count, most, HEADS, SIZE, FEW, WIDE)


@triton.jit
def store_split(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    split: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """`heads` counts through all rows. A row with one split goes straight to `out`."""
    columns = tl.arange(0, sums.shape[1])[None, :]
    inside = real[:, None] & (columns < SIZE)
    result = sums / total[:, None]
    if count == 1:
        tl.store(out + heads[:, None] * SIZE + columns, result, inside)
    else:
        places = heads * most + split
        tl.store(parts + places[:, None] * SIZE + columns, result, inside)
        tl.store(masses + places, highest + tl.log2(total), real)


@triton.jit
def find_block(
    starts: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Which row a block of queries belongs to, and its number in that row. A token is GROUP queries.

    Each row is allotted one block more than its share, so a search of `starts` is enough to find it.
    """
    origin = tl.load(starts + first_row)
    low, high = 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = (tl.load(starts + first_row + middle) - origin) * GROUP // QUERIES + middle <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return first_row + low, block - (tl.load(starts + first_row + low) - origin) * GROUP // QUERIES - low
