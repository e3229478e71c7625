"""GLM-4.5 to 4.7: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts and MTP layer.

GLM-4.7-Flash has DeepSeek-V3's latent attention too.
"""

from functools import partial

from engine.layers import Architecture, Config, Context, Decoder, Model, RmsNorm, Rope, Sublayer
from engine_models.deepseek import DeepseekMoeConfig, build_deepseek_v3

_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1}


class GlmConfig(DeepseekMoeConfig, kw_only=True):
    use_qk_norm: bool = False


def build_glm4_moe(config: Config, context: Context) -> Model:
    config = config.with_defaults(**_DEFAULTS, partial_rotary_factor=0.5, routed_scaling_factor=1.0)
    glm = config.read(GlmConfig)
    rope = Rope(config, glm.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        name = f"{block}.self_attn"
        return glm.attention(context, name, norm, rope=rope, head_norm=glm.use_qk_norm, output_bias=False)

    predictor, unused = glm.mtp_layers(wanted=context.wants_predictor)
    return Decoder(
        context,
        glm,
        attention,
        partial(glm.feed_forward, context),
        max_length=rope.max_length,
        skipped=tuple(unused),
        predictor=predictor,
    )


def build_glm4_moe_lite(config: Config, context: Context) -> Model:
    return build_deepseek_v3(config.with_defaults(**_DEFAULTS, routed_scaling_factor=1.8), context)


ARCHITECTURES = [
    Architecture("Glm4MoeForCausalLM", build_glm4_moe),
    Architecture("Glm4MoeLiteForCausalLM", build_glm4_moe_lite),
]
