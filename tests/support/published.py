"""The figures in the published models' config.json files."""


def _yarn(factor, length, **more):
    return {
        "type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": length,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        **more,
    }


QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "torch_dtype": "bfloat16",
}
QWEN3_30B = QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_NEXT = QWEN3_30B | {
    "architectures": ["Qwen3NextForCausalLM"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 262144,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_DEEPSEEK_TEXT = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_scaling": _yarn(40, 4096),
    "torch_dtype": "bfloat16",
}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TENSOR_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": ["lm_head"]}
EXPERTS_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
        }
    },
}
DEEPSEEK_R1 = {"architectures": ["DeepseekV3ForCausalLM"], "quantization_config": BLOCK_FP8, **_DEEPSEEK_TEXT}
KIMI_K27 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "text_config": _DEEPSEEK_TEXT
    | {"vocab_size": 163840, "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384}
    | {"n_group": 1, "topk_group": 1, "rope_scaling": _yarn(64, 4096), "quantization_config": EXPERTS_INT4},
}
MISTRAL_SMALL_4 = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "quantization_config": TENSOR_FP8,
    "text_config": _DEEPSEEK_TEXT
    | {"model_type": "mistral4", "vocab_size": 131072, "hidden_size": 4096, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64}
    | {"first_k_dense_replace": 0, "n_routed_experts": 128, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    | {"rope_scaling": _yarn(128, 8192, llama_4_scaling_beta=0.1)},
}
_QWEN3_5_TEXT = {key: value for key, value in QWEN3_NEXT.items() if key != "architectures"} | {"vocab_size": 248320}
QWEN3_5_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": _QWEN3_5_TEXT
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "linear_num_value_heads": 48}
    | {"num_attention_heads": 24, "num_key_value_heads": 4},
}
QWEN3_5_35B = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "text_config": _QWEN3_5_TEXT
    | {"intermediate_size": None, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
}
QWEN3_5_397B = QWEN3_5_35B | {
    "text_config": _QWEN3_5_TEXT
    | {"hidden_size": 4096, "intermediate_size": None, "num_hidden_layers": 60, "linear_num_value_heads": 64}
    | {"num_attention_heads": 32, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
}
_MODELOPT = {"quant_method": "modelopt", "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
_W4A16 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_QWEN3_6_MODULES = {
    **{f"linear_attn.{name}": {"quant_algo": "FP8"} for name in ("in_proj_qkv", "in_proj_z", "out_proj")},
    **{f"self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkvo"},
    **{f"mlp.{name}_proj": _W4A16 for name in ("gate", "up", "down")},
}
_QWEN3_6_LAYERS = {"lm_head": _W4A16} | {
    f"model.language_model.layers.{index}.{name}": form
    for index in range(64)
    for name, form in _QWEN3_6_MODULES.items()
}
QWEN3_6_27B_NVFP4 = QWEN3_5_27B | {
    "quantization_config": _MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": _QWEN3_6_LAYERS}
}
GLM_4_5_AIR = {
    "architectures": ["Glm4MoeForCausalLM"],
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
GLM_4_7_FLASH = {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "max_position_embeddings": 202752,
    "dtype": "bfloat16",
}
MINIMAX_M2 = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 204800,
    "dtype": "bfloat16",
    "quantization_config": BLOCK_FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]},
}
MINISTRAL_3_3B = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "dtype": "bfloat16",
    "text_config": {
        "model_type": "ministral3",
        "vocab_size": 131072,
        "hidden_size": 3072,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 262144,
        "rope_parameters": _yarn(16, 16384, llama_4_scaling_beta=0.1),
        "tie_word_embeddings": True,
    },
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
GPT_OSS_120B = GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}
_GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
_GEMMA |= {"sliding_window": 1024, "dtype": "bfloat16"}
GEMMA_3_27B = _GEMMA | {"architectures": ["Gemma3ForConditionalGeneration"], "num_hidden_layers": 62, "head_dim": 128}
GEMMA_4_31B = _GEMMA | {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "num_hidden_layers": 60,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GEMMA_4_31B_NVFP4 = GEMMA_4_31B | {
    "quantization_config": _MODELOPT | {"quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*"]}
}
GEMMA_4_26B = GEMMA_4_31B | {
    **{"num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
    **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}
