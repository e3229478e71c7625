"""The compressor: it pools each finished run of tokens into an entry, and its indexer picks entries for each token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Batch, CacheSpec, Kernel, KVLayout, Norm, Spec
from engine_ops.compressed.entries import Entries, EntryCaches, narrowed, rotate_end
from engine_ops.sparse.selection import ReadKeys, Selection, rows_of, select


class CompressorSpec(Spec, frozen=True, kw_only=True):
    """entry = rope(norm(Σ softmax(gate + bias) × value)), by channel over a run's tokens, at its first position.

    A row of `projected` has a token's values and then its gates. With a `selection`, the same follows for the index
    keys, and then the indexer's head weights. The paged cache is a sliding window of such rows, without the weights.
    So an unfinished run needs no state of its own.
    """

    entries: Entries
    overlap: bool
    """An entry also pools the run before its own. Values and gates are then twice as wide: it takes their first halves
    from that run, and their second halves from its own."""
    rotary_size: int
    norm: Norm
    dtype: torch.dtype
    selection: Selection | None = None
    query_offset: int = 0
    """The columns of `queries` before the indexer's."""
    drafts: int = 0

    @property
    def window(self) -> int:
        """The tokens that an entry pools."""
        return self.entries.ratio * (1 + self.overlap)

    @property
    def pools(self) -> list[Entries]:
        """The entries, and then any index keys, which are never quantized."""
        if not self.selection:
            return [self.entries]
        return [self.entries, msgspec.structs.replace(self.entries, size=self.selection.size, dtype=self.dtype)]

    @property
    def cache(self) -> CacheSpec:
        size = sum(2 * (1 + self.overlap) * pool.size for pool in self.pools)
        return CacheSpec(vectors=1, size=size, page_size=self.entries.page_size, dtype=self.dtype)

    @property
    def width(self) -> int:
        """Of `projected`."""
        return self.cache.size + (self.selection.heads if self.selection else 0)

    @property
    def query_width(self) -> int:
        return self.query_offset + (self.selection.heads * self.selection.size if self.selection else 0)

    def describe(self) -> str:
        indexer = f"; indexer of {self.selection.describe()}" if self.selection else ""
        return f"{self.entries.ratio} tokens to an entry of {self.entries.size}{indexer}"


@dataclass(frozen=True, slots=True)
class CompressorWeights:
    """One layer's weights, in fp32. The tuples have a tensor for each of the spec's `pools`."""

    rope: Tensor
    """[positions, rotary_size]: the cosines, then the sines."""
    biases: tuple[Tensor, ...]
    """[ratio, the width of the gates]"""
    norms: tuple[Tensor, ...]


class Compressor(Kernel[CompressorSpec]):
    """The reference. A call returns the lists that `Selection` describes. Without one, they are [tokens, 1, 0]."""

    name = "compressor"
    capturable = False
    verifies = True

    def __init__(self, spec: CompressorSpec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    def pack(self, weights: CompressorWeights) -> Any:
        return weights

    def __call__(
        self,
        projected: Tensor,
        queries: Tensor,
        weights: CompressorWeights,
        caches: EntryCaches,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec = self.spec
        real = batch.positions >= 0
        self.layout.write(cache, batch.slot_mapping[real].long(), projected[real, None, : spec.cache.size])
        for block_ids, entry_block_ids, first, end in finished_entries(spec.entries, caches, batch):
            slots = spec.entries.slots(entry_block_ids, first, end)
            made = self._make_entries(cache, block_ids, first, end, weights)
            for pool, own_cache, entries in zip(spec.pools, caches.pools, made, strict=True):
                pool.layout.write(own_cache, slots, narrowed(entries.to(spec.dtype), pool.dtype))
        if not spec.selection:
            return batch.positions.new_empty(len(projected), 1, 0)
        return select(spec.selection, *self.selection_inputs(projected, queries, weights, caches, batch))

    def selection_inputs(
        self, projected: Tensor, queries: Tensor, weights: CompressorWeights, caches: EntryCaches, batch: Batch
    ) -> tuple[Tensor, Tensor, ReadKeys, Batch]:
        """The arguments of `select`, after its first."""
        spec = self.spec
        heads = queries[:, spec.query_offset :].unflatten(1, (-1, spec.pools[1].size))
        heads = rotate_end(heads, weights.rope[batch.positions]).to(spec.dtype)
        head_weights = projected[:, spec.cache.size :].float()
        return heads, head_weights, caches.pools[1].__getitem__, caches.batch_of(batch)

    def _make_entries(
        self, cache: Tensor, block_ids: Tensor, first: int, end: int, weights: CompressorWeights
    ) -> Iterator[Tensor]:
        """A range of one request's entries, [entries, 1, size], for each pool."""
        spec = self.spec
        ratio, page_size = spec.entries.ratio, spec.entries.page_size
        starts = torch.arange(first, end, device=cache.device) * ratio
        positions = starts[:, None] + torch.arange(ratio - spec.window, ratio, device=cache.device)
        exists = positions >= 0
        positions = positions.clamp(min=0)
        slots = block_ids[positions // page_size].long() * page_size + positions % page_size
        rows = self.layout.read(cache, slots.flatten()).view(*slots.shape, -1).float()
        parts = rows.split([2 * bias.shape[1] for bias in weights.biases], dim=2)
        for part, bias, norm in zip(parts, weights.biases, weights.norms, strict=True):
            values, gates = part.chunk(2, dim=2)
            gates = (gates + bias.repeat(1 + spec.overlap, 1)).masked_fill(~exists[..., None], -torch.inf)
            if spec.overlap:
                values, gates = (_own_halves(each, ratio) for each in (values, gates))
            pooled = (values * gates.softmax(1)).sum(1, keepdim=True)
            normed = functional.rms_norm(pooled, norm.shape, norm, spec.norm.epsilon)
            yield rotate_end(normed, weights.rope[starts])


def finished_entries(entries: Entries, caches: EntryCaches, batch: Batch) -> Iterator[tuple[Tensor, Tensor, int, int]]:
    """For each row that finishes any: its rows of the batch's block table and of the entries', and their range."""
    rows = zip(rows_of(batch), rows_of(caches.batch_of(batch)), strict=True)
    for (row, block_ids, position), (_, entry_block_ids, _) in rows:
        first, end = position // entries.ratio, (position + row.stop - row.start) // entries.ratio
        if first < end:
            yield block_ids, entry_block_ids, first, end


def _own_halves(rows: Tensor, ratio: int) -> Tensor:
    first, second = rows.chunk(2, dim=2)
    return torch.cat([first[:, :ratio], second[:, ratio:]], dim=1)
