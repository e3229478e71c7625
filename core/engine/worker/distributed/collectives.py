"""Collectives for TP, DCP and EP, and transfers between pipeline stages, through torch.distributed."""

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


class Subgroup:
    """A `DataParallelGroup` or a `ContextParallelGroup` on torch.distributed."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        dist.all_gather_into_tensor(out, own, group=self._group)

    def reduce_scatter(self, out: Tensor, partial: Tensor) -> None:
        dist.reduce_scatter_tensor(out, partial, group=self._group)

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        dist.all_to_all_single(out, parts, group=self._group)


class Collectives:
    """One rank's process groups. `rank` counts among those that step together. "nccl" is RCCL on a ROCm build."""

    def __init__(
        self, backend: str, store: Any, *, rank: int, tensor_size: int, stages: int, replicas: int = 1
    ) -> None:
        self._backend = backend
        self._rank = rank
        self._size = tensor_size
        self._ranks = range(tensor_size * stages * replicas)
        dist.init_process_group(backend, store=store, rank=rank, world_size=len(self._ranks), timeout=_TIMEOUT)
        self._group = self._neighbours(tensor_size)

    def _neighbours(self, size: int) -> Any:
        return self._own_group([self._ranks[first:][:size] for first in self._ranks[::size]])

    def _own_group(self, partition: list[range]) -> Any:
        """This rank's group in a partition of the ranks. torch.distributed needs every rank to make every group."""
        if len(partition) == 1:
            return dist.group.WORLD
        groups = [dist.new_group(list(members), timeout=_TIMEOUT) for members in partition]
        return next(group for group, members in zip(groups, partition, strict=True) if self._rank in members)

    def across_replicas(self) -> Subgroup:
        return Subgroup(self._own_group([self._ranks[first :: self._size] for first in range(self._size)]))

    def sharing_context(self, size: int) -> Subgroup:
        return Subgroup(self._group if size == self._size else self._neighbours(size))

    def count_ranks(self, device: torch.device) -> int:
        """Counts the ranks with an all-reduce, as a first test of the backend."""
        ones = torch.ones(1, device=device)
        dist.all_reduce(ones)
        return int(ones.item())

    def all_reduce(self, partial: Tensor) -> None:
        dist.all_reduce(partial, group=self._group)

    def all_gather(self, own: Tensor) -> list[Tensor]:
        parts = list(own.new_empty(self._size, *own.shape).unbind())
        dist.all_gather(parts, own, group=self._group)
        return parts

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        dist.all_to_all_single(out, parts, group=self._group)

    def broadcast(self, values: Tensor) -> None:
        dist.broadcast(values, self._rank // self._size * self._size, group=self._group)

    def send(self, hidden_states: Tensor) -> None:
        dist.send(hidden_states.cpu() if self._backend == "gloo" else hidden_states, self._rank + self._size)

    def receive(self, hidden_states: Tensor) -> None:
        buffer = torch.empty_like(hidden_states, device="cpu") if self._backend == "gloo" else hidden_states
        dist.recv(buffer, self._rank - self._size)
        hidden_states.copy_(buffer)
