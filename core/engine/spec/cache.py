"""The paged KV cache: what it holds, and the one object that knows how it is laid out."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from engine.spec.kernel import Spec, dtype_name


class CacheSpec(Spec, frozen=True, kw_only=True):
    """Each token has one entry of [vectors, size]. For attention those are the keys, then the values."""

    last_base_field: ClassVar[str | None] = "dtype"
    vectors: int
    size: int
    page_size: int
    """Tokens in a block of the cache: vLLM's `block_size`. A page is a block."""
    dtype: torch.dtype

    @property
    def quantized(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype to allocate. FP8 is kept as bytes, since neither PyTorch nor Triton can index every flavour."""
        return torch.uint8 if self.quantized else self.dtype

    @property
    def summary(self) -> str:
        return f"{dtype_name(self.dtype) + ' ' if self.quantized else ''}blocks of {self.page_size}"

    def describe(self) -> str:
        return f"{self.vectors} × {self.size}, {self.summary}"


class KVLayout(ABC):
    """Allocates, writes and reads one layer's cache, so that no two parts can disagree about its shape."""

    name: str
    tolerance: float = 0
    """For a lossy layout: how far `read` may be from what was written, relative to a token's largest value."""

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec

    @property
    def page_bytes(self) -> int:
        """The size of one block."""
        return self.allocate(1, torch.device("meta")).nbytes

    @abstractmethod
    def allocate(self, pages: int, device: torch.device) -> Tensor:
        """A cache of so many blocks, with arbitrary contents. No reader may let an unwritten slot reach a result."""

    @abstractmethod
    def write(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        """Stores entries [tokens, vectors, size], of the spec's dtype, at the int64 `slots`."""

    @abstractmethod
    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        """The entries at the int64 `slots`, as [tokens, vectors, size] of the spec's dtype."""


def slots_of(block_ids: Tensor, length: int, page_size: int) -> Tensor:
    """The slots of a request's first `length` tokens, given its row of the block table."""
    positions = torch.arange(length, device=block_ids.device)
    return block_ids[positions // page_size].long() * page_size + positions % page_size
