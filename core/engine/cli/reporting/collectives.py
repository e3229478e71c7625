"""Tests and times the backend's collectives by size: RCCL's, NCCL's or gloo's."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from engine.cli.reporting.job import Job, Row
from engine.cli.reporting.timing import seconds_a_call
from engine.platform.placement import Placement
from engine.utils.errors import EngineError
from engine.worker.distributed.collectives import Collectives, stay_on_loopback

_SIZES = [2**power for power in range(13, 28, 2)]  # bytes: from one token's hidden states to a large prefill's
_CALLS = 8


def rows(job: Job, placement: Placement) -> Iterator[Row]:
    """Every rank makes the same rows. With one GPU, they only show that the backend starts."""
    if job.store is None:
        raise EngineError("The ranks have no store to meet at.")
    device = placement.device
    on_gpu = device.type == "cuda"
    stay_on_loopback()
    backend = "nccl" if on_gpu else "gloo"
    group = Collectives(backend, job.store.connect(), rank=job.rank, tensor_size=job.ranks, stages=1)
    # Graphs come last: if their capture fails, the other rows have been sent.
    for in_graph in [False, True] if on_gpu else [False]:
        for nbytes in _SIZES[: 2 if job.quick else None if on_gpu else 5]:
            own = torch.full([nbytes // 2], job.rank + 1, dtype=torch.float16, device=device)
            if not in_graph:
                _require_right(group, own, job.ranks)
            own.zero_()  # so that repeated sums stay finite
            # With each call, the share of its size that crosses a rank's links.
            kinds: dict[str, tuple[Callable[[], object], float]] = {
                "all_reduce": (partial(group.all_reduce, own), 2 * (job.ranks - 1) / job.ranks),
                "all_gather": (partial(group.all_gather, own[: len(own) // job.ranks]), (job.ranks - 1) / job.ranks),
            }
            for name, (call, sent) in kinds.items():
                seconds = seconds_a_call([call] * _CALLS, device, in_graph=in_graph)
                yield {
                    "collective": name,
                    "ranks": job.ranks,
                    "bytes": nbytes,
                    "in_graph": in_graph,
                    "microseconds": round(seconds * 1e6, 1),
                    "bus_gb_per_second": round(sent * nbytes / seconds / 1e9, 3) if sent else 0,
                }


def _require_right(group: Collectives, own: torch.Tensor, ranks: int) -> None:
    parts, total = group.all_gather(own), own.clone()
    group.all_reduce(total)
    if any((part != rank + 1).any() for rank, part in enumerate(parts)):
        raise EngineError(f"An all-gather of {own.nbytes} bytes gave wrong values. Try NCCL_P2P_DISABLE=1.")
    if (total != ranks * (ranks + 1) // 2).any():
        raise EngineError(f"An all-reduce of {own.nbytes} bytes gave a wrong sum. Try NCCL_P2P_DISABLE=1.")
