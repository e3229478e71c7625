"""GLM-5.3-Flash: hyper-connections, with Kimi Delta Attention in most blocks and sparse MLA without RoPE in the rest.

Text only.
"""

from functools import partial
from typing import Annotated, Literal

import msgspec

from engine.layers import (
    Activation,
    Architecture,
    Config,
    Context,
    DecoderNames,
    KimiDeltaAttention,
    Model,
    PredictorNames,
    RmsNorm,
    Size,
    Sublayer,
)
from engine_models.deepseek import DeepseekMoeConfig
from engine_models.deepseek_v32 import sparse_layers
from engine_models.glm5 import IndexerSharing
from engine_models.hyper_connections import HyperConnections
from engine_models.streams import StreamDecoder

_TEXT = "model.language_model"
_FRAME = DecoderNames(embedding=f"{_TEXT}.embed_tokens", blocks=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm")
_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "linear_lower_bound": -5.0,
}
_Floor = Annotated[float, msgspec.Meta(lt=0)]
_Kind = Literal["linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"]


class _LinearAttention(msgspec.Struct, kw_only=True):
    """The publisher's keys for KDA. They overrule those that transformers saves."""

    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: Size | None = None
    gate_lower_bound: _Floor | msgspec.UnsetType | None = msgspec.UNSET
    safe_gate: bool = True


class Glm5NextConfig(DeepseekMoeConfig, kw_only=True):
    q_lora_rank: Size
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    v_head_dim: Size
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    index_kpool: Size = 16
    max_position_embeddings: Size = 1048576
    layer_types: tuple[_Kind, ...] = ()
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] = 10.0
    linear_attn_config: _LinearAttention | None = None
    linear_num_heads: Size = 64
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    linear_lower_bound: _Floor | None = None
    # Other values would silently give wrong results.
    attention_bias: Literal[False] = False
    qk_rope_head_dim: Literal[0] = 0
    mhc: Literal[True] = True
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True

    def is_linear(self, index: int) -> bool:
        if index >= self.num_hidden_layers:
            return False  # the MTP layer
        return self.layer_types[index] == "linear_attention" if self.layer_types else index % 4 != 3

    @property
    def decay_floor(self) -> float | None:
        own = self.linear_attn_config
        if own is None:
            return self.linear_lower_bound
        floor = self.linear_lower_bound if own.gate_lower_bound is msgspec.UNSET else own.gate_lower_bound
        return -5.0 if floor is None and own.safe_gate else floor

    def linear_attention(self, context: Context, block: str, norm: RmsNorm) -> Sublayer:
        own = self.linear_attn_config or _LinearAttention()
        return KimiDeltaAttention(
            context,
            f"{block}.self_attn",
            norm=norm,
            hidden_size=self.hidden_size,
            heads=own.num_heads or self.linear_num_heads,
            head_size=own.head_dim or self.linear_head_dim,
            taps=own.short_conv_kernel_size or self.linear_conv_kernel_dim,
            decay_floor=self.decay_floor,
        )


def _in_wrapper(name: str) -> str:
    return _TEXT + name.removeprefix("model")


def build_glm5_next(config: Config, context: Context) -> Model:
    # head_dim is the size of RoPE here, which is 0.
    glm = Config(config.with_defaults(**_DEFAULTS).values | {"head_dim": None}).read(Glm5NextConfig)
    glm.check_per_layer("layer_types")
    shared = [index for index in config.read(IndexerSharing).shared if not glm.is_linear(index)]
    indexer = {
        "heads": glm.index_n_heads,
        "size": glm.index_head_dim,
        "budget": glm.index_topk,
        "pool": glm.index_kpool,
    }
    latent = {
        "hidden_size": glm.hidden_size,
        "heads": glm.num_attention_heads,
        "query_rank": glm.q_lora_rank,
        "latent_size": glm.kv_lora_rank,
        "plain_size": glm.qk_nope_head_dim,
        "value_size": glm.v_head_dim,
        "rope": None,
        "interleaved": True,
        "scale": glm.qk_nope_head_dim**-0.5,
        "inner_epsilon": glm.rms_norm_eps,
    }
    sparse_attention = sparse_layers(context, indexer, shared, latent)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if glm.is_linear(index):
            return glm.linear_attention(context, block, norm)
        return sparse_attention(index, block, norm)

    predictor, unused = glm.mtp_layers(wanted=context.wants_predictor)
    return StreamDecoder(
        context,
        glm,
        HyperConnections(context, config.with_defaults(**_DEFAULTS)),
        attention,
        partial(glm.feed_forward, context, activation=Activation(limit=glm.swiglu_limit)),
        max_length=glm.max_position_embeddings,
        names=_FRAME,
        skipped=("model.visual.*", *map(_in_wrapper, unused)),
        predictor=predictor and PredictorNames(*map(_in_wrapper, predictor)),
        stage_starts=[index for index in range(glm.num_hidden_layers) if not index or index not in shared],
    )


ARCHITECTURES = [Architecture("Glm5NextForConditionalGeneration", build_glm5_next)]
