"""Causal attention over a paged cache, with the QK norm, RoPE and cache write that precede it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.kernel import Kernel, Norm, Spec

_LSE_COLUMNS = 16  # room for the lse beside a head's partial result, and for alignment


class PagedAttentionSpec(Spec, frozen=True, kw_only=True):
    """Grouped-query attention: query head h reads key and value head h // (heads // kv_heads)."""

    last_base_field: ClassVar[str | None] = "drafts"
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    """RoPE applies to the first rotary_size elements of a head, pairing i with i + rotary_size / 2. 0: no RoPE."""
    scale: float
    dtype: torch.dtype
    cache: CacheSpec
    head_norm: Norm | None = None
    """The QK norm, applied to each query and key head before RoPE."""
    output_gate: bool = False
    """The projection ends with a gate for each query element; the result is multiplied by its sigmoid."""
    drafts: int = 0
    """The most draft tokens that a row can have: `num_speculative_tokens`, or 0. See `Batch.drafts`."""
    window: int | None = None
    """A feature: the sliding window. A token attends to this many tokens, its own included."""
    sinks: bool = False
    """A feature: each query head has an attention sink, which is one more score in the softmax, without a value."""
    value_norm: bool = False
    """A feature: `head_norm` also applies to each value head, without a weight."""
    mrope_section: tuple[int, int, int] | None = None
    """A feature: M-RoPE. `batch.inputs["rope_positions"]`, [tokens, 3], has each token's time, row and column, which
    index the RoPE table in place of `batch.positions`. Pair i takes axis i % 3 while i < 3 × mrope_section[i % 3],
    and otherwise the time."""
    two_way: bool = False
    """A feature: a token attends up to the position `batch.inputs["last_visible"]`, [tokens], and not only up to its
    own. That position is in the token's row, and never falls along it. A window still counts back from the token."""
    two_way_drafts: bool = False
    """A feature: in a verify batch, a token attends up to the last real token of its row, as in a block drafter."""
    dcp_size: int = 1
    """A feature: decode context parallelism. So many ranks, `batch.dcp_group`, each have `heads` queries for the one
    KV head, and cache a shard of it: see `ContextParallelGroup`. It excludes a window and two-way attention."""

    @property
    def width(self) -> int:
        """The output size of the QKV projection that feeds it."""
        return (self.heads * (1 + self.output_gate) + 2 * self.kv_heads) * self.head_size

    @property
    def token_bytes(self) -> int:
        exchanged = self.dcp_size * self.heads * (self.head_size + _LSE_COLUMNS) if self.dcp_size > 1 else 0
        return max(self.width, exchanged) * self.dtype.itemsize

    def describe(self) -> str:
        window = f", window of {self.window}" if self.window else ""
        shards = f", DCP {self.dcp_size}" if self.dcp_size > 1 else ""
        return f"{self.heads}/{self.kv_heads} heads of {self.head_size}{window}{shards}, {self.cache.summary}"


@dataclass(frozen=True, slots=True)
class PagedAttentionWeights:
    """One layer's constants."""

    rope: Tensor
    """[positions, rotary_size], fp32: the cosines, then the sines."""
    head_norm: Tensor | None = None
    """[2, head_size], fp32: for queries, then for keys."""
    cache_scales: Tensor | None = None
    """[2], fp32, for an FP8 cache: it holds the keys, and the values, divided by these."""
    sinks: Tensor | None = None
    """[heads], fp32. `scale` does not apply to them."""


class PagedAttentionKernel(Kernel[PagedAttentionSpec], ABC):
    """Grouped-query attention on one cache layout."""

    def __init__(self, spec: PagedAttentionSpec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    @abstractmethod
    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        """Writes the batch's keys and values to the cache, and returns [tokens, heads × head_size].

        qkv is [tokens, width]: all queries, all keys, all values, any gates. It may be overwritten.
        """
