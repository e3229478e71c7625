"""Counts the kernel launches of a decode step, by running one on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.scheduler.step import Admission, NewBlocks, Row, Sampling, Step
from engine.spec.target import Toolchain
from engine.worker.buckets import Buckets
from engine.worker.model_runner import ModelRunner
from engine.worker.replays import GraphKey, Replays

_NUM_REQUESTS = (1, 16)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _TorchLaunches(TorchDispatchMode):
    """Counts PyTorch's operations that compute something on the device."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        on_device = isinstance(result, torch.Tensor) and result.is_meta and result.numel() > 0
        is_free = func.is_view or func.overloadpacket.__name__ in _ALLOCATIONS
        if on_device and not is_free:
            self.count += 1
        return result


class _CountingReplays(Replays):
    """Runs what graphs would hold, and counts its launches."""

    def __init__(self, toolchain: Toolchain) -> None:
        super().__init__()
        self._toolchain = toolchain
        self.launches = 0

    def run(self, key: GraphKey | None, work: Callable[[], object]) -> None:
        before = self._toolchain.launches
        with _TorchLaunches() as in_torch:  # type: ignore[no-untyped-call, unused-ignore]
            work()
        self.launches += in_torch.count + self._toolchain.launches - before


def count_launches(runner: ModelRunner, toolchain: Toolchain) -> dict[int, int]:
    """By number of requests: the launches inside a decode step's graph, with sampling and without collectives."""
    plan = runner.plan
    buckets = Buckets.for_plan(plan, prefill=False)
    runner.sampler.in_graphs = plan.sampler.capturable
    counts = {}
    for requests in _NUM_REQUESTS:
        step = _decode_step(requests, len(runner.builder.block_tables.groups))
        if not buckets.for_step(step):
            continue
        runner.buckets = buckets
        runner.replays = replays = _CountingReplays(toolchain)
        runner.forward(step)
        counts[requests] = replays.launches
    return counts


def _decode_step(requests: int, num_groups: int) -> Step:
    step = Step()
    for req_index in range(requests):
        step.rows.append(Row(req_index, 0, [0], True))
        step.admissions.append(Admission(req_index, Sampling(), [], []))
        step.new_blocks += [NewBlocks(req_index, group, 0, [0]) for group in range(num_groups)]
    return step
