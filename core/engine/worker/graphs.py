"""Captures a graph for each bucket, and checks it against the same step launched eagerly."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import compress, pairwise

import torch
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import Admission, Draft, NewBlocks, Row, Sampling, Step
from engine.spec.cache_group import CacheGroup
from engine.worker.buckets import Bucket, Buckets
from engine.worker.model_runner import ModelRunner

_TOLERANCE = 1e-2  # of the largest logit; vendor libraries may sum in another order under capture
_TIMED_STEPS = 3
_TRIAL_ROWS = 4  # of a prefill


def capture(runner: ModelRunner, buckets: Buckets, blocks: Mapping[CacheGroup, int]) -> list[Bucket]:
    """Returns the buckets whose graphs disagree with an eager step. It tries them all, as the other ranks do."""
    trials = _Trials(runner.plan, blocks)
    to_capture = buckets.to_capture()
    # The verdicts stay on the device until the end, so that it runs one step while the host captures the next.
    verdicts = []
    for bucket in to_capture:
        # A graph is captured with other inputs than it is checked with, which shows up whatever it has frozen.
        if bucket.phase == "prefill":
            captured = trials.prefill(bucket, mixed=False)
            checked = [trials.prefill(bucket, mixed=True)]
        else:
            drafts = bucket.tokens // bucket.rows - 1
            captured = trials.decode(bucket.rows, drafts, position=0)
            checked = [captured, trials.decode(bucket.rows, drafts, position=1)]
        eager = _run(runner, checked, bucket)
        with runner.replays.capturing():
            _run(runner, [captured], bucket)
        replayed = _run(runner, checked, bucket)
        differs = [(a - b).abs().max() > _TOLERANCE * b.abs().max() for a, b in zip(replayed, eager, strict=True)]
        verdicts.append(torch.stack(differs).any())
    return list(compress(to_capture, torch.stack(verdicts).tolist()))


def _run(runner: ModelRunner, steps: list[Step], bucket: Bucket) -> list[Tensor]:
    """The results of the last step."""
    results = [runner.run_graphed_parts(step, bucket) for step in steps]
    return [result.nan_to_num_() for result in results[-1]]


def time_verifying(runner: ModelRunner, blocks: Mapping[CacheGroup, int]) -> list[float]:
    """The time of a step that drafts and verifies over that of a plain one, for 1 row and up."""
    plan, sizes = runner.plan, runner.buckets.verify_rows
    trials = _Trials(plan, blocks)
    costs = []
    for rows in sizes:
        verifying = _time(runner, trials.decode(rows, plan.drafts, position=1))
        costs.append(verifying / _time(runner, trials.decode(rows, 0, position=1)))
    return [costs[bisect_left(sizes, rows)] for rows in range(1, plan.verified_rows + 1)]


def _time(runner: ModelRunner, step: Step) -> float:
    step.admissions = [Admission(row.req_index, Sampling(), [], []) for row in step.rows]
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _TIMED_STEPS)]
    for end in ends:
        runner.launch(step)
        end.record()
        step.admissions = []
        step.new_blocks = []
    torch.cuda.synchronize()
    return float(min(before.elapsed_time(after) for before, after in pairwise(ends)))


class _Trials:
    """Made-up steps that fit the cache. All their tokens differ, so that they go to as many experts as real ones."""

    def __init__(self, plan: Plan, blocks: Mapping[CacheGroup, int]) -> None:
        self._plan = plan
        paged = [count for group, count in blocks.items() if group.paged]
        self._num_groups = len(paged)
        self._num_blocks = min(paged)
        self._longest = min(plan.max_length, self._num_blocks * plan.page_size)

    def decode(self, rows: int, drafts: int, position: int) -> Step:
        """A decode step, or with `drafts` a verify step."""
        room = min(self._longest, 2 + drafts)
        position = min(position, room - 1)
        columns = self._blocks_for(room)
        step = Step()
        for req_index in range(min(rows, self._num_blocks // columns)):
            first, *proposed = self._tokens((2 + drafts) * req_index + position, 1 + drafts)
            step.rows.append(Row(req_index, position, [first], True))
            step.new_blocks += self._new_blocks(req_index, req_index * columns, columns)
            if drafts:
                step.drafts.append(Draft(max(room - 2, 0), proposed))
        return step

    def prefill(self, bucket: Bucket, *, mixed: bool) -> Step:
        """One short prompt; or if `mixed`, rows of one token and two prompts that leave some padding."""
        lengths = [2]
        if mixed:
            spare = max(bucket.tokens - 3, 2)
            lengths = [1, 1, max(spare // 3, 1), spare - max(spare // 3, 1)][-min(bucket.rows, _TRIAL_ROWS) :]
        step = Step()
        tokens = blocks = 0
        for req_index, wanted in enumerate(lengths):
            free_slots = (self._num_blocks - blocks) * self._plan.page_size
            length = min(wanted, self._longest, free_slots, bucket.tokens - tokens)
            if length:
                step.rows.append(Row(req_index, 0, self._tokens(tokens + mixed, length), False))
                step.new_blocks += self._new_blocks(req_index, blocks, self._blocks_for(length))
                tokens += length
                blocks += self._blocks_for(length)
        step.rows.sort(key=lambda row: row.length > 1)
        step.rows[-bucket.logits :] = [row._replace(samples=True) for row in step.rows[-bucket.logits :]]
        return step

    def _tokens(self, first: int, count: int) -> list[int]:
        return [token % self._plan.vocab_size for token in range(first, first + count)]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._plan.page_size)

    def _new_blocks(self, req_index: int, first: int, count: int) -> list[NewBlocks]:
        return [NewBlocks(req_index, group, 0, list(range(first, first + count))) for group in range(self._num_groups)]
