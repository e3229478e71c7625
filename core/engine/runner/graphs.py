"""Captures decode steps as graphs, so that a step costs the host one launch."""

import torch

from engine.runner.runner import Runner
from engine.scheduling.step import Grant, Row, Step

_LARGEST = 512  # above it, the device needs longer for a step than the host does to launch one
_TOLERANCE = 1e-2  # of the largest logit; vendor libraries may sum in another order under capture


def graph_sizes(seats: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, _LARGEST, 32)]
    return [size for size in sizes if size < seats] + [min(seats, _LARGEST)]


def capture(runner: Runner, pages: int) -> tuple[dict[int, torch.cuda.CUDAGraph], list[int]]:
    """The graphs by size, and the sizes that disagree with an eager step. Other ranks rely on it to try them all."""
    pool, graphs, wrong = torch.cuda.graph_pool_handle(), {}, []
    # The largest first, so that the others fit in the memory that it leaves in the pool.
    for size in reversed(graph_sizes(runner.plan.seats)):
        rows = max(min(size, pages // 2), 1)
        first, second = (_trial(runner, rows, pages, position) for position in (0, 1))
        runner.decode(runner.inputs.build(first, size - rows))
        eager = runner.decode(runner.inputs.build(second, size - rows))[:rows].nan_to_num()
        torch.cuda.synchronize()  # the staging buffers take only two steps at a time
        inputs = runner.inputs.build(first, size - rows)
        graph = graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # RCCL has threads of its own
            result = runner.decode(inputs)

        # The second step has other inputs than those captured, which shows up whatever the graph has frozen.
        graph.replay()
        runner.inputs.build(second, size - rows)
        graph.replay()
        replayed = result[:rows].nan_to_num()
        if (replayed - eager).abs().max() > _TOLERANCE * eager.abs().max():
            wrong.append(size)
    return dict(sorted(graphs.items())), wrong


def _trial(runner: Runner, rows: int, pages: int, position: int) -> Step:
    plan = runner.plan
    position = min(position, plan.max_length - 1, pages * plan.page_size - 1)
    column = position // plan.page_size
    return Step(
        rows=[Row(seat, position, [(2 * seat + position) % plan.sampling.vocab_size], True) for seat in range(rows)],
        grants=[Grant(seat, column, [2 * seat + column]) for seat in range(rows)],
    )
