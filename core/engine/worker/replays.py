"""The captured graphs, and the one place where work is either replayed or launched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch

from engine.spec.kernel import Phase
from engine.worker.buckets import Bucket


class GraphKey(NamedTuple):
    """Names a graph: a part of a step, at one padded size."""

    part: str
    phase: Phase
    size: int


def graph_key(part: str, bucket: Bucket | None) -> GraphKey | None:
    return GraphKey(part, bucket.phase, bucket.tokens) if bucket else None


class Replays:
    """All graphs share one memory pool, so work with a key must leave its results in tensors that outlive it."""

    def __init__(self) -> None:
        self.graphs: dict[GraphKey, Callable[[], object]] = {}
        self._capturing = False

    def run(self, key: GraphKey | None, work: Callable[[], object]) -> None:
        """Replays the key's graph, or else launches the work."""
        if key and self._capturing:
            if key not in self.graphs:
                self.graphs[key] = self._record(work)
        elif key and key in self.graphs:
            self.graphs[key]()
        else:
            work()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Meanwhile, work with a key is captured and not run."""
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    @cached_property
    def _stream_and_pool(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _record(self, work: Callable[[], object]) -> Callable[[], object]:
        # `torch.cuda.graph` would also empty the allocator's cache for each of a hundred graphs.
        stream, pool = self._stream_and_pool
        graph = torch.cuda.CUDAGraph()
        if torch.distributed.is_initialized():
            torch.cuda.synchronize()  # no collective may be in flight
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # RCCL has threads of its own
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
