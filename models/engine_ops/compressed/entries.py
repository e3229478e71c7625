"""Compressed entries: where they lie in the cache, and the RoPE that they share with their queries."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from engine.plugin import Batch, CacheGroup, CacheSpec, KVLayout
from engine_ops.sparse.rope import rotate


class Entries(msgspec.Struct, frozen=True, kw_only=True):
    """A cache with one entry for each run of `ratio` tokens.

    An entry lies in the block of its last token, so it depends on no later block. A prefix hit can share it, and a
    rejected draft's is overwritten before any token sees it. A token at position p sees (p + 1) // ratio entries.
    """

    ratio: int
    size: int
    page_size: int
    """Tokens in a block of the cache."""
    dtype: torch.dtype

    @property
    def per_block(self) -> int:
        return -(-self.page_size // self.ratio)

    @property
    def group(self) -> CacheGroup:
        return CacheGroup("full", stride=self.ratio if self.ratio > self.page_size else 0)

    @property
    def layout(self) -> "Rows":
        return Rows(CacheSpec(vectors=1, size=self.size, page_size=self.per_block, dtype=self.dtype))

    def slots(self, block_ids: Tensor, first: int, end: int) -> Tensor:
        """The slots of a range of a request's entries, given its row of the block table."""
        last_tokens = (torch.arange(first, end, device=block_ids.device) + 1) * self.ratio - 1
        blocks = block_ids[last_tokens // self.page_size].long()
        return blocks * self.per_block + last_tokens % self.page_size // self.ratio


class EntryCaches(NamedTuple):
    """One layer's caches of entries. The batch that goes with them has the tables of another cache group."""

    block_table: Tensor
    entries: Tensor
    index_keys: Tensor | None = None

    @property
    def pools(self) -> list[Tensor]:
        return [self.entries] if self.index_keys is None else [self.entries, self.index_keys]

    def batch_of(self, batch: Batch) -> Batch:
        """The batch with this block table."""
        return replace(batch, block_table=self.block_table)


class Rows(KVLayout):
    """[slots, size]. Two operations share each such cache, so its layout is part of their contract."""

    name = "rows"

    def allocate(self, pages: int, device: torch.device) -> Tensor:
        return torch.empty(pages * self.spec.page_size, self.spec.size, dtype=self.spec.storage_dtype, device=device)

    def write(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        cache.index_copy_(0, slots, entries[:, 0].view(cache.dtype))

    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        return cache.index_select(0, slots).view(self.spec.dtype)[:, None]


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Values as a cache of this dtype holds them. They are normalised, so an FP8 cache needs no scale."""
    largest = torch.finfo(dtype).max
    return values.float().clamp(-largest, largest).to(dtype)


def rotate_end(x: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """Applies RoPE to neighbours at the end of each head of x, [tokens, heads, size]. The result is fp32."""
    cos, sin = cos_sin.tensor_split(2, dim=1)
    plain, rotary = x.float().tensor_split([x.shape[2] - cos_sin.shape[1]], dim=2)
    return torch.cat([plain, rotate(rotary, torch.cat([cos, -sin if inverse else sin], 1), interleaved=True)], dim=2)
