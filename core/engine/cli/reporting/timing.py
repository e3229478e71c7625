"""Times calls on a GPU or on the CPU."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from engine.planner.selftest.timing import time_calls

Calls = Sequence[Callable[[], object]]
_ROUNDS = 5


def seconds_a_call(calls: Calls, device: torch.device, *, in_graph: bool) -> float:
    """The median time of one call. A GPU's short calls need a graph, or their launches would set the time."""
    if in_graph and device.type == "cuda":
        return time_calls(calls)
    rounds = []
    for _ in range(1 + _ROUNDS):  # the first compiles
        began = time.perf_counter()
        for call in calls:
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        rounds.append(time.perf_counter() - began)
    return statistics.median(rounds[1:]) / len(calls)
