"""The indexer: it caches a small key for each token, and lists the slots whose keys score best."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Batch, CacheSpec, Kernel, KVLayout, Norm, Spec
from engine_ops.sparse.rope import angles_of, rotate
from engine_ops.sparse.selection import Selection, rows_of, select


class IndexerSpec(Spec, frozen=True, kw_only=True):
    """A key is normed and pooled, and then gets RoPE at the position of the first token that it pools.

    Every token has a cache entry. With pooling, that is what a later step needs to finish its run: its key, any gates,
    and its cosines and sines. The run's last token has the pooled key in place of its own. So a prefix hit or a
    rejected draft may end anywhere. Keys stay in `dtype` beside an FP8 cache, since their rounding changes the choice.
    """

    last_base_field: ClassVar[str | None] = "drafts"
    selection: Selection
    norm: Norm
    layer_norm: bool
    """The keys get a LayerNorm before pooling. Otherwise they get an RMS norm after it, and so does each query head."""
    rotary_size: int
    """RoPE applies to so many first elements."""
    dtype: torch.dtype
    interleaved: bool = False
    mrope_section: tuple[int, int, int] | None = None
    """As in `PagedAttentionSpec`."""
    weighted: bool = False
    """Whether the heads have weights, or else count alike."""
    gated: bool = False
    """Pooling weighs each channel by a softmax over the run's gates, or else takes the mean."""
    drafts: int = 0

    @property
    def gate_size(self) -> int:
        return self.selection.size * self.gated

    @property
    def width(self) -> int:
        """The size of `projected`: the key, any gates, and any head weights."""
        return self.selection.size + self.gate_size + self.selection.heads * self.weighted

    @property
    def cache(self) -> CacheSpec:
        selection = self.selection
        size = selection.size + (self.gate_size + self.rotary_size if selection.pool > 1 else 0)
        return CacheSpec(vectors=1, size=size, page_size=selection.page_size, dtype=self.dtype)

    @property
    def token_bytes(self) -> int:
        selection = self.selection
        return max(selection.heads * selection.size * self.dtype.itemsize, 4 * selection.lists * selection.width)

    def describe(self) -> str:
        return self.selection.describe()


@dataclass(frozen=True, slots=True)
class IndexerWeights:
    """One layer's constants, in fp32."""

    rope: Tensor
    """[positions, rotary_size]: the cosines, then the sines."""
    norms: Tensor
    """[2, size]: the keys' norm weight, and then the LayerNorm's bias or else the queries' norm weight."""
    gate_bias: Tensor | None = None
    """[pool, size]: added to the gates, by a token's place in its run."""


class Indexer(Kernel[IndexerSpec]):
    """The indexer on any layout, through its `read` and `write`."""

    name = "indexer"
    capturable = False
    verifies = True

    def __init__(self, spec: IndexerSpec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    def __call__(
        self, queries: Tensor, projected: Tensor, weights: IndexerWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Caches the batch's keys, and returns the lists of `Selection`.

        queries is [tokens, heads × size] and projected [tokens, width]. Either may be some columns of a wider tensor.
        """
        self._store_keys(projected, weights, cache, batch)
        heads, head_weights = self.make_queries(queries, projected, weights, batch)
        return select(self.spec.selection, heads, head_weights, lambda slots: self.read_keys(cache, slots), batch)

    def read_keys(self, cache: Tensor, slots: Tensor) -> Tensor:
        return self.layout.read(cache, slots)[:, 0, : self.spec.selection.size]

    def make_queries(
        self, queries: Tensor, projected: Tensor, weights: IndexerWeights, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The query heads as they are scored, and their weights."""
        spec = self.spec
        size = spec.selection.size
        heads = queries.float().unflatten(1, (-1, size))
        if not spec.layer_norm:
            heads = functional.rms_norm(heads, (size,), weights.norms[1], spec.norm.epsilon)
        heads = rotate(heads, angles_of(weights.rope, batch, spec.mrope_section), interleaved=spec.interleaved)
        return heads.to(spec.dtype), projected[:, size + spec.gate_size :].float() if spec.weighted else None

    def _store_keys(self, projected: Tensor, weights: IndexerWeights, cache: Tensor, batch: Batch) -> None:
        spec = self.spec
        size = spec.selection.size
        pool = spec.selection.pool
        keys = projected[:, :size].float()
        if spec.layer_norm:
            keys = functional.layer_norm(keys, (size,), weights.norms[0], weights.norms[1], spec.norm.epsilon)
        angles = angles_of(weights.rope, batch, spec.mrope_section)
        if pool == 1:
            entries = self._finish(keys, angles, weights)
        else:
            entries = torch.cat([keys, projected[:, size : size + spec.gate_size], angles], dim=1).to(spec.dtype)
        real = batch.slot_mapping >= 0
        self.layout.write(cache, batch.slot_mapping[real].long(), entries[real, None])
        if pool == 1:
            return
        for row, block_ids, first in rows_of(batch):
            end = (first + row.stop - row.start) // pool * pool
            slots = spec.selection.slots(block_ids, torch.arange(first // pool * pool, end, device=keys.device))
            runs = self.layout.read(cache, slots).unflatten(0, (-1, pool))[:, :, 0]
            members, gates, angles = runs.float().split([size, spec.gate_size, spec.rotary_size], dim=2)
            if weights.gate_bias is None:
                pooled = members.mean(1)
            else:
                pooled = (members * (gates + weights.gate_bias).softmax(1)).sum(1)
            last = torch.cat([self._finish(pooled, angles[:, 0], weights), runs[:, -1, size:]], dim=1)
            self.layout.write(cache, slots[pool - 1 :: pool], last[:, None])

    def _finish(self, keys: Tensor, angles: Tensor, weights: IndexerWeights) -> Tensor:
        spec = self.spec
        if not spec.layer_norm:
            keys = functional.rms_norm(keys, keys.shape[1:], weights.norms[0], spec.norm.epsilon)
        return rotate(keys[:, None], angles, interleaved=spec.interleaved)[:, 0].to(spec.dtype)
