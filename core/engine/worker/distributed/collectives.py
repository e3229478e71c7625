"""The tensors that cross between the ranks of one replica, through torch.distributed."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The front's supervision ends a stuck run first, and says which rank is at fault.
_PATIENCE = timedelta(days=1)


def stay_on_loopback() -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")


def host_store(listener: socket.socket, ranks: int) -> Any:
    """Given only a port, the store would listen on every interface."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(host, port, ranks, True, _PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, ranks: int) -> Any:
    return dist.TCPStore(host, port, ranks, False, _PATIENCE)


class Collectives:
    """Ranks count within the replica. "nccl" is RCCL on a ROCm build."""

    def __init__(self, backend: str, store: Any, *, rank: int, tensor_size: int, stages: int) -> None:
        self._backend, self._rank, self._size = backend, rank, tensor_size
        dist.init_process_group(backend, store=store, rank=rank, world_size=tensor_size * stages, timeout=_PATIENCE)
        self._group: Any = dist.group.WORLD
        if stages > 1:
            members = [list(range(stage * tensor_size, (stage + 1) * tensor_size)) for stage in range(stages)]
            self._group = [dist.new_group(each, timeout=_PATIENCE) for each in members][rank // tensor_size]

    def count_ranks(self, device: torch.device) -> int:
        """A first all-reduce, over the whole replica."""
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

    def send(self, stream: Tensor) -> None:
        dist.send(stream.cpu() if self._backend == "gloo" else stream, self._rank + self._size)

    def receive(self, stream: Tensor) -> None:
        landing = torch.empty_like(stream, device="cpu") if self._backend == "gloo" else stream
        dist.recv(landing, self._rank - self._size)
        stream.copy_(landing)
