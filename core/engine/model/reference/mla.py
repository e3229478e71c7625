"""Latent attention, by expanding each request's history into keys and values."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.attention import attend, to_stored, write_and_read
from engine.model.reference.context_parallel import attend_sharded
from engine.model.reference.linear import rms_norm
from engine.spec.batch import Batch
from engine.spec.mla import LatentAttentionKernel, LatentAttentionWeights

_EXPANDED_AT_ONCE = 2**26  # elements; heads take turns to stay below it


class LatentAttention(LatentAttentionKernel):
    """MLA on any layout, through its `read` and `write`."""

    name = "latent attention"
    priority = 0
    capturable = False
    verifies = True

    def __call__(
        self, queries: Tensor, projected: Tensor, packed: LatentAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        cos, sin = packed.rope[batch.positions][:, None].chunk(2, dim=-1)

        def apply_rope(x: Tensor) -> Tensor:
            if spec.interleaved:
                low, high = x[..., 0::2], x[..., 1::2]
                return torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-1).flatten(-2)
            low, high = x.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        q_nope, q_pe = queries.view(len(queries), spec.heads, -1).float().split([spec.plain_size, spec.rotary_size], -1)
        queries = torch.cat([q_nope, apply_rope(q_pe)], dim=-1)
        if growth := spec.query_growth:
            queries *= 1 + growth.rate * (batch.positions.clamp(min=0) // growth.period).log1p()[:, None, None]
        latent, key = projected[:, None, spec.offset :].float().split([spec.latent_size, spec.rotary_size], -1)
        entries = torch.cat([rms_norm(latent, spec.norm, packed.norm), apply_rope(key)], dim=-1).to(spec.dtype)

        kv_b_proj = packed.expansion.view(spec.heads, -1, spec.latent_size)
        if spec.dcp_size > 1:
            return self._attend_sharded(queries, entries, kv_b_proj.float(), packed.cache_scales, cache, batch)
        out = projected.new_zeros(len(queries), spec.heads, spec.value_size)
        for run, history in write_and_read(self.layout, cache, batch, entries, packed.cache_scales):
            latent, key = history.float().split([spec.latent_size, spec.rotary_size], -1)
            at_once = max(_EXPANDED_AT_ONCE // (len(history) * kv_b_proj.shape[1]), 1)
            for first in range(0, spec.heads, at_once):
                heads = slice(first, first + at_once)
                expanded = functional.linear(latent[:, 0], kv_b_proj[heads].flatten(0, 1).float())
                keys, values = expanded.unflatten(1, (-1, kv_b_proj.shape[1])).split(
                    [spec.plain_size, spec.value_size], -1
                )
                keys = torch.cat([keys, key.expand(-1, keys.shape[1], -1)], dim=-1)
                out[run, heads] = attend(queries[run, heads], keys, values, spec.scale)
        return out.flatten(1)

    def _attend_sharded(
        self, queries: Tensor, entries: Tensor, kv_b_proj: Tensor, scales: Tensor | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        """In the absorbed form, since a rank cannot expand its shard for the other ranks' heads."""
        spec = self.spec
        w_uk, w_uv = kv_b_proj.split([spec.plain_size, spec.value_size], dim=1)
        q_nope, q_pe = queries.split([spec.plain_size, spec.rotary_size], dim=-1)
        absorbed = torch.cat([torch.einsum("thd,hdl->thl", q_nope, w_uk), q_pe], dim=-1)
        stored = to_stored(entries, scales, spec.cache.dtype)
        size = spec.latent_size
        o_latent, _ = attend_sharded(
            absorbed, stored, self.layout, cache, batch, cache_scales=scales, scale=spec.scale, value_size=size
        )
        return torch.einsum("thl,hvl->thv", o_latent, w_uv).flatten(1).to(spec.dtype)
