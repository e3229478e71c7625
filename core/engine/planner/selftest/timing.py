"""Times calls of a kernel as a step would run them: in a graph."""

import statistics
from collections.abc import Callable, Sequence

import torch

_REPLAYS = 7


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one call, in seconds."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # RCCL has threads of its own
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / len(calls) / 1000
