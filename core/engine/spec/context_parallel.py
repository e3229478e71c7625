"""Decode context parallelism (DCP): the ranks of a group each cache a shard of every request's tokens."""

from typing import Protocol

from torch import Tensor


class ContextParallelGroup(Protocol):
    """The ranks that share a cache. They compute the same keys and values, but have other query heads.

    Position p is cached by rank p % size, as entry p // size of its shard. A block of the block table therefore holds
    size × page_size tokens, and is one page on each rank. All ranks make the same calls, on contiguous tensors of the
    same shapes.
    """

    rank: int
    size: int

    def all_gather_into(self, out: Tensor, own: Tensor) -> None:
        """Fills `out` with every rank's rows, by rank."""

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        """`parts` has an equal run of rows for each rank. Fills `out` with every rank's run for this one, by rank."""
