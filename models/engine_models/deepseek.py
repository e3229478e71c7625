"""DeepSeek-V3 and R1, and the models with their architecture: Kimi K2 and Mistral Small 4."""

import math
from functools import partial
from typing import Any, Literal

import msgspec

from engine import EngineError
from engine.layers import (
    Activation,
    Architecture,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    DecoderNames,
    LatentAttention,
    Model,
    Moe,
    PredictorNames,
    QueryGrowth,
    RmsNorm,
    Rope,
    Routing,
    SharedExpert,
    Size,
    Sublayer,
)

_SWIGLU = Activation()


class DeepseekMoeConfig(DecoderConfig, kw_only=True):
    """DeepSeek-V3's experts and MTP layer, which GLM has too."""

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: float
    first_k_dense_replace: Count
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    n_shared_experts: Count = 0
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    num_nextn_predict_layers: Count = 1
    # Other values exist, and would silently give wrong results.
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def is_dense(self, index: int) -> bool:
        if index < len(self.mlp_layer_types):
            return self.mlp_layer_types[index] == "dense"
        return index < self.first_k_dense_replace

    def feed_forward(
        self,
        context: Context,
        index: int,
        block: str,
        norm: RmsNorm,
        *,
        mistral: bool = False,
        activation: Activation = _SWIGLU,
    ) -> Sublayer:
        if self.is_dense(index):
            return self.mlp(context, f"{block}.mlp", norm, bias=False, activation=activation)
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring="softmax" if mistral else "sigmoid",
            bias=not mistral,
            groups=self.n_group,
            top_groups=self.topk_group,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        return Moe(
            context,
            f"{block}.mlp",
            norm=norm,
            hidden_size=self.hidden_size,
            expert_size=self.moe_intermediate_size,
            experts=self.n_routed_experts,
            routing=routing,
            shared=SharedExpert(f"{block}.mlp.shared_experts", shared_size) if shared_size else None,
            stacked=mistral,
            activation=activation,
        )

    def mtp_layers(self, *, wanted: bool, prefix: str = "") -> tuple[PredictorNames | None, list[str]]:
        """The first MTP layer's names, if it is wanted, and patterns for the MTP tensors that are not used."""
        first = self.num_hidden_layers
        blocks = [f"{prefix}model.layers.{first + index}" for index in range(self.num_nextn_predict_layers)]
        unused = [f"{block}.*" for block in blocks]
        if not (blocks and wanted):
            return None, unused
        unused[:1] = [f"{blocks[0]}.embed_tokens.*", f"{blocks[0]}.shared_head.head.*"]  # copies of the model's
        parts = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        return PredictorNames(blocks[0], *(f"{blocks[0]}.{part}" for part in parts)), unused


class DeepseekConfig(DeepseekMoeConfig, kw_only=True):
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    q_lora_rank: Size | None = None
    rope_interleave: bool = True
    yarn_softmax_scale: bool | None = None
    """A key of our own: whether the softmax scale is multiplied by YaRN's mscale². See `build_mistral4`."""


class _Yarn(msgspec.Struct):
    rope_type: str = "default"
    factor: float = 1.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Size = 8192


def latent_options(config: Config, *, mistral: bool = False) -> dict[str, Any]:
    """The keywords of a model's `LatentAttention` layers, but for `norm`."""
    deepseek = config.read(DeepseekConfig)
    rope = Rope(config, deepseek.qk_rope_head_dim, whole=True)
    if deepseek.attention_bias:
        raise EngineError("config.json: attention_bias is not supported with latent attention. Use another model.")
    yarn = rope.config.read(_Yarn)
    scale = (deepseek.qk_nope_head_dim + deepseek.qk_rope_head_dim) ** -0.5
    if yarn.rope_type != "default" and (
        not mistral if deepseek.yarn_softmax_scale is None else deepseek.yarn_softmax_scale
    ):
        scale *= (1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor, 1))) ** 2
    growth = QueryGrowth(yarn.llama_4_scaling_beta, yarn.original_max_position_embeddings)
    return {
        "hidden_size": deepseek.hidden_size,
        "heads": deepseek.num_attention_heads,
        "query_rank": deepseek.q_lora_rank,
        "latent_size": deepseek.kv_lora_rank,
        "plain_size": deepseek.qk_nope_head_dim,
        "value_size": deepseek.v_head_dim,
        "rope": rope,
        "interleaved": deepseek.rope_interleave,
        "scale": scale,
        "query_growth": growth if mistral and growth.rate else None,
    }


def _build(config: Config, context: Context, *, mistral: bool, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
    deepseek = config.read(DeepseekConfig)
    options = latent_options(config, mistral=mistral)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return LatentAttention(context, f"{block}.self_attn", norm=norm, **options)

    predictor, unused = deepseek.mtp_layers(wanted=context.wants_predictor and not mistral, prefix=prefix)
    # transformers saves Kimi's blocks under another name than the publisher.
    renamed = context.holds(f"{prefix}model.blocks.0.input_layernorm.weight")
    return Decoder(
        context,
        deepseek,
        attention,
        partial(deepseek.feed_forward, context, mistral=mistral),
        max_length=options["rope"].max_length,
        names=DecoderNames(blocks="model.blocks") if renamed else DecoderNames(),
        prefix=prefix,
        skipped=(*unused, *vision),
        predictor=predictor,
    )


def build_deepseek_v3(config: Config, context: Context, *, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
    return _build(config, context, mistral=False, prefix=prefix, vision=vision)


def build_mistral4(config: Config, context: Context, *, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
    """Mistral Small 4. Its softmax scale has no mscale², as in Mistral's params.json and unlike in transformers."""
    return _build(config, context, mistral=True, prefix=prefix, vision=vision)


ARCHITECTURES = [
    Architecture("DeepseekV3ForCausalLM", build_deepseek_v3),
    Architecture("Mistral4ForCausalLM", build_mistral4),
]
