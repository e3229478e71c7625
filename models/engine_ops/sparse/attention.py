"""Attention over listed slots, for GQA and for MLA. Each is its dense operation with one more argument: the lists."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import (
    Batch,
    CacheSpec,
    Kernel,
    KVLayout,
    LatentAttentionSpec,
    LatentAttentionWeights,
    PagedAttentionSpec,
    PagedAttentionWeights,
    Spec,
)
from engine_ops.sparse.rope import angles_of, rotate
from engine_ops.sparse.selection import Selection

_GATHERED_AT_ONCE = 2**25  # elements


class _Sparse(Spec, frozen=True, kw_only=True):
    dense: Any
    selection: Selection
    """What made the lists. A kernel may rely on their lengths and their order."""

    @property
    def cache(self) -> CacheSpec:
        cache: CacheSpec = self.dense.cache
        return cache

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.dense.dtype
        return dtype

    @property
    def drafts(self) -> int:
        return int(self.dense.drafts)

    @property
    def token_bytes(self) -> int:
        return int(self.dense.token_bytes)

    def describe(self) -> str:
        return f"{self.dense.describe()}, up to {self.selection.width} tokens"


class SparseAttentionSpec(_Sparse, frozen=True, kw_only=True):
    """GQA. There is one list for all heads, or one for each KV head. `dense` has no window, sinks or value norm."""

    dense: PagedAttentionSpec


class SparseLatentSpec(_Sparse, frozen=True, kw_only=True):
    """MLA, with one list for all heads. `dense` has no query growth."""

    dense: LatentAttentionSpec


class _Reference(Kernel[Any]):
    capturable = False
    verifies = True

    def __init__(self, spec: _Sparse, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    def _attend(
        self, queries: Tensor, entries: Tensor, slots: Tensor, scales: Tensor | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Caches `entries`, and attends with queries [tokens, KV heads, group, size].

        The keys are the first vectors of an entry and the values the last, which for MLA are the same.
        """
        stored = self.layout.spec
        factors: Tensor | float = 1.0
        if scales is not None:
            factors = scales.repeat_interleave(stored.vectors // len(scales))[:, None]
            largest = torch.finfo(stored.dtype).max
            entries = (entries.float() / factors).clamp(-largest, largest)
        real = (batch.slot_mapping >= 0).nonzero()[:, 0]
        self.layout.write(cache, batch.slot_mapping[real].long(), entries[real].to(stored.dtype))

        out = torch.zeros_like(queries)
        kv_heads = queries.shape[1]
        slots = slots[..., : int((slots >= 0).sum(2).max())].expand(-1, kv_heads, -1)
        for tokens in real.split(max(_GATHERED_AT_ONCE // max(slots.shape[2] * stored.vectors * stored.size, 1), 1)):
            for head in range(kv_heads):
                listed = slots[tokens, head].long()
                read = self.layout.read(cache, listed.where(listed >= 0, listed[:, :1]).flatten()).float() * factors
                read = read.unflatten(0, listed.shape)
                scores = queries[tokens, head] @ read[:, :, head].mT * self.spec.dense.scale
                scores = scores.masked_fill(listed[:, None] < 0, -torch.inf)
                out[tokens, head] = scores.softmax(-1) @ read[:, :, head - kv_heads]
        return out


class SparseAttention(_Reference):
    """Sparse GQA on any layout."""

    name = "sparse attention"

    def __call__(
        self, qkv: Tensor, slots: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        """As `PagedAttentionKernel`. `slots` are the lists of `Selection`."""
        spec = self.spec.dense
        sizes = [spec.heads, spec.kv_heads, spec.kv_heads, spec.heads * spec.output_gate]
        queries, keys, values, gates = qkv.float().unflatten(1, (-1, spec.head_size)).split(sizes, dim=1)
        if weights.head_norm is not None:
            queries = functional.rms_norm(queries, (spec.head_size,), weights.head_norm[0], spec.head_norm.epsilon)
            keys = functional.rms_norm(keys, (spec.head_size,), weights.head_norm[1], spec.head_norm.epsilon)
        angles = angles_of(weights.rope, batch, spec.mrope_section)
        queries = rotate(queries, angles).to(spec.dtype).float().unflatten(1, (spec.kv_heads, -1))
        entries = torch.cat([rotate(keys, angles), values], dim=1).to(spec.dtype)
        out = self._attend(queries, entries, slots, weights.cache_scales, cache, batch).flatten(1, 2)
        if spec.output_gate:
            out *= gates.sigmoid()
        return out.flatten(1).to(spec.dtype)


class SparseLatent(_Reference):
    """Sparse MLA on any layout, in the absorbed form."""

    name = "sparse latent attention"

    def pack(self, weights: LatentAttentionWeights) -> LatentAttentionWeights:
        return weights

    def __call__(
        self,
        queries: Tensor,
        projected: Tensor,
        slots: Tensor,
        packed: LatentAttentionWeights,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        """As `LatentAttentionKernel`. `slots` are the lists of `Selection`."""
        spec = self.spec.dense
        angles = packed.rope[batch.positions]
        kv_b_proj = packed.expansion.float().unflatten(0, (spec.heads, -1))
        w_uk, w_uv = kv_b_proj.split([spec.plain_size, spec.value_size], dim=1)
        q_nope, q_pe = queries.float().unflatten(1, (spec.heads, -1)).split([spec.plain_size, spec.rotary_size], dim=2)
        q_latent = torch.einsum("thd,hdl->thl", q_nope, w_uk)
        queries = torch.cat([q_latent, rotate(q_pe, angles, interleaved=spec.interleaved)], dim=2)
        latent, k_pe = projected[:, None, spec.offset :].float().split([spec.latent_size, spec.rotary_size], dim=2)
        latent = functional.rms_norm(latent, (spec.latent_size,), packed.norm, spec.norm.epsilon)
        entries = torch.cat([latent, rotate(k_pe, angles, interleaved=spec.interleaved)], dim=2).to(spec.dtype)
        attended = self._attend(queries[:, None], entries, slots, packed.cache_scales, cache, batch)
        return torch.einsum("thl,hvl->thv", attended[:, 0, :, : spec.latent_size], w_uv).flatten(1).to(spec.dtype)
