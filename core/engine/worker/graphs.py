"""Captures the steps that only decode, or verify drafts, as graphs, so that a model costs the host one launch."""

from bisect import bisect_left
from itertools import pairwise

import torch
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import Admission, Draft, NewBlocks, Row, Sampling, Step
from engine.worker.model_runner import ModelRunner

_LARGEST = 512  # above it, the device needs longer for a step than the host does to launch one
_TOLERANCE = 1e-2  # of the largest logit; vendor libraries may sum in another order under capture
_TIMED_STEPS = 3


def graph_sizes(plan: Plan) -> dict[int, list[int]]:
    """Numbers of rows, by the drafts that a row has room for."""
    plain = [1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, _LARGEST, 32)]
    verifying = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96]  # closer, since a padding row is several tokens
    kinds = {plan.drafts: (verifying, plan.verified_rows), 0: (plain, min(plan.max_num_seqs, _LARGEST))}
    return {drafts: [size for size in sizes if size < most] + [most] for drafts, (sizes, most) in kinds.items()}


def capture(runner: ModelRunner, pages: int) -> list[int]:
    """Returns the sizes that disagree with an eager step. Other ranks rely on it to try them all."""
    pool, wrong = torch.cuda.graph_pool_handle(), []
    shapes = [(size, drafts) for drafts, sizes in graph_sizes(runner.plan).items() for size in sizes]
    # The largest first, so that the others fit in the memory that it leaves in the pool.
    for size, drafts in sorted(shapes, key=lambda shape: -shape[0] * (1 + shape[1])):
        steps = [_trial(runner.plan, size, drafts, pages, position) for position in (0, 1)]
        eager = _rehearse(runner, steps, size)
        runner.replays.pool = pool
        # The second step has other inputs than those captured, which shows up whatever a graph has frozen.
        replayed = _rehearse(runner, steps, size)
        runner.replays.pool = None
        if any((a - b).abs().max() > _TOLERANCE * b.abs().max() for a, b in zip(replayed, eager, strict=True)):
            wrong.append(size)
    return wrong


def _rehearse(runner: ModelRunner, steps: list[Step], size: int) -> list[Tensor]:
    torch.cuda.synchronize()  # the staging buffers take only two steps at a time
    runner.rehearse(steps[0], size)
    return [result.nan_to_num_() for result in runner.rehearse(steps[1], size)]


def time_verifying(runner: ModelRunner, pages: int) -> list[float]:
    """The time of a step that drafts and verifies over that of a plain one, for 1 row and up."""
    plan = runner.plan
    sizes = runner.graph_sizes[plan.drafts]
    costs = [_time(runner, size, plan.drafts, pages) / _time(runner, size, 0, pages) for size in sizes]
    return [costs[bisect_left(sizes, rows)] for rows in range(1, plan.verified_rows + 1)]


def _time(runner: ModelRunner, rows: int, drafts: int, pages: int) -> float:
    step = _trial(runner.plan, rows, drafts, pages, 1)
    step.admissions = [Admission(row.req_index, Sampling(), [], []) for row in step.rows]
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _TIMED_STEPS)]
    for end in ends:
        runner.launch(step)
        end.record()
        step.admissions, step.new_blocks = [], []
    torch.cuda.synchronize()
    return float(min(before.elapsed_time(after) for before, after in pairwise(ends)))


def _trial(plan: Plan, rows: int, drafts: int, pages: int, position: int) -> Step:
    """All its tokens differ, so that they go to as many experts as real ones."""
    room = min(plan.max_length, pages * plan.page_size, 2 + drafts)
    position, columns = min(position, room - 1), -(-room // plan.page_size)
    step = Step()
    for req_index in range(min(rows, pages // columns)):
        first, *guess = (
            ((2 + drafts) * req_index + position + i) % plan.sampling.vocab_size for i in range(1 + drafts)
        )
        step.rows.append(Row(req_index, position, [first], True))
        step.new_blocks.append(NewBlocks(req_index, 0, 0, list(range(req_index * columns, (req_index + 1) * columns))))
        step.drafts += [Draft(max(room - 2, 0), guess)] if drafts else []
    return step
