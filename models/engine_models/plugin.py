"""Offers the bundled architectures to the engine."""

from engine.layers import Architecture
from engine.plugin import hookimpl
from engine_models import llama

api_version = 1


@hookimpl
def engine_models() -> list[Architecture]:
    return [
        Architecture("LlamaForCausalLM", llama.build_llama),
        Architecture("Qwen2ForCausalLM", llama.build_qwen2),
        Architecture("Qwen3ForCausalLM", llama.build_qwen3),
    ]
