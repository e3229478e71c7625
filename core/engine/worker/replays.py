"""The captured graphs, and the one place where work is either replayed or launched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class GraphKey(NamedTuple):
    part: str
    rows: int
    drafts: int


class Replays:
    def __init__(self) -> None:
        self.graphs: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self.pool: Any = None
        """While it is set, work that has no graph yet is captured."""

    def run(self, key: GraphKey | None, work: Callable[[], object]) -> None:
        """Work with a key reads and writes only tensors that stay where they are."""
        if key and self.pool and key not in self.graphs:
            self.graphs[key] = torch.cuda.CUDAGraph()
            # RCCL has threads of its own.
            with torch.cuda.graph(self.graphs[key], self.pool, capture_error_mode="thread_local"):
                work()
        if key and (graph := self.graphs.get(key)):
            graph.replay()
        else:
            work()
