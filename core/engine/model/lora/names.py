"""The names by which an adapter's modules are matched with the model's."""

import re
from collections.abc import Iterable

# A checkpoint and transformers' modules, whose names PEFT saves, nest a text model under these in different ways.
_TRUNK = re.compile(r"^((model|language_model)\.)+")


def short_name(module: str) -> str:
    """A module's name from the blocks on, such as layers.0.mlp.up_proj."""
    return _TRUNK.sub("", module)


def has_suffix(module: str, suffixes: Iterable[str]) -> bool:
    """Whether a module's name ends with one of these, in whole parts."""
    return any(f".{module}".endswith(f".{suffix}") for suffix in suffixes)


def tensor_names(module: str) -> tuple[str, str]:
    """The names of a module's A and B."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
