"""Qwen3.5 and later, dense and MoE: Qwen3-Next with a Gated DeltaNet's inputs in four weights, and M-RoPE."""

from typing import Literal

from engine.layers import Architecture, Config, Context, DecoderNames, GatedDeltaNetNames, Model
from engine_models.mrope import multimodal_rope
from engine_models.qwen_moe import NO_EXPERTS, QwenNextConfig, build_hybrid
from engine_models.vision.qwen_vl import QWEN_VL

_TEXT = "model.language_model"
_FRAME = DecoderNames(embedding=f"{_TEXT}.embed_tokens", blocks=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm")
_DELTA_NET = GatedDeltaNetNames(in_projs=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))


class Qwen35Config(QwenNextConfig, kw_only=True):
    # Other values would silently give wrong results.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    """The activation of a Gated DeltaNet's output gate."""


def _build(config: Config, context: Context) -> Model:
    config = config.with_defaults(partial_rotary_factor=0.25, head_dim=256)
    qwen = config.read(Qwen35Config)
    rope = multimodal_rope(config, context, qwen.head_size, (11, 11, 10))
    return build_hybrid(qwen, rope, context, _FRAME, _DELTA_NET, skipped=("model.visual.*", "visual.*"))


def build_qwen3_5(config: Config, context: Context) -> Model:
    return _build(Config(config.values | NO_EXPERTS), context)


def build_qwen3_5_moe(config: Config, context: Context) -> Model:
    # Every block has experts, and their weights are always renormalised.
    fixed = {"intermediate_size": 1, "mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    return _build(Config(config.values | fixed), context)


ARCHITECTURES = [
    Architecture("Qwen3_5ForConditionalGeneration", build_qwen3_5, vision=QWEN_VL),
    Architecture("Qwen3_5ForCausalLM", build_qwen3_5),
    Architecture("Qwen3_5MoeForConditionalGeneration", build_qwen3_5_moe, vision=QWEN_VL),
    Architecture("Qwen3_5MoeForCausalLM", build_qwen3_5_moe),
]
