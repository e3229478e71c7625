"""Tiny checkpoints of the large models, in their publishers' layouts, each with transformers on the same weights.

The reference gets the dequantized weights: transformers' own quantized loading is wrong for these on a CPU.
"""

import copy
import json
import re
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine.config.options import merged
from support import published
from support.checkpoints import END, VOCAB

_BASE = {
    **{"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "rms_norm_eps": 1e-6},
    **{
        "max_position_embeddings": 2560,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END,
        "pad_token_id": 0,
    },
}
_QWEN = _BASE | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "rope_theta": 1e4}
_QWEN_MOE = _QWEN | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
_NEXT = _QWEN_MOE | {
    **{"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "partial_rotary_factor": 0.25},
    **{"num_hidden_layers": 3, "full_attention_interval": 2, "shared_expert_intermediate_size": 48},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 16},
}
# Trained on 32 positions, so that the tests' prompts reach the stretched range.
_YARN = {"type": "yarn", "factor": 80.0, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0}
_LATENT = _BASE | {
    **{"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 48, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "moe_intermediate_size": 64},
    **{"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"norm_topk_prob": True, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5},
}
_DEEPSEEK = _LATENT | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "rope_scaling": _YARN}
_DEEPSEEK |= {"rope_theta": 1e4, "n_group": 3, "topk_group": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_MISTRAL = {
    **{"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "tie_word_embeddings": False},
    "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 56, "patch_size": 14},
    "text_config": _LATENT
    | {"model_type": "mistral4", "qk_nope_head_dim": 16, "head_dim": 32, "first_k_dense_replace": 0}
    | {"rope_parameters": _YARN | {"rope_type": "yarn", "rope_theta": 1e4, "llama_4_scaling_beta": 0.1}},
}
_KIMI = {
    **{"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "tie_word_embeddings": False},
    **{"projection_hidden_size": 32, "vision_config": _TOWER | {"pos_emb_height": 4, "pos_emb_width": 4}},
    "text_config": _DEEPSEEK | {"model_type": "kimi_k2", "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1},
}
_QWEN35_TEXT = {key: value for key, value in _NEXT.items() if key not in ("architectures", "rope_theta")} | {
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]},
}
_GLM = _QWEN | {
    **{"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "partial_rotary_factor": 0.5},
    **{"attention_bias": True, "use_qk_norm": True, "moe_intermediate_size": 48, "first_k_dense_replace": 1},
    **{"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5},
}
_GLM_LITE = _LATENT | {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "rope_theta": 1e4}
_GLM_LITE |= {"qk_nope_head_dim": 48, "v_head_dim": 64}
_MINIMAX = _QWEN | {"architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "rotary_dim": 16}
_MINIMAX |= {"num_mtp_modules": 3, "num_local_experts": 5, "num_experts_per_tok": 2}
_MINISTRAL = _MISTRAL | {
    "text_config": _QWEN
    | {"model_type": "ministral3"}
    | {"rope_parameters": _YARN | {"rope_type": "yarn", "rope_theta": 1e4, "llama_4_scaling_beta": 0.3}},
}


def _qwen3_5(kind, architecture, **changes):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 4}
    text = _QWEN35_TEXT | {"model_type": f"{kind}_text"} | changes
    return {
        **{"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": kind, "text_config": text},
        **{"vision_config": tower | {"out_hidden_size": text["hidden_size"], "patch_size": 2}},
    }


def _gemma(kind, architecture, tower, **text):
    text = {key: value for key, value in _QWEN.items() if key != "rope_theta"} | _WINDOWS | text
    text |= {"model_type": f"{kind}_text", "tie_word_embeddings": True}
    return {"architectures": [architecture], "model_type": kind, "text_config": text, "vision_config": tower}


_WINDOWS = {"num_hidden_layers": 3, "sliding_window": 24}
_WINDOWS |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GPT_OSS = _QWEN | _WINDOWS | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
_GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2}
_GPT_OSS |= {
    "rope_scaling": {"rope_type": "yarn", "factor": 80.0, "original_max_position_embeddings": 32, "truncate": False}
}
_GEMMA3 = _gemma(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    _TOWER | {"image_size": 28, "patch_size": 14},
    hidden_size=96,
    query_pre_attn_scalar=20,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
_GEMMA4 = _gemma(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    None,
    **{"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 6.0},
)
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 48}


def _uneven(scales, name):
    """Scales that differ, so that one from the wrong block or expert shows."""
    return scales * (0.5 + torch.rand(scales.shape, generator=_generator(name + "scale")))


def _block_fp8(name, weight):
    if not re.search(r"(proj(_with_mqa|_qkvz|_qkv|_z)?|\.w[123])\.weight$", name) or "visual" in name:
        return None
    scales = _uneven(torch.full([-(-size // 128) for size in weight.shape], float(weight.std()) / 64), name)
    codes = (weight / weight.std() * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * expanded


def _tensor_fp8(name, weight):
    if not re.match(r"language_model\..*proj", name):
        return None
    shape = (len(weight), 1, 1) if weight.ndim == 3 else ()
    scales = _uneven(torch.full(shape, float(weight.std()) / 64), name).bfloat16()
    codes = (weight / weight.std() * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    calibration = f"{name}_activation_scale" if shape else name.replace(".weight", ".activation_scale")
    return {
        name: codes,
        f"{name}_scale_inv": scales,
        calibration: torch.ones(shape[:1]),
    }, codes.float() * scales.float()


def _experts_int4(name, weight):
    if ".experts." not in name:
        return None
    scales = _uneven(torch.full((len(weight), weight.shape[1] // 32), float(weight.std()) / 3), name).bfloat16()
    codes = (weight / weight.std() * 3).round().clamp(-8, 7)
    words = ((codes.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    stored = {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}
    return stored, codes * scales.float().repeat_interleave(32, 1)


def _unstacked_int4(name, weight):
    """As quantizers write stacked experts: a module each."""
    if ".experts." not in name:
        return None
    experts, _, stack = name.rpartition(".")
    parts, stored, plain = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,), {}, []
    for expert, rows in enumerate(weight):
        for part, each in zip(parts, rows.chunk(len(parts)), strict=True):
            own, dequantized = _experts_int4(f"{experts}.{expert}.{part}.weight", each)
            stored |= own
            plain.append(dequantized)
    return stored, torch.cat(plain).view(weight.shape)


# Wrong prefill scores reach later tokens only through the keys of a second attention layer.
_TWO_ATTENTIONS = {"layer_types": ["full_attention", "linear_attention", "full_attention"]}


def _stacked_mxfp4(name, weight):
    """gpt-oss's experts, which are [experts, inputs, outputs] only while they are not quantized."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    groups = weight.mT.unflatten(2, (-1, 32))
    exponents = _uneven(groups.abs().amax(3) / 4, name).log2().round()
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = ((groups / exponents.exp2()[..., None])[..., None] - table).abs().argmin(-1)
    stored = {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents + 127}
    plain = (table[codes] * exponents.exp2()[..., None]).flatten(2).mT
    return {key: each.to(torch.uint8).contiguous() for key, each in stored.items()}, plain.contiguous()


_WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
# name: (config, quantizer, quantization_config)
MODELS = {
    "qwen3_moe": (
        _QWEN_MOE | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "mlp_only_layers": [0]},
        None,
        None,
    ),
    "qwen3_next": (_NEXT, None, None),
    # Its shared expert is of another width, and in_proj_ba is not quantized like the weight beside it.
    "qwen3_next_fp8": (
        _NEXT | _WIDE | _TWO_ATTENTIONS | {"shared_expert_intermediate_size": 80},
        _block_fp8,
        published.BLOCK_FP8,
    ),
    "deepseek_v3": (_DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2}, None, None),
    "deepseek_v3_fp8": (_DEEPSEEK | _WIDE | {"q_lora_rank": 128, "kv_lora_rank": 128}, _block_fp8, published.BLOCK_FP8),
    "mistral4": (_MISTRAL, None, None),
    "mistral4_fp8": (_MISTRAL, _tensor_fp8, published.TENSOR_FP8),
    "mistral4_int4": (_MISTRAL, _unstacked_int4, published.EXPERTS_INT4),
    "kimi_k25": (_KIMI, None, None),
    "kimi_k25_int4": (_KIMI, _experts_int4, published.EXPERTS_INT4),
    "qwen3_5": (_qwen3_5("qwen3_5", "Qwen3_5"), None, None),
    "qwen3_5_moe": (_qwen3_5("qwen3_5_moe", "Qwen3_5Moe"), None, None),
    "qwen3_5_moe_fp8": (
        _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", **_WIDE | _TWO_ATTENTIONS),
        _block_fp8,
        published.BLOCK_FP8,
    ),
    "glm4_moe": (_GLM, None, None),
    "glm4_moe_lite": (_GLM_LITE, None, None),
    "minimax_m2": (_MINIMAX, None, None),
    "minimax_m2_fp8": (_MINIMAX | _WIDE, _block_fp8, published.BLOCK_FP8),
    "gpt_oss": (_GPT_OSS, None, None),
    "gpt_oss_mxfp4": (_GPT_OSS, _stacked_mxfp4, {"quant_method": "mxfp4"}),
    "gemma3": (_GEMMA3, None, None),
    "gemma4": (_GEMMA4, None, None),
    "gemma4_moe": (merged(_GEMMA4, {"text_config": _GEMMA4_EXPERTS}), None, None),
    "mistral3": (_MISTRAL | {"text_config": _QWEN | {"model_type": "mistral", "sliding_window": 24}}, None, None),
    "ministral3": (_MINISTRAL, None, None),
    "ministral3_fp8": (_MINISTRAL, _tensor_fp8, published.TENSOR_FP8),
}
_DRAFTING = dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), "model.layers.2.eh_proj.weight")
_DRAFTING["minimax_m2"] = "model.layers.4.eh_proj.weight"
_ZERO_CENTRED = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_DRAFTING |= dict.fromkeys(_ZERO_CENTRED, "mtp.fc.weight")


# Tests allow these models FP8's rounding of activations. Wrong attention scores stand out from that only if attention
# is sharp, and makes up much of the residual.
_GAINS = {"deepseek_v3_fp8": {"q_b_proj": 2, "o_proj": 3}, "qwen3_next_fp8": {"q_norm": 3, "o_proj": 3}}
_GAINS |= {"qwen3_5_moe_fp8": {"q_norm": 3, "o_proj": 3}, "minimax_m2_fp8": {"q_norm": 2, "o_proj": 3}}
# A tied head needs a small embedding, unscaled scores need small keys, and a clamp needs values that reach it.
_GAINS["gemma3"] = {"embed_tokens": 0.2}
_GAINS["gemma4"] = _GAINS["gemma4_moe"] = {"embed_tokens": 0.2, "k_norm": 0.25}
_GAINS["gpt_oss"] = _GAINS["gpt_oss_mxfp4"] = {"gate_up_proj": 6, "down_proj": 0.1}


def _generator(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _draw(name, shape, zero_centred):
    """A random tensor. No norm, bias or gate is left at a value that would hide its being skipped."""
    values = torch.randn(shape, generator=_generator(name))
    if name.endswith("correction_bias"):
        return 0.2 * values - 0.8  # negative, so that masking a group with 0 would show
    if name.endswith("sinks"):
        return (values + 2).bfloat16()
    if name.endswith(("_proj.bias", "_proj_bias")):
        return (0.25 * values).bfloat16()
    if name.endswith(("A_log", "dt_bias")):
        values -= 1.5  # slow decay, so that a lost state would show
    elif len(shape) == 1:
        values = 0.25 * values + (not zero_centred or "linear_attn" in name)
    elif "embed_tokens" not in name:
        values *= (2 if "lm_head" in name or ".gate." in name else 1) * shape[-1] ** -0.5
    return values.bfloat16()


def _auto(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def _write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    # In turns, so that a weight and its scale are often in different files.
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class Tiny:
    """One of `MODELS`, written to `folder`. `load` gives transformers on the same weights."""

    def __init__(self, name, folder, *, salt="", **changes):
        """Weights depend on their names, and on the `salt`."""
        config, quantize, quantization = MODELS[name]
        self._config = merged(config, changes)
        self.folder, self._plain = folder / "published", folder / "plain"
        settings = copy.deepcopy(self._config)
        kind = settings.pop("model_type")
        with tempfile.TemporaryDirectory() as saved:
            _auto(settings).from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(saved)
            shapes = {key: tensor.shape for key, tensor in load_file(Path(saved, "model.safetensors")).items()}
        stored, plain = {}, {}
        for key, shape in shapes.items():
            # transformers does not save Kimi under its published names.
            key = key.replace("language_model.model.blocks.", "language_model.model.layers.")
            key = key.replace("model.mm_projector.", "mm_projector.").replace("encoder.patch_embed.", "patch_embed.")
            weight = _draw(salt + key, shape, kind in (*_ZERO_CENTRED, "gemma3"))
            weight *= _GAINS.get(name, {}).get(key.removesuffix(".weight").split(".")[-1], 1)
            own, plain[key] = (quantize and quantize(key, weight.float())) or ({key: weight}, weight)
            stored |= own
        if kind in _DRAFTING:
            stored[_DRAFTING[kind]] = torch.zeros(1)
        # transformers 5.17 ignores rotary_dim.
        rotary = (
            {"partial_rotary_factor": settings["rotary_dim"] / settings["head_dim"]} if "rotary_dim" in config else {}
        )
        _write(self._plain, self._config | rotary, plain)
        _write(self.folder, self._config | {"quantization_config": quantization, "dtype": "bfloat16"}, stored)

    def load(self, dtype=torch.float32, device="cpu", *, sharpened=False):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model, report = _auto(self._config).from_pretrained(self._plain, dtype=dtype, output_loading_info=True, **eager)
        assert not any(report.values()), report
        for module in model.modules():
            if type(module).__name__ == "Mistral4Attention" and not sharpened:
                module.scaling = module.qk_head_dim**-0.5
        return model.to(device)
