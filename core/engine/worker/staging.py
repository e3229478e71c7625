"""Sends a step's inputs to the device as named buffers, in one copy."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Indices = NDArray[np.int64]

NUMPY_DTYPES: dict[torch.dtype, type[Any]] = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
ALIGNMENT = 4  # in 32-bit words: Triton compiles again for a pointer that is not aligned to 16 bytes


class Positions(NamedTuple):
    """Tokens or rows, each given by its request and its position. Padding has position -1."""

    req_indices: Indices
    positions: Indices
    by_outcome: Indices | None = None
    """[outcomes, n]: the first n positions, for each number of pending draft tokens that the device may accept."""


class _Extent(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Buffers:
    """One step's buffers on the device, by name. Views are made on demand, so a replay makes none."""

    def __init__(self, words: Tensor, extents: dict[str, _Extent]) -> None:
        self._words = words
        self._extents = extents

    def __contains__(self, name: str) -> bool:
        return name in self._extents

    def __getitem__(self, name: str) -> Tensor:
        start, end, shape, dtype = self._extents[name]
        return self._words[start:end].view(dtype).view(shape)


class Staging:
    """Packs buffers one after the other in pinned memory, and copies them together.

    The same sizes in the same order give the same addresses, which is what a graph needs.
    """

    def __init__(self, num_words: int, accepted: Tensor, copies_per_step: int = 1) -> None:
        """`accepted` holds, by `req_index`, how many draft tokens the device accepted last."""
        self._accepted = accepted
        self._words = torch.zeros(num_words, dtype=torch.int32, device=accepted.device)
        # For two steps, because the copy for the step in flight may not have started when the next is written.
        self._pinned = deque(
            torch.zeros(num_words, dtype=torch.int32, pin_memory=accepted.is_cuda) for _ in range(2 * copies_per_step)
        )
        self._begin()

    def _begin(self) -> None:
        self._pinned.rotate()
        self._host = self._pinned[0].numpy()
        self._end = 0
        self._extents: dict[str, _Extent] = {}
        self._undecided: list[NDArray[Any]] = []

    def put(self, name: str, values: ArrayLike, dtype: torch.dtype = torch.int32, reserve: int = 0) -> None:
        """Adds a buffer. With `reserve`, it takes the room of so many entries, whatever its length."""
        array = np.ascontiguousarray(values, NUMPY_DTYPES[dtype])
        words = array.reshape(-1).view(np.int32)
        start = self._end
        self._host[start : start + len(words)] = words
        self._extents[name] = _Extent(start, start + len(words), array.shape, dtype)
        taken = max(len(words), reserve * math.prod(array.shape[1:]) * array.itemsize // 4)
        self._end = start + -(-taken // ALIGNMENT) * ALIGNMENT

    def vary(self, name: str, by_outcome: ArrayLike, req_indices: Indices) -> None:
        """Has the device choose a buffer's first entries, by how many draft tokens their requests accepted.

        `by_outcome` is [outcomes, len(req_indices), ...]. The host plans this step before it knows that number.
        """
        extent = self._extents[name]
        array = np.ascontiguousarray(by_outcome, NUMPY_DTYPES[extent.dtype])
        words = array.reshape(len(array), -1).view(np.int32)
        count = words.shape[1]
        owners = req_indices.repeat(count // len(req_indices))
        self._undecided.append(np.vstack([extent.start + np.arange(count), owners, words]))

    def put_at(
        self,
        name: str,
        values_at: Callable[[Indices, Indices], NDArray[Any]],
        where: Positions,
        dtype: torch.dtype = torch.int32,
        reserve: int = 0,
    ) -> None:
        """Adds a buffer whose entries are a function of request and position."""
        self.put(name, values_at(where.req_indices, where.positions), dtype, reserve)
        if where.by_outcome is not None and where.by_outcome.size:
            outcomes, count = where.by_outcome.shape
            owners = where.req_indices[:count]
            values = values_at(np.tile(owners, outcomes), where.by_outcome.ravel())
            self.vary(name, values.reshape(outcomes, count, -1), owners)

    def send(self) -> Buffers:
        """Starts the copy, and does not wait for it."""
        if self._undecided:
            self.put("undecided", np.hstack(self._undecided))
        self._words[: self._end].copy_(self._pinned[0][: self._end], non_blocking=True)
        buffers = Buffers(self._words, self._extents)
        if self._undecided:
            table = buffers["undecided"]
            chosen = table[2:].gather(0, self._accepted.index_select(0, table[1])[None])
            self._words.index_put_((table[0].long(),), chosen[0])
        self._begin()
        return buffers


def upload_bytes(values: bytes, device: torch.device) -> Tensor:
    host = torch.empty(len(values), dtype=torch.uint8, pin_memory=device.type == "cuda")
    host.numpy()[:] = np.frombuffer(values, np.uint8)
    return host.to(device, non_blocking=True)


def upload(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """A copy of its own, for what few steps need. PyTorch keeps the pinned memory until the device has read it."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
