"""The models that look like supported ones, and are refused by name."""

from typing import NoReturn

from engine.layers import Architecture, Config, Context

_UNCHECKED = "and transformers has no implementation of it against which ours could be checked"


def _never_built(config: Config, context: Context) -> NoReturn:
    raise NotImplementedError


def _refused(reason: str, *names: str) -> list[Architecture]:
    return [Architecture(name, _never_built, refusal=reason) for name in names]


ARCHITECTURES = [
    *_refused(
        f"DeepSeek-V4.1 has layers that V4 lacks, {_UNCHECKED}. Use DeepSeek-V4.",
        "DeepseekV41ForCausalLM",
        "DeepseekV41ForConditionalGeneration",
    ),
    *_refused(f"Kimi K3 has layers that K2 lacks, {_UNCHECKED}. Use Kimi K2.7.", "KimiK3ForConditionalGeneration"),
]
