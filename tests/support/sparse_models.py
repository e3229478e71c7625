"""DeepSeek-V3.2, GLM-5 and MiniMax-M3: tiny configs, and the figures of the published ones."""

from support import published, tiny

_INDEXER = {"q_lora_rank": 64, "index_n_heads": 12, "index_head_dim": 32, "index_topk": 20}
DEEPSEEK = tiny._DEEPSEEK | _INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
GLM = tiny._GLM_LITE | _INDEXER | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}
# An even split into two stages would part the third layer from its indexer.
GLM |= {"num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "shared"], "rms_norm_eps": 1e-5}
BLOCKS = {"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_block_size": 12, "sparse_topk_blocks": 3}
BLOCKS |= {"sparse_attention_freq": [0, 1, 1], "sparse_local_block": 1}
_M3_TEXT = tiny._QWEN | {
    **{"num_hidden_layers": 3, "hidden_act": "swigluoai", "rotary_dim": 16, "partial_rotary_factor": 0.5},
    **{"num_local_experts": 5, "num_experts_per_tok": 2, "moe_layer_freq": [0, 1, 1], "swiglu_limit": 3.0},
    **{"dense_intermediate_size": 128, "shared_intermediate_size": 96, "sparse_attention_config": BLOCKS},
}
MINIMAX = {
    **{"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "model_type": "minimax_m3_vl"},
    **{"text_config": _M3_TEXT, "tie_word_embeddings": False, "projector_hidden_size": 32},
    "vision_config": tiny._TOWER | {"image_size": 28, "patch_size": 2},
}
TINY = {"deepseek_v32": DEEPSEEK, "glm_moe_dsa": GLM, "minimax_m3": MINIMAX}

_DSA = {"index_head_dim": 128, "index_topk": 2048}
DEEPSEEK_V32 = published.DEEPSEEK_R1 | _DSA | {"architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 64}
GLM_5_2 = _DSA | {
    **{"architectures": ["GlmMoeDsaForCausalLM"], "dtype": "bfloat16", "quantization_config": published.BLOCK_FP8},
    **{"vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78},
    **{"num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192},
    **{"qk_rope_head_dim": 64, "v_head_dim": 256, "max_position_embeddings": 2**20, "rope_theta": 8e6},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"index_n_heads": 32, "index_topk_freq": 4, "index_skip_topk_offset": 3},
}
_NEW_IN_5_2 = ("quantization_config", "index_topk_freq", "index_skip_topk_offset")
GLM_5 = {key: value for key, value in GLM_5_2.items() if key not in _NEW_IN_5_2} | {"max_position_embeddings": 202752}
_AFTER_THREE = [0] * 3 + [1] * 57
MINIMAX_M3 = {
    **{"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "dtype": "bfloat16", "vocab_size": 200064},
    **{"hidden_size": 6144, "intermediate_size": 3072, "num_hidden_layers": 60, "max_position_embeddings": 2**20},
    **{"num_attention_heads": 64, "num_key_value_heads": 4, "rotary_dim": 64, "num_local_experts": 128},
    **{"num_experts_per_tok": 4, "moe_layer_freq": _AFTER_THREE},
    "sparse_attention_config": {"sparse_attention_freq": _AFTER_THREE},
}
