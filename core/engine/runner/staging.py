"""Moves all of a step's small inputs to the device in one copy."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int32] | NDArray[np.int64] | list[int]

_ALIGNMENT = 4  # 16 bytes: Triton compiles again for a pointer that is less aligned


class Staging:
    """Sections of the same sizes land at the same addresses, which is what a graph needs."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._device = torch.zeros(capacity, dtype=torch.int32, device=device)
        # Two, because the copy for the step in flight may not have started when the next is written.
        self._hosts = [torch.zeros(capacity, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)]

    def upload(self, sections: Sequence[Integers]) -> list[Tensor]:
        self._hosts.reverse()
        host, views, end = self._hosts[0].numpy(), [], 0
        for section in sections:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = start + len(section)
            host[start:end] = section
            views.append(self._device[start:end])
        self._device[:end].copy_(self._hosts[0][:end], non_blocking=True)
        return views


def upload_bytes(values: bytes, device: torch.device) -> Tensor:
    host = torch.empty(len(values), dtype=torch.uint8, pin_memory=device.type == "cuda")
    host.numpy()[:] = np.frombuffer(values, np.uint8)
    return host.to(device, non_blocking=True)


def upload(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """For what few steps need. PyTorch keeps the pinned copy until it is read. Does not wait for the device."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
