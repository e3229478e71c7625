"""Collectives within a tensor-parallel group, and transfers between pipeline stages, through torch.distributed."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The frontend's supervisor ends a stuck run long before this, and says which rank is at fault.
_TIMEOUT = timedelta(days=1)


def stay_on_loopback() -> None:
    """Keeps the backends' own sockets off the network."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")


class Collectives:
    """One rank's process groups. `rank` counts within the replica. The backend "nccl" is RCCL on a ROCm build."""

    def __init__(self, backend: str, store: Any, *, rank: int, tensor_size: int, stages: int) -> None:
        self._backend = backend
        self._rank = rank
        self._size = tensor_size
        dist.init_process_group(backend, store=store, rank=rank, world_size=tensor_size * stages, timeout=_TIMEOUT)
        self._group: Any = dist.group.WORLD
        if stages > 1:
            members = [list(range(stage * tensor_size, (stage + 1) * tensor_size)) for stage in range(stages)]
            self._group = [dist.new_group(each, timeout=_TIMEOUT) for each in members][rank // tensor_size]

    def count_ranks(self, device: torch.device) -> int:
        """Counts the replica's ranks with an all-reduce, as a first test of the backend."""
        ones = torch.ones(1, device=device)
        dist.all_reduce(ones)
        return int(ones.item())

    def all_reduce(self, partial: Tensor) -> None:
        dist.all_reduce(partial, group=self._group)

    def all_gather(self, own: Tensor) -> list[Tensor]:
        parts = list(own.new_empty(self._size, *own.shape).unbind())
        dist.all_gather(parts, own, group=self._group)
        return parts

    def broadcast(self, values: Tensor) -> None:
        dist.broadcast(values, self._rank // self._size * self._size, group=self._group)

    def send(self, hidden_states: Tensor) -> None:
        dist.send(hidden_states.cpu() if self._backend == "gloo" else hidden_states, self._rank + self._size)

    def receive(self, hidden_states: Tensor) -> None:
        buffer = torch.empty_like(hidden_states, device="cpu") if self._backend == "gloo" else hidden_states
        dist.recv(buffer, self._rank - self._size)
        hidden_states.copy_(buffer)
