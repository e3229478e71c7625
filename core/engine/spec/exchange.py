"""Dispatch and combine: how tokens reach experts that are spread over data-parallel replicas, and come back.

Every rank gets all replicas' tokens, routes them itself, and runs those of the experts that it holds.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from engine.spec.kernel import Kernel, Spec, dtype_name


class DataParallelGroup(Protocol):
    """The ranks that have the same place in each replica."""

    rank: int
    size: int

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        """Fills `out` with every rank's rows, by rank."""

    def reduce_scatter(self, out: Tensor, partial: Tensor) -> None:
        """Sums every rank's `partial`, and fills `out` with this rank's rows of the sum."""


class _ExchangeSpec(Spec, frozen=True, kw_only=True):
    last_base_field: ClassVar[str | None] = "dtype"
    hidden_size: int
    replicas: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.replicas * self.hidden_size * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.hidden_size} wide {dtype_name(self.dtype)}, among {self.replicas} replicas"


class DispatchSpec(_ExchangeSpec, frozen=True, kw_only=True):
    """Brings every replica's hidden states to each."""


class CombineSpec(_ExchangeSpec, frozen=True, kw_only=True):
    """Sums the replicas' expert results, and gives each the sums for its own tokens."""


class DispatchKernel(Kernel[DispatchSpec], ABC):
    """A transport for dispatch. All ranks of the group call it together, with the same `padded`."""

    @abstractmethod
    def __call__(self, x: Tensor, padded: int, group: DataParallelGroup) -> Tensor:
        """Returns [replicas × padded, hidden_size]: each replica's x, which may be empty, and then rows of zeros."""


class CombineKernel(Kernel[CombineSpec], ABC):
    """A transport for combine. All ranks of the group call it together."""

    @abstractmethod
    def __call__(self, partial: Tensor, out: Tensor, group: DataParallelGroup) -> None:
        """`partial` has dispatch's shape. Adds the first rows of this replica's part of the ranks' sum to `out`."""
