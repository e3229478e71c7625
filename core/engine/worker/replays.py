"""The captured graphs, and the one place where work is either replayed or launched."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from engine.spec.kernel import Phase
from engine.worker.buckets import Bucket

_WATCHDOG_SECONDS = 0.15  # PyTorch's watchdog forgets finished collectives every 0.1 s


class GraphKey(NamedTuple):
    """Names a graph: a part of a step, at one padded size."""

    part: str
    phase: Phase
    size: int


def graph_key(part: str, bucket: Bucket | None) -> GraphKey | None:
    return GraphKey(part, bucket.phase, bucket.tokens) if bucket else None


@cache
def _capture_stream() -> torch.cuda.Stream:
    """The stream for captures. It runs a GEMM first, since hipBLASLt cannot make a stream's handle during a capture."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        square = torch.ones(64, 64, dtype=torch.float16, device="cuda")
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream


def _finish_collectives() -> None:
    """Waits for all collectives, since none may be in flight during a capture."""
    if not torch.distributed.is_initialized():
        return
    torch.cuda.synchronize()
    # An older watchdog polls the events of those that it still knows, and on ROCm that breaks the capture.
    if torch.distributed.get_backend() == "nccl" and torch.__version__ < "2.13":
        time.sleep(_WATCHDOG_SECONDS)


class Replays:
    """Graphs by key. They share one memory pool, so work with a key must leave its results in persistent tensors."""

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

    def clear(self) -> None:
        """Drops the graphs, and with them their memory pool."""
        self.graphs = {}
        vars(self).pop("_pool", None)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Meanwhile, work with a key is captured and not run."""
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Meanwhile, all work is launched."""
        graphs = self.graphs
        self.graphs = {}
        try:
            yield
        finally:
            self.graphs = graphs

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def _record(self, work: Callable[[], object]) -> Callable[[], object]:
        # `torch.cuda.graph` would also empty the allocator's cache for each of a hundred graphs.
        stream = _capture_stream()
        graph = torch.cuda.CUDAGraph()
        _finish_collectives()
        with torch.cuda.stream(stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # RCCL has threads of its own
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
