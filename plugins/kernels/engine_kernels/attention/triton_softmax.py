"""The online softmax that attention kernels share, and the merge of split-KV's partial results.

Scores are in base 2. For each query, `m_i` is the highest score so far, `l_i` the sum of exp2(score - m_i), and `acc`
the sum of the values under those weights. `lse` is m_i + log2(l_i).
"""

import math

import triton
import triton.language as tl

from engine_kernels.attention.triton_metadata import load_kv_split, load_num_splits
from engine_kernels.attention.triton_records import by_rank, store_records

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet gives no NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
MAX_SPLITS = tl.constexpr(128)
_FEW_SPLITS = tl.constexpr(16)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """left · right + acc. Waves divide the rows of a dot's left side, so few queries do better TRANSPOSED."""
    if TRANSPOSED:
        return tl.dot(right.T, left.T, None if acc is None else acc.T, input_precision="ieee").T
    else:
        return tl.dot(left, right, acc, input_precision="ieee")


@triton.jit
def initial_state(BLOCK_M: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """m_i, l_i and acc before any key."""
    m_i = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
    return m_i, tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, SIZE), tl.float32)


@triton.jit
def online_softmax(
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    scores: tl.tensor,
    qk_scale: tl.tensor,
    values: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in one tile of unscaled scores [queries, keys], with its values [keys, size].

    `qk_scale` is one number, or one for each query. It is applied last, where it fuses with a subtraction.
    """
    scales = tl.zeros(m_i.shape, tl.float32) + qk_scale
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scales)
    p = tl.exp2(scores * scales[:, None] - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    acc = dot(p.to(values.dtype), values, acc * alpha[:, None], TRANSPOSED)
    return m_new, l_i * alpha + tl.sum(p, 1), acc


@triton.jit
def add_sinks(
    state: tl.tuple, sinks: tl.tensor, heads: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in the sinks of these `heads`, if there are any: one more score for each `wanted` query, with no value."""
    m_i, l_i, acc = state
    if sinks is not None:
        scores = tl.load(sinks + heads, wanted, -float("inf")) * _LOG2_E
        m_new = tl.maximum(m_i, scores)
        alpha = tl.exp2(m_i - m_new)
        m_i, l_i, acc = m_new, l_i * alpha + tl.exp2(scores - m_new), acc * alpha[:, None]
    return m_i, l_i, acc


@triton.jit
def store_split(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    item: tl.tensor,
    row: tl.tensor,
    num_splits: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    state: tl.tuple,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Stores a split's result for some of its row's HEADS heads. A row's only split goes straight to any `out`."""
    m_i, l_i, acc = state
    l_i = tl.where(l_i == 0, 1, l_i)  # no key: a padding row, or a split that is behind this query's window
    result = acc / l_i[:, None]
    columns = tl.arange(0, acc.shape[1])[None, :]
    inside = real[:, None] & (columns < SIZE)
    if out is not None and num_splits == 1:
        tl.store(out + (row * HEADS + heads[:, None]) * SIZE + columns, result, inside)
    else:
        tl.store(partial_out + (item * HEADS + heads[:, None]) * SIZE + columns, result, inside)
        tl.store(partial_lse + item * HEADS + heads, m_i + tl.log2(l_i), real)


@triton.jit
def _average_few(
    lse_ptrs: tl.tensor,
    value_ptrs: tl.tensor,
    masks: tl.tuple,
    num_splits: tl.tensor,
    LSE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The average of a few splits, and its lse. A thread loads all splits of its columns, and needs no barrier."""
    real_heads, inside = masks
    lses, values = (), ()
    highest = tl.full(lse_ptrs.shape, NO_SCORE, tl.float32)
    for split in tl.static_range(BLOCK_SPLITS):
        lse = tl.load(lse_ptrs + split * LSE_STRIDE, real_heads & (split < num_splits), NO_SCORE)
        highest = tl.maximum(highest, lse)
        lses += (lse,)  # type: ignore[assignment]
        part = tl.load(value_ptrs + split * STRIDE, inside & (split < num_splits), 0)
        values += (part,)  # type: ignore[assignment]
    total = tl.zeros(lse_ptrs.shape, tl.float32)
    result = tl.zeros(value_ptrs.shape, tl.float32)
    for split in tl.static_range(BLOCK_SPLITS):
        weight = tl.exp2(lses[split] - highest)
        total += weight
        result += values[split] * weight
    return result * (1 / total), highest + tl.log2(total)


@triton.jit
def _average_many(
    lse_ptrs: tl.tensor,
    value_ptrs: tl.tensor,
    masks: tl.tuple,
    num_splits: tl.tensor,
    LSE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `_average_few`, with the splits divided among the threads."""
    real_heads, inside = masks
    splits = tl.arange(0, BLOCK_SPLITS)[:, None, None]
    lse = tl.load(lse_ptrs + splits * LSE_STRIDE, real_heads & (splits < num_splits), NO_SCORE)
    values = tl.load(value_ptrs + splits * STRIDE, inside & (splits < num_splits), 0)
    highest = tl.max(lse, 0, keep_dims=True)
    weights = tl.exp2(lse - highest)
    total = tl.sum(weights, 0, keep_dims=True)
    return tl.sum(values * (weights / total), 0, keep_dims=True), highest + tl.log2(total)


@triton.jit
def _merge_tiles(
    job: tl.tuple,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    RECORDS: tl.constexpr,
) -> None:
    """This program's tiles of one row. A tile is [BLOCK_SPLITS, heads, columns], and holds all their splits."""
    BLOCK_COLUMNS: tl.constexpr = min(TILE // BLOCK_SPLITS, BLOCK_SIZE)
    BLOCK_HEADS: tl.constexpr = TILE // BLOCK_SPLITS // BLOCK_COLUMNS
    COLUMN_TILES: tl.constexpr = (SIZE + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    partial_out, partial_lse, out, split, num_splits = job
    program = split * tl.num_programs(0) + tl.program_id(0)
    for tile in range(program, tl.cdiv(HEADS, BLOCK_HEADS) * COLUMN_TILES, num_splits * tl.num_programs(0)):
        heads = tile // COLUMN_TILES * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
        columns = tile % COLUMN_TILES * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, None, :]
        masks = (heads < HEADS, (heads < HEADS) & (columns < SIZE))
        source = (partial_lse + heads, partial_out + heads * SIZE + columns, masks, num_splits)
        if BLOCK_SPLITS <= _FEW_SPLITS:
            result, lse = _average_few(*source, HEADS, HEADS * SIZE, BLOCK_SPLITS)
        else:
            result, lse = _average_many(*source, HEADS, HEADS * SIZE, BLOCK_SPLITS)
        if RECORDS is None:
            tl.store(out + heads * SIZE + columns, result, masks[1])
        else:
            records, first_token, num_tokens = out
            tokens = first_token + heads // (RECORDS.ranks * RECORDS.heads)
            index = by_rank(tokens, heads % (RECORDS.ranks * RECORDS.heads), num_tokens, RECORDS)
            own = records + index * RECORDS.width
            store_records(own, columns, heads < HEADS, result, lse, RECORDS)


@triton.jit
def merge_row(
    job: tl.tuple,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    RECORDS: tl.constexpr,
) -> None:
    """This program's part of a row's merge. With RECORDS, the job's `out` is (records, first token, all tokens)."""
    num_splits = job[4]
    if num_splits <= 8:
        _merge_tiles(job, HEADS, SIZE, BLOCK_SIZE, 8, TILE, RECORDS)
    elif num_splits <= 16:
        _merge_tiles(job, HEADS, SIZE, BLOCK_SIZE, 16, TILE, RECORDS)
    else:
        _merge_tiles(job, HEADS, SIZE, BLOCK_SIZE, MAX_SPLITS, TILE, RECORDS)


@triton.jit
def merge_splits(
    items: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Averages partial_out [items, HEADS, SIZE] under exp2(partial_lse [items, HEADS]), into out [rows, HEADS, SIZE].

    The grid is (programs, items). The programs of a row's items divide its columns, so a row gets programs in
    proportion to its data. A tile of up to TILE elements holds all splits of its columns, so few make it wide.
    """
    item = tl.program_id(1)
    num_splits = load_num_splits(items, item)
    if num_splits > 1:
        split, row, _, _, _, _ = load_kv_split(items, item)
        first = (item - split) * HEADS
        job = (partial_out + first * SIZE, partial_lse + first, out + row * (HEADS * SIZE), split, num_splits)
        merge_row(job, HEADS, SIZE, BLOCK_SIZE, TILE, None)


@triton.jit
def fixed_softmax(
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor, scores: tl.tensor, qk_scale: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`online_softmax` that leaves m_i as it is, which saves a third of the vector instructions. Returns l_i and acc.

    m_i must be one of the query's own scores. Weights may then exceed 1, but bf16 has the exponents of fp32, so they
    lose nothing until they overflow. The caller must look for that, with `may_have_overflowed`.
    """
    p = tl.exp2(scores * qk_scale - m_i[:, None])
    return l_i + tl.sum(p, 1), dot(p.to(values.dtype), values, acc, False)


@triton.jit
def may_have_overflowed(l_i: tl.tensor) -> tl.tensor:
    """Whether any query's l_i is over 2⁶⁴ after `fixed_softmax`. That takes logits about 44 above the fixed one."""
    return tl.max(l_i) > 2.0**64
