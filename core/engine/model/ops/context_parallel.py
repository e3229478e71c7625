"""Stand-ins for the other ranks of a context-parallel group, so that one process can test and time a sharded kernel."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.context_parallel import ContextParallelGroup
from engine.spec.examples import MismatchError


@dataclass
class Mirror:
    """A group in which a rank gets back what it has sent. That is the right amount of work, with wrong results."""

    rank: int
    size: int

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        out.view(self.size, *own.shape).copy_(own)

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        out.copy_(parts)


class _Meeting:
    """What the threads of `run_ranks` share. Only the one with the `turn` runs, since an interpreter has one state."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Lock()
        self.barrier = threading.Barrier(size)
        self.sent: dict[int, dict[int, Tensor | None]] = defaultdict(dict)
        """By the number of the collective, and by rank."""


@dataclass
class _ThreadRank:
    """A `ContextParallelGroup` whose ranks are threads."""

    rank: int
    size: int
    meeting: _Meeting
    calls: int = 0

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        out.copy_(torch.cat(self.exchange(own)))

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        out.copy_(torch.cat([each.chunk(self.size)[self.rank] for each in self.exchange(parts)]))

    def exchange(self, own: Tensor | None) -> list[Tensor]:
        """Every rank's tensor. None says that a rank has finished."""
        meeting = self.meeting
        sent = meeting.sent[self.calls]
        sent[self.rank] = None if own is None else own.clone()
        meeting.turn.release()
        try:
            meeting.barrier.wait()
        finally:
            meeting.turn.acquire()
        meeting.sent.pop(self.calls, None)
        self.calls += 1
        if len({None if each is None else each.shape for each in sent.values()}) > 1:
            raise MismatchError("its ranks do not make the same collectives")
        return [each for _, each in sorted(sent.items()) if each is not None]


def run_ranks(size: int, work: Callable[[ContextParallelGroup], Tensor], device: torch.device) -> list[Tensor]:
    """Runs `work` as each rank of a group, in threads that take turns between collectives. Returns the results."""
    meeting = _Meeting(size)
    inference = torch.is_inference_mode_enabled()

    def run(rank: int) -> Tensor:
        group = _ThreadRank(rank, size, meeting)
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with meeting.turn, on_device, torch.inference_mode(inference):
            try:
                result = work(group)
                group.exchange(None)
            except BaseException:
                meeting.barrier.abort()
                raise
        return result

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    futures_by_blame = sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]


def shard_of(batch: Batch, group: ContextParallelGroup) -> Batch:
    """One rank's form of a batch that was made for whole blocks."""
    slots = batch.slot_mapping
    own = torch.where(slots % group.size == group.rank, slots // group.size, -1)
    return replace(batch, slot_mapping=own, dcp_group=group)


def vary_by_rank(queries: Tensor, batch: Batch) -> None:
    """Gives each rank of a group other queries, in place. Otherwise a mix-up of their heads would not show."""
    if batch.dcp_group and batch.dcp_group.rank:
        queries.copy_(queries.roll(batch.dcp_group.rank, dims=1))
