"""The work lists cover every key and every query once, within the bounds that the host allocates."""

import random
from collections import defaultdict

import pytest

from engine.model.ops.batches import make_batch, make_captured
from engine.plugin import Span
from engine_kernels.attention.metadata import list_query_blocks
from engine_kernels.attention.split_kv import SplitKV
from support.plugins import DEVICE


def make(rows, captured):
    spans = [Span(len(rows) - 1 - index, *row) for index, row in enumerate(rows)]
    return make_captured(spans, 256, DEVICE, tokens=200, rows=150) if captured else make_batch(spans, 256, DEVICE)


def plan(batch, target_splits, window=None):
    sizes = {"num_heads": 1, "size": 16, "page_size": 256, "block_n": 32, "query_len": 1, "new_keys": 0}
    return SplitKV(target_splits=target_splits, window=window, **sizes).plan(batch)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    "lengths",
    [[9000], [0], [1536] * 44, [*random.Random(0).choices(range(300), k=290), 20000, 3000]],
    ids=["one long", "no keys", "the most partial results", "many"],
)
def test_kv_splits(lengths, window, captured):
    splits = plan(make([*((length, 1) for length in lengths), (5000, 9)], captured), 66, window)
    found = defaultdict(list)
    for item, (num_splits, split, row, req_index, position, start, end, _) in enumerate(splits.items.tolist()):
        if num_splits:
            assert (req_index, position) == (len(lengths) - row, lengths[row])
            assert splits.row_items[row].tolist() == [item - split, num_splits]
            assert num_splits == 1 or item < len(splits.partial_out)
            found[row].append(range(start, end))
    assert sorted(found) == list(range(len(lengths)))
    for row, length in enumerate(lengths):
        oldest = max(length + 1 - window, 0) if window else 0
        assert [key for keys in found[row] for key in keys] == list(range(oldest, length))


def test_one_long_row_among_padding_gets_all_the_splits_and_a_window_is_split_alone():
    batch = make([(66 * 64, 1), (0, 30)], captured=True)
    assert plan(batch, 66).row_items[0].tolist() == [0, 66]
    assert plan(batch, 66, window=321).row_items[0].tolist() == [0, 10]


@pytest.mark.parametrize("captured", [False, True])
def test_query_blocks(captured):
    rows = [(7, 1), (9, 1), (40, 700), *((index, 2 + index % 30) for index in range(140))]
    batch = make(rows, captured)
    starts = batch.cu_seqlens_q.tolist()
    expected = [
        [block, row, len(rows) - 1 - row, cached, starts[row], new]
        for row, (cached, new) in enumerate(rows)
        for block in reversed(range(-(-3 * new // 64)))
        if new > 1
    ]
    items = list_query_blocks(batch, 64, group=3)
    assert items[: len(expected), 1:7].tolist() == expected
    assert items[:, 0].tolist() == [len(expected)] * len(expected) + [0] * (len(items) - len(expected))


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        ([], []),
        ([0], []),
        ([100], [(1, 4)]),
        ([180, 65, 0, 70], [(1, 4), (1, 3), (3, 1), (3, 0)]),
        ([22], [(1, 4), (1, 3), (1, 2), (1, 1), (1, 0)]),  # its three queries straddle two blocks
    ],
)
def test_query_blocks_before_the_first_token_that_is_read_are_left_out(read, expected):
    batch = make([(7, 1), (40, 100), (0, 60), (3, 30)], captured=False)
    items = list_query_blocks(batch, 64, 3, batch.positions.new_tensor(read)).tolist()
    assert [(row, block) for count, block, row, *_ in items if count] == expected
