"""A tensor in a checkpoint, and the interface for reading one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor that the checkpoint must hold, and this rank's shard of it. `rows` and `columns` default to all."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    expert: int | None = None
    """Which expert to read, from a tensor of [experts, rows, columns]."""
    optional: bool = False
    kinds: tuple[str, ...] = FLOATS
    """The dtypes that it may have, as safetensors names them."""
    other_shapes: tuple[tuple[int, ...], ...] = ()
    """Further shapes that it may have. With any, the tensor is read whole."""

    @property
    def ranges(self) -> tuple[range, ...]:
        """The shard's range in each dimension."""
        if len(self.shape) == 2:  # a large model's plan asks this a hundred thousand times
            rows, columns = self.rows, self.columns
            return range(self.shape[0]) if rows is None else rows, range(self.shape[1]) if columns is None else columns
        sizes = self.shape if self.expert is None else self.shape[1:]
        parts = (self.rows, self.columns, None)
        return tuple(range(size) if part is None else part for size, part in zip(sizes, parts, strict=False))

    @property
    def wanted_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def count(self) -> int:
        """The number of elements in the shard."""
        return math.prod(self.wanted_shape)


class Reader(ABC):
    """The source of a layer's weights, for `Layer.load`."""

    invents = False
    """Whether it makes weights up, rather than reading them."""

    def __init__(self, device: torch.device, positions: int) -> None:
        self.device = device
        self.positions = positions
        """The longest context, in tokens, that a layer must prepare for."""

    @abstractmethod
    def holds(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this name."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a tensor in the checkpoint, if it has one of this name."""
        return None

    @abstractmethod
    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        """The shard, on the device, in `dtype` or else as it is stored."""

    def fetch_stacked(self, parts: Sequence[Stored]) -> Tensor:
        """Shards of one shape and dtype, as they are stored, along a new first dimension."""
        return torch.stack([self.fetch(part) for part in parts])

    def read(self, parts: Sequence[Stored], dtype: torch.dtype) -> Tensor:
        """The shards, concatenated along their rows."""
        tensors = [self.fetch(part, dtype) for part in parts]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
