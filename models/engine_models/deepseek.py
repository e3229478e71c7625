"""DeepSeek-V3 and R1, and the models with their architecture: Kimi K2 and Mistral Small 4. Text only."""

import math
from typing import Literal

import msgspec

from engine import EngineError
from engine.layers import (
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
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

_TEXT = "language_model."


class DeepseekConfig(DecoderConfig, kw_only=True):
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: float
    first_k_dense_replace: Count
    n_shared_experts: Count = 0
    q_lora_rank: Size | None = None
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    rope_interleave: bool = True
    num_nextn_predict_layers: Count = 1
    yarn_softmax_scale: bool | None = None
    """A key of our own: whether the softmax scale is multiplied by YaRN's mscale². See `build_mistral4`."""
    # Other values exist, and would silently give wrong results.
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"


class _Yarn(msgspec.Struct):
    rope_type: str = "default"
    factor: float = 1.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Size = 8192


def _build(config: Config, context: Context, *, mistral: bool, prefix: str = "", vision: tuple[str, ...] = ()) -> Model:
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
    routing = Routing(
        top_k=deepseek.num_experts_per_tok,
        scoring="softmax" if mistral else "sigmoid",
        bias=not mistral,
        groups=deepseek.n_group,
        top_groups=deepseek.topk_group,
        renormalize=deepseek.norm_topk_prob,
        scale=deepseek.routed_scaling_factor,
    )

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return LatentAttention(
            context,
            f"{block}.self_attn",
            norm=norm,
            hidden_size=deepseek.hidden_size,
            heads=deepseek.num_attention_heads,
            query_rank=deepseek.q_lora_rank,
            latent_size=deepseek.kv_lora_rank,
            plain_size=deepseek.qk_nope_head_dim,
            value_size=deepseek.v_head_dim,
            rope=rope,
            interleaved=deepseek.rope_interleave,
            scale=scale,
            query_growth=growth if mistral and growth.rate else None,
        )

    def feed_forward(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if index < deepseek.first_k_dense_replace:
            return deepseek.mlp(context, f"{block}.mlp", norm, bias=False)
        shared_size = deepseek.n_shared_experts * deepseek.moe_intermediate_size
        return Moe(
            context,
            f"{block}.mlp",
            norm=norm,
            hidden_size=deepseek.hidden_size,
            expert_size=deepseek.moe_intermediate_size,
            experts=deepseek.n_routed_experts,
            routing=routing,
            shared=SharedExpert(f"{block}.mlp.shared_experts", shared_size) if shared_size else None,
            stacked=mistral,
        )

    first = deepseek.num_hidden_layers
    extra = [f"{prefix}model.layers.{first + index}" for index in range(deepseek.num_nextn_predict_layers)]
    unused = [f"{block}.*" for block in extra]
    predictor = None
    if extra and context.wants_predictor and not mistral:
        parts = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        predictor = PredictorNames(extra[0], *(f"{extra[0]}.{part}" for part in parts))
        unused[:1] = [f"{extra[0]}.embed_tokens.*", f"{extra[0]}.shared_head.head.*"]  # copies of the model's
    return Decoder(
        context,
        deepseek,
        attention,
        feed_forward,
        max_length=rope.max_length,
        prefix=prefix,
        skipped=(*unused, *vision),
        predictor=predictor,
    )


def build_deepseek_v3(config: Config, context: Context) -> Model:
    return _build(config, context, mistral=False)


def build_kimi_k25(config: Config, context: Context) -> Model:
    return _build(config, context, mistral=False, prefix=_TEXT, vision=("vision_tower.*", "mm_projector.*"))


def build_mistral4(config: Config, context: Context) -> Model:
    """Mistral Small 4. Its softmax scale has no mscale², as in Mistral's params.json and unlike in transformers."""
    return _build(config, context, mistral=True)


def build_mistral3(config: Config, context: Context) -> Model:
    """The wrapper that adds a vision tower to several of Mistral's text models."""
    if (text := config.values.get("model_type")) != "mistral4":
        raise EngineError(f"This checkpoint's text model is {text!r}. Of Mistral's, use Small 4 (mistral4).")
    return _build(config, context, mistral=True, prefix=_TEXT, vision=("vision_tower.*", "multi_modal_projector.*"))
