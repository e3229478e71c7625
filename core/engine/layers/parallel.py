"""Which part of a model one rank holds. A single GPU is rank 0 of 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.errors import EngineError

_UNITS = (128, 64, 32, 16, 8, 2, 1)


def _share(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


@dataclass(frozen=True)
class Parallel:
    rank: int = 0
    size: int = 1

    def share(self, count: int) -> range:
        return _share(count, self.rank, self.size)

    def share_columns(self, count: int) -> range:
        """Cuts at the coarsest edges that leave the ranks about even, so that few groups of scales are split."""
        for unit in _UNITS:
            largest = -(-count // (unit * self.size)) * unit
            if count % unit == 0 and count >= unit * self.size and (unit <= 8 or largest * self.size <= 1.15 * count):
                own = self.share(count // unit)
                return range(own.start * unit, own.stop * unit)
        raise EngineError(f"A layer of width {count} cannot occupy {self.size} ranks. Use fewer ranks.")

    def share_heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads. Ranks that outnumber the KV heads hold copies of them."""
        group = heads // kv_heads
        if self.size <= kv_heads:
            kv = self.share(kv_heads)
            return range(kv.start * group, kv.stop * group), kv
        if self.size > heads:
            raise EngineError(f"{heads} attention heads cannot occupy {self.size} ranks. Use fewer ranks.")
        head = next(head for head in range(kv_heads) if self.rank in _share(self.size, head, kv_heads))
        holders = _share(self.size, head, kv_heads)
        own = _share(group, holders.index(self.rank), len(holders))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def sum(self, partial: Tensor) -> None:
        """Adds up every rank's tensor, in place."""
        if self.size > 1:
            torch.distributed.all_reduce(partial)
