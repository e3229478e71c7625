"""Offers the bundled architectures, and their formats for reasoning and tool calls, to the engine."""

from engine.formats import FallbackTemplate, ReasoningFormat, TokenizerFormat, ToolFormat
from engine.layers import Architecture
from engine.plugin import QuantizationMethod, hookimpl
from engine_models import (
    deepseek,
    deepseek_template,
    formats,
    gemma,
    glm,
    gpt_oss,
    granite,
    kimi_tokenizer,
    llama,
    minimax,
    mistral,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)

api_version = 1


@hookimpl
def engine_models() -> list[Architecture]:
    return [
        Architecture("LlamaForCausalLM", llama.build_llama),
        Architecture("MistralForCausalLM", mistral.build_mistral),
        Architecture("MinistralForCausalLM", mistral.build_mistral),
        Architecture("SmolLM3ForCausalLM", smollm3.build_smollm3),
        Architecture("GraniteMoeHybridForCausalLM", granite.build_granite),
        Architecture("Qwen2ForCausalLM", qwen.build_qwen2),
        Architecture("Qwen3ForCausalLM", qwen.build_qwen3),
        Architecture("Qwen3MoeForCausalLM", qwen_moe.build_qwen3_moe),
        Architecture("Qwen3NextForCausalLM", qwen_moe.build_qwen3_next),
        Architecture("Qwen3_5ForConditionalGeneration", qwen3_5.build_qwen3_5),
        Architecture("Qwen3_5ForCausalLM", qwen3_5.build_qwen3_5),
        Architecture("Qwen3_5MoeForConditionalGeneration", qwen3_5.build_qwen3_5_moe),
        Architecture("Qwen3_5MoeForCausalLM", qwen3_5.build_qwen3_5_moe),
        Architecture("DeepseekV3ForCausalLM", deepseek.build_deepseek_v3),
        Architecture("KimiK25ForConditionalGeneration", deepseek.build_kimi_k25),
        Architecture("Kimi_K25ForConditionalGeneration", deepseek.build_kimi_k25),  # as transformers saves it
        Architecture("Mistral4ForCausalLM", deepseek.build_mistral4),
        Architecture("Mistral3ForConditionalGeneration", mistral.build_mistral3),
        Architecture("Ministral3ForCausalLM", mistral.build_ministral3),
        Architecture("Glm4MoeForCausalLM", glm.build_glm4_moe),
        Architecture("Glm4MoeLiteForCausalLM", glm.build_glm4_moe_lite),
        Architecture("MiniMaxM2ForCausalLM", minimax.build_minimax_m2),
        Architecture("GptOssForCausalLM", gpt_oss.build_gpt_oss),
        Architecture("Gemma3ForCausalLM", gemma.build_gemma3),
        Architecture("Gemma3ForConditionalGeneration", gemma.build_gemma3),
        Architecture("Gemma4ForCausalLM", gemma.build_gemma4),
        Architecture("Gemma4ForConditionalGeneration", gemma.build_gemma4),
    ]


@hookimpl
def engine_weight_formats() -> list[QuantizationMethod]:
    return [gpt_oss.MXFP4]


@hookimpl
def engine_formats() -> list[ReasoningFormat | ToolFormat]:
    return [*formats.REASONING, *formats.TOOLS]


@hookimpl
def engine_tokenizers() -> list[TokenizerFormat]:
    return [kimi_tokenizer.KIMI]


@hookimpl
def engine_fallback_templates() -> list[FallbackTemplate]:
    return [deepseek_template.DEEPSEEK_V3]
