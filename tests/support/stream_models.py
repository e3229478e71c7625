"""Qwen3.8-Flash-Next, Qwen4 and GLM-5.3-Flash: tiny checkpoints, their MTP layers, and the published figures."""

import copy
import re

import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

from engine.config.options import merged
from support import published, tiny
from support.frontier import Described, break_ties_by_position
from support.predictors import rewrite

_LINEAR, _FULL = "linear_attention", "full_attention"
_TRUNK = "model.language_model"
_QWEN_TEXT = {
    **{"layer_types": [_LINEAR, _LINEAR, _FULL], "hc_count": 4, "hc_lowrank": 24, "output_gate_type": "sigmoid"},
    **{"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 20, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ple_embed_dim": 48},
    **{"heads_per_ngram": 2, "ngram_vocab_size_base": 90, "split_ngram_parts": 5, "eos_token_id": 140},
}
_GLM_TEXT = tiny._LATENT | {
    **{"model_type": "glm5_next_text", "num_hidden_layers": 3, "qk_rope_head_dim": 0, "rms_norm_eps": 1e-5},
    **{
        "layer_types": [_LINEAR, "deepseek_sparse_attention", _LINEAR],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    },
    **{"index_n_heads": 12, "index_head_dim": 32, "index_topk": 20, "index_kpool": 4, "swiglu_limit": 1.0},
    "linear_attn_config": {"num_heads": 3, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
}
_GLM_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
FLASH_NEXT = tiny._qwen3_5("qwen4_exp", "Qwen4Exp", **_QWEN_TEXT)
GLM_FLASH = {
    **{"architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next", "text_config": _GLM_TEXT},
    "vision_config": _GLM_TOWER | {"out_hidden_size": 64, "projection_intermediate_size": 32},
}
# Two n-gram layers, one of them first and one first on the second stage.
_OTHER_QWEN = {"hc_count": 3, "ple_layer_ids": [1, 3], "ngram_size": 4, "ple_conv_kernel_size": 2}
_OTHER_QWEN |= {"layer_types": [_LINEAR, _FULL, _LINEAR], "output_gate_type": "silu", "eos_token_id": [140, 3]}
_OTHER_QWEN |= {"shared_expert_intermediate_size": 80}
_OTHER_GLM = {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "indexer_types": ["full", "full", "shared"]}
_OTHER_GLM |= {"layer_types": [_LINEAR, "deepseek_sparse_attention", "deepseek_sparse_attention"]}
_OTHER_GLM |= {"linear_attn_config": {"short_conv_kernel_size": 2, "gate_lower_bound": None, "safe_gate": False}}
TINY = {
    "qwen4_exp": FLASH_NEXT,
    "qwen4_exp_fp8": merged(FLASH_NEXT, {"text_config": tiny._WIDE}),
    "qwen4_exp_other": merged(FLASH_NEXT, {"text_config": _OTHER_QWEN}),
    "qwen4_moe": tiny._qwen3_5("qwen4_moe", "Qwen4Moe", **_QWEN_TEXT),
    "qwen4": tiny._qwen3_5("qwen4", "Qwen4", **_QWEN_TEXT),
    "glm5_next": GLM_FLASH,
    "glm5_next_fp8": merged(GLM_FLASH, {"text_config": tiny._WIDE}),
    "glm5_next_other": merged(GLM_FLASH, {"text_config": _OTHER_GLM}),
}


def _hash_constant(text, name):
    """What transformers makes of the config, in place of a random tensor."""
    settings = copy.deepcopy(text) | {"model_type": "qwen4_exp_text"}
    config = AutoConfig.for_model(settings.pop("model_type"), **settings)
    layer = int(re.search(r"layers\.(\d+)", name)[1])
    embedding = Qwen4ExpTextNGramEmbedding(config, config.ple_embed_dim, layer, config.ple_layer_ids.index(layer + 1))
    return getattr(embedding, name.rpartition(".")[2]).clone()


def _adjusted(config, name, weight):
    """Moves a random tensor to where its being misread shows."""
    if config["model_type"] == "glm5_next":
        if name.endswith("dt_bias"):
            return 3 * weight  # slow and fast channels
        return weight + 1.5 if name.endswith("A_log") else 4 * (weight - 1) if name.endswith("_base") else weight
    if name.endswith(("layer_multipliers", "_vocab_sizes", "_offsets")):
        return _hash_constant(config["text_config"], name)
    if weight.ndim == 1 and not re.search("linear_attn|visual", name):
        return weight - 1  # the norms add 1
    return 4 * weight if re.search("mix_weight_down|inject", name) else weight


def make(name, folder, config=None, **changes):
    """One of `TINY`. In an FP8 one, the n-gram table is FP8 too."""
    config, fp8 = config or TINY[name], name.endswith("_fp8")

    def store(key, weight):
        weight = _adjusted(config, key, weight)
        if fp8 and ".shard_" in key:
            scale, codes = torch.tensor([2**-8]), (weight * 2**8).clamp(-448, 448).to(torch.float8_e4m3fn)
            return {key: codes, key.partition("shard_")[0] + "weight_scale": scale}, codes.float() * scale
        quantized = fp8 and not re.search(r"indexer|\.experts\.[gd]", key) and tiny._block_fp8(key, weight)
        return quantized or ({key: weight}, weight)

    return Described(config, folder, store, published.BLOCK_FP8 if fp8 else None, **changes)


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def _normed(x, gains, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gains


def _random(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values / shape[-1] ** 0.5 if len(shape) > 1 else values / 4


def add_predictor(name, source, folder):
    """Gives `source` an MTP layer, whose block is that of a second model of one layer, which transformers can run.

    Returns a function from a text and some drafts after it to the logits from which the last was to be picked.
    """
    is_glm = name.startswith("glm")
    one_block = {"mlp_layer_types": ["sparse"]} if is_glm else {"ple_layer_ids": []}
    one_block |= {"num_hidden_layers": 1, "layer_types": [_FULL]}
    second = make(name, folder, salt="predictor.", text_config=one_block)
    model, layer = (break_ties_by_position(each.load()) for each in (source, second))
    tensors, own = tensors_of(source.folder), tensors_of(second.folder)
    first_states, step = (_glm_predictor if is_glm else _qwen_predictor)(
        model, layer.model.language_model, own, tensors
    )
    rewrite(source.folder, tensors)

    @torch.inference_mode()
    def logits(text, drafts):
        states = first_states(torch.tensor([text[:-1]]))
        for count in range(len(drafts)):
            new_states, result = step(model.get_input_embeddings()(torch.tensor(text[1:] + drafts[:count])), states)
            states = torch.cat([states, new_states[-1:]])
        return model.lm_head(result[-1])

    return logits


def _glm_predictor(model, layer, own, tensors):
    """DeepSeek-V3's wiring, around a block with a plain residual."""
    block, size = f"{_TRUNK}.layers.3", 64
    projection, token_gains, state_gains = _random(size, 2 * size), 1 + _random(size), 1 - _random(size)
    tensors |= {key.replace(".0.", ".3.", 1): own[key] for key in own if re.search(r"l\.layers\.0\.(?!hc_)", key)}
    added = {"eh_proj": projection, "enorm": token_gains, "hnorm": state_gains}
    tensors |= {f"{block}.{part}.weight": tensor for part, tensor in added.items()}
    tensors[f"{block}.shared_head.norm.weight"] = own[f"{_TRUNK}.norm.weight"]
    for connection in (layer.layers[0].attn_hc, layer.layers[0].ffn_hc):
        connection.forward = lambda streams: (torch.ones(streams.shape[:3]), torch.eye(4), streams[:, :, 0])

    def step(embedded, states):
        joined = torch.cat([_normed(embedded, token_gains, 1e-5), _normed(states, state_gains, 1e-5)], dim=1)
        result = layer(inputs_embeds=(joined @ projection.T)[None], use_cache=False).last_hidden_state[0]
        return result, result

    return lambda ids: model.model(input_ids=ids, use_cache=False).last_hidden_state[0], step


def _qwen_predictor(model, layer, own, tensors):
    """The streams from before a read-out go in, and come out."""
    size, seen = 64, {}
    fc_hidden, fc_embedding = _random(size, size), _random(size + 1, size)[1:]
    token_gains, state_gains = _random(size), _random(4 * size)
    tensors |= {key.replace(_TRUNK, "mtp"): own[key] for key in own if re.match(rf"{_TRUNK}\.(layers|hyper)", key)}
    added = {"fc_hidden": fc_hidden, "fc_embedding": fc_embedding}
    added |= {"pre_fc_norm_embedding": token_gains, "pre_fc_norm_hidden": state_gains}
    tensors |= {f"mtp.{part}.weight": tensor for part, tensor in added.items()}
    for each in (model.model.language_model, layer):
        each.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.update(streams=inputs[0][0]))
    layer.layers[0].register_forward_pre_hook(lambda _, inputs: (seen["given"][None],))

    def first_states(ids):
        model.model(input_ids=ids, use_cache=False)
        return seen["streams"]

    def step(embedded, states):
        from_states = _normed(states, 1 + state_gains, 1e-6).unflatten(1, (4, size)) @ fc_hidden.T
        seen["given"] = (from_states + (_normed(embedded, 1 + token_gains, 1e-6) @ fc_embedding.T)[:, None]).flatten(1)
        result = layer(inputs_embeds=embedded[None], use_cache=False).last_hidden_state[0]
        return seen["streams"], result

    return first_states, step


QWEN_3_8_FLASH_NEXT = {
    **{"architectures": ["Qwen4ExpForCausalLM"], "dtype": "bfloat16", "vocab_size": 248320, "eos_token_id": 248044},
    **{"hidden_size": 2560, "num_hidden_layers": 48, "max_position_embeddings": 262144, "rope_theta": 1e7},
    **{"num_attention_heads": 24, "num_key_value_heads": 2, "partial_rotary_factor": 0.25},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 48, "output_gate_type": "sigmoid"},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "ple_layer_ids": [2], "split_ngram_parts": 128},
    **{"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 640},
    **{"shared_expert_intermediate_size": 640, "indexer_n_heads": 4, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
GLM_5_3_FLASH = {
    **{"architectures": ["Glm5NextForConditionalGeneration"], "dtype": "bfloat16", "vocab_size": 154880},
    **{"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 45, "num_attention_heads": 64},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256},
    **{"n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4},
    "quantization_config": published.BLOCK_FP8,
}
