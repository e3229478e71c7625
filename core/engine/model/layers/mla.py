"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.cached import CachedLayer, CacheScales
from engine.model.layers.linear import Linear, Projection, head_rows
from engine.model.layers.rope import Rope
from engine.model.layers.sublayer import Sublayer
from engine.model.quantization.source import MatrixSource
from engine.model.reference.weights import dequantize
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec
from engine.spec.mla import LatentAttentionKernel, LatentAttentionSpec, LatentAttentionWeights, QueryGrowth

_INNER_EPSILON = 1e-6  # the publishers' code fixes it, whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentAttentionNames:
    """What a checkpoint calls the parts of an MLA layer, under the layer's name."""

    q_proj: str = "q_proj"
    q_a_proj: str = "q_a_proj"
    q_a_norm: str = "q_a_layernorm"
    q_b_proj: str = "q_b_proj"
    kv_a_proj: str = "kv_a_proj_with_mqa"
    kv_a_norm: str = "kv_a_layernorm"
    kv_b_proj: str = "kv_b_proj"
    o_proj: str = "o_proj"


class LatentAttention(CachedLayer, Sublayer):
    """residual += o_proj(mla(norm(residual))). The cache holds each token's latent vector and its RoPE key.

    In config.json's terms, `query_rank` is q_lora_rank, `latent_size` is kv_lora_rank, `plain_size` is
    qk_nope_head_dim and `value_size` is v_head_dim. Without a `query_rank`, q_proj makes the queries directly.
    Without a `rope`, qk_rope_head_dim is 0. `inner_epsilon` is that of the two norms inside.
    """

    captures_prefill = True

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        heads: int,
        query_rank: int | None,
        latent_size: int,
        plain_size: int,
        value_size: int,
        rope: Rope | None,
        interleaved: bool,
        scale: float,
        query_growth: QueryGrowth | None = None,
        names: LatentAttentionNames = LatentAttentionNames(),
        inner_epsilon: float = _INNER_EPSILON,
    ) -> None:
        qk_rope_head_dim = rope.size if rope else 0
        q_lora_rank = query_rank or 0
        kv_lora_rank = latent_size
        qk_nope_head_dim = plain_size
        v_head_dim = value_size
        own, _, spare = context.parallel.share_heads(heads, heads)
        dcp_size = context.parallel.context_shards(name, heads, 1)

        def by_head(module: str, head_size: int, in_features: int) -> Stored:
            return Stored(f"{name}.{module}.weight", (heads * head_size, in_features), head_rows(own, head_size))

        a_weights = [Stored(f"{name}.{names.kv_a_proj}.weight", (kv_lora_rank + qk_rope_head_dim, hidden_size))]
        if q_lora_rank:
            a_weights.insert(0, Stored(f"{name}.{names.q_a_proj}.weight", (q_lora_rank, hidden_size)))
            queries = by_head(names.q_b_proj, qk_nope_head_dim + qk_rope_head_dim, q_lora_rank)
            query_norm = RmsNorm(f"{name}.{names.q_a_norm}", inner_epsilon)
        else:
            queries = by_head(names.q_proj, qk_nope_head_dim + qk_rope_head_dim, hidden_size)
            query_norm = norm
        self._query_norm = query_norm
        self._a_proj = Projection(context, a_weights, norm)
        self._q_proj = Linear(context, [queries], norm=query_norm, reads_residual=not q_lora_rank)
        kv_b_proj = by_head(names.kv_b_proj, qk_nope_head_dim + v_head_dim, kv_lora_rank)
        self._kv_b_proj = MatrixSource(context.quantization, [kv_b_proj], context.dtype)
        self._kv_a_norm = RmsNorm(f"{name}.{names.kv_a_norm}", inner_epsilon)
        self._rope = rope
        self._scales = CacheScales(name, "k")
        self._mla = spec = LatentAttentionSpec(
            heads=len(own),
            latent_size=kv_lora_rank,
            plain_size=qk_nope_head_dim,
            rotary_size=qk_rope_head_dim,
            value_size=v_head_dim,
            interleaved=interleaved,
            scale=scale,
            norm=self._kv_a_norm.spec,
            offset=q_lora_rank,
            dtype=context.dtype,
            cache=CacheSpec(
                vectors=1,
                size=kv_lora_rank + qk_rope_head_dim,
                page_size=context.page_size // dcp_size,
                dtype=context.cache_dtype,
            ),
            query_growth=query_growth,
            drafts=context.drafts,
            dcp_size=dcp_size,
        )
        super().__init__(context, spec, [self._kv_a_norm.stored(kv_lora_rank), *self._scales.stored], [self._kv_b_proj])
        self.nbytes += kv_b_proj.count * context.dtype.itemsize - self._kv_b_proj.nbytes  # it is kept dequantized
        output = Stored(
            f"{name}.{names.o_proj}.weight", (hidden_size, heads * v_head_dim), columns=head_rows(own, v_head_dim)
        )
        self._o_proj = Linear(context, [output], residual=True, spare=spare)
        self.reduce = self._o_proj.reduce

    def load(self, reader: Reader, kernel: LatentAttentionKernel) -> None:
        spec = self._mla
        if self._rope:
            cos_sin = self._rope.table(reader.positions, reader.device)
        else:
            cos_sin = torch.empty(reader.positions, 0, device=reader.device)
        weights = LatentAttentionWeights(
            cos_sin,
            self._kv_a_norm.read(reader, spec.latent_size),
            # Decode multiplies by its transpose, across the groups that share a scale. It is small.
            dequantize(self._kv_b_proj.read(reader), self._kv_b_proj.form, spec.dtype),
            self._scales.read(reader, spec.cache),
        )
        self.kernel = kernel
        self._packed = kernel.pack(weights)

    def release_norm(self) -> RmsNorm | None:
        if not self._mla.offset:
            self._q_proj.release_norm()
        return self._a_proj.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        latents = self._a_proj(hidden_states)
        q_lora_rank = self._mla.offset
        query_inputs = latents[:, :q_lora_rank] if q_lora_rank else hidden_states
        batch = cast(Batch, batch).for_group(self.cache_group)
        self._o_proj.accumulate(self._attend(hidden_states, query_inputs, latents, batch), out)

    def _attend(self, hidden_states: Tensor, query_inputs: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        """o_proj's input. Sparse attention overrides it, and its indexer reads `hidden_states` and `query_inputs`."""
        attended: Tensor = self.kernel(self._q_proj(query_inputs), latents, self._packed, self.cache, batch)
        return attended
