"""Multi-head latent attention: all heads' keys and values come from one cached vector a token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.kernel import Kernel, Norm, Spec


class QueryGrowth(msgspec.Struct, frozen=True):
    """Llama 4's attention temperature: queries are multiplied by 1 + rate × ln(1 + position // period)."""

    rate: float
    period: int


class LatentAttentionSpec(Spec, frozen=True, kw_only=True):
    """MLA. A cache entry is one vector: the normalised latent, then the RoPE key that all heads share."""

    last_base_field: ClassVar[str | None] = "drafts"
    heads: int
    latent_size: int
    """kv_lora_rank"""
    plain_size: int
    """qk_nope_head_dim: the part of a query or key without RoPE. It comes first."""
    rotary_size: int
    """qk_rope_head_dim"""
    value_size: int
    """v_head_dim"""
    interleaved: bool
    """Whether RoPE pairs neighbours; otherwise it pairs i with i + rotary_size / 2."""
    scale: float
    norm: Norm
    offset: int
    """Where the latent starts in `projected`: q_lora_rank if the two down projections are fused, or 0."""
    dtype: torch.dtype
    cache: CacheSpec
    query_growth: QueryGrowth | None = None
    drafts: int = 0
    """The most draft tokens that a row can have: `num_speculative_tokens`, or 0. See `Batch.drafts`."""
    dcp_size: int = 1
    """A feature: decode context parallelism. So many ranks, `batch.dcp_group`, each have `heads` heads, and cache a
    shard of the entries: see `ContextParallelGroup`."""

    @property
    def token_bytes(self) -> int:
        # An absorbed query, or a result that is carried in fp32.
        return self.heads * max((self.latent_size + self.rotary_size) * self.dtype.itemsize, 4 * self.value_size)

    def describe(self) -> str:
        shards = f", DCP {self.dcp_size}" if self.dcp_size > 1 else ""
        return (
            f"{self.heads} heads on a latent of {self.latent_size} + {self.rotary_size}{shards}, {self.cache.summary}"
        )


@dataclass(frozen=True, slots=True)
class LatentAttentionWeights:
    """One layer's constants."""

    rope: Tensor
    """[positions, rotary_size], fp32: the cosines, then the sines."""
    norm: Tensor
    """[latent_size], fp32."""
    expansion: Tensor
    """kv_b_proj: [heads × (plain_size + value_size), latent_size], in `dtype`. Each head's key, then its value."""
    cache_scales: Tensor | None = None
    """[1], fp32, for an FP8 cache: it holds an entry divided by this."""


class LatentAttentionKernel(Kernel[LatentAttentionSpec], ABC):
    """MLA on one cache layout."""

    def __init__(self, spec: LatentAttentionSpec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    def pack(self, weights: LatentAttentionWeights) -> Any:
        """Rearranges one layer's weights, once, into whatever `__call__` wants."""
        return weights

    @abstractmethod
    def __call__(self, queries: Tensor, projected: Tensor, packed: Any, cache: Tensor, batch: Batch) -> Tensor:
        """Writes the batch's entries to the cache, and returns [tokens, heads × value_size].

        queries is [tokens, heads × (plain_size + rotary_size)], and may be overwritten.
        projected is [tokens, offset + latent_size + rotary_size].
        """
