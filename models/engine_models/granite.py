"""Granite 4.0's dense, all-attention models: Llama with four multipliers, and gate and up stored as one weight."""

from typing import Annotated, Literal

import msgspec

from engine import EngineError
from engine.layers import (
    Architecture,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    MlpNames,
    Model,
    RmsNorm,
    Rope,
    Size,
    Sublayer,
)

_Multiplier = Annotated[float, msgspec.Meta(gt=0)]
_MLP = MlpNames(gate_up_proj="input_linear", down_proj="output_linear")
_ADVICE = "Use an all-attention Granite 4.0, such as granite-4.0-350m, granite-4.0-1b or granite-4.0-micro."


class GraniteConfig(DecoderConfig, kw_only=True):
    embedding_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier = 1.0
    residual_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0
    shared_intermediate_size: Size = 1024
    num_local_experts: Count = 8
    position_embedding_type: Literal["rope", "nope"] = "nope"
    layer_types: tuple[str, ...] = ("mamba",)


def build_granite(config: Config, context: Context) -> Model:
    granite = config.read(GraniteConfig)
    if not granite.layer_types or set(granite.layer_types) - {"attention", "full_attention"}:
        raise EngineError(f"This Granite has Mamba layers (see layer_types), which are not supported. {_ADVICE}")
    if granite.num_local_experts:
        raise EngineError(f"This Granite has experts (see num_local_experts), which are not supported. {_ADVICE}")
    rope = Rope(config, granite.head_size)
    own_rope = rope if granite.position_embedding_type == "rope" else None

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return granite.attention(context, f"{block}.self_attn", norm, rope=own_rope, scale=granite.attention_multiplier)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        size = granite.shared_intermediate_size
        return granite.mlp(context, f"{block}.shared_mlp", norm, inner_size=size, bias=False, names=_MLP)

    # Granite computes residual += m × update. We keep residual / m, so that updates are added as they are.
    # Only RMS norms read the residual, and they give the same result once their epsilon is divided by m².
    multiplier = granite.residual_multiplier
    return Decoder(
        context,
        msgspec.structs.replace(granite, rms_norm_eps=granite.rms_norm_eps / multiplier**2),
        attention,
        mlp,
        max_length=rope.max_length,
        embedding_scale=granite.embedding_multiplier / multiplier,
        logits_scale=1 / granite.logits_scaling,
    )


ARCHITECTURES = [Architecture("GraniteMoeHybridForCausalLM", build_granite)]
