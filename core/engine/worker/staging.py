"""Moves all of a step's small inputs to the device in one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int32] | NDArray[np.int64] | list[int]

_ALIGNMENT = 4  # 16 bytes: Triton compiles again for a pointer that is less aligned


class Choices(NamedTuple):
    """A section whose first values depend on how many drafts their seats accept, which only the device may know."""

    values: Integers
    by_outcome: NDArray[np.int32] | NDArray[np.int64]
    """[accepted drafts, values]"""
    seats: Integers

    @classmethod
    def among(cls, by_outcome: NDArray[np.int32] | NDArray[np.int64], seats: Integers) -> "Section":
        return cls(by_outcome[0], by_outcome, seats) if len(by_outcome) > 1 else by_outcome[0]


Section = Integers | Choices


class Staging:
    """Sections of the same sizes land at the same addresses, which is what a graph needs."""

    def __init__(self, capacity: int, device: torch.device, accepted: Tensor) -> None:
        self._accepted = accepted
        self._device = torch.zeros(capacity, dtype=torch.int32, device=device)
        # Two, because the copy for the step in flight may not have started when the next is written.
        self._hosts = [torch.zeros(capacity, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)]

    def upload(self, sections: Sequence[Section]) -> list[Tensor]:
        self._hosts.reverse()
        host, views, end = self._hosts[0].numpy(), [], 0
        undecided = []  # each value's place, its seat, and what it is for each outcome
        for section in sections:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            if isinstance(section, Choices):
                undecided.append(np.vstack([start + np.arange(len(section.seats)), section.seats, section.by_outcome]))
                section = section.values
            end = start + len(section)
            host[start:end] = section
            views.append(self._device[start:end])
        if undecided:
            start, table = end, np.hstack(undecided)
            end += table.size
            host[start:end] = table.ravel()
        self._device[:end].copy_(self._hosts[0][:end], non_blocking=True)
        if undecided:
            sent = self._device[start:end].view(table.shape)
            chosen = sent[2:].gather(0, self._accepted.index_select(0, sent[1])[None])
            self._device.index_put_((sent[0].long(),), chosen[0])
        return views


def upload_bytes(values: bytes, device: torch.device) -> Tensor:
    host = torch.empty(len(values), dtype=torch.uint8, pin_memory=device.type == "cuda")
    host.numpy()[:] = np.frombuffer(values, np.uint8)
    return host.to(device, non_blocking=True)


def upload(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """For what few steps need. PyTorch keeps the pinned copy until it is read. Does not wait for the device."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
