"""How a LoRA adapter is named, in `--lora-modules` and in Python, and what it must fit."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from engine.utils.errors import EngineError, RequestError


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for `LLM.generate` and `LLM.chat`. Its files are read when it is first used."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT wrote, or a name on the hub."""
    base_model_name: str | None = None
    """Takes the place of the adapter's own base_model_name_or_path."""
    load_inplace: bool = False
    """Whether each call reads the files again."""

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError(
                "LoRARequest needs a lora_path: the adapter's folder, or its name on the hub.", "lora_path"
            )


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One item of `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None


class AdapterBase(msgspec.Struct, frozen=True):
    """What an adapter must fit."""

    dtype: str
    max_rank: int
    modules: dict[str, tuple[int, int]]
    """The shape of the weight of each module that takes adapters, by its short name."""


def read_lora_modules(items: Sequence[str | dict[str, Any]]) -> list[LoraModule]:
    modules: dict[str, LoraModule] = {}
    for item in items:
        module = _read_module(item)
        if module.name in modules:
            raise EngineError(f"--lora-modules: two adapters are named {module.name}. Rename one.")
        modules[module.name] = module
    return list(modules.values())


def _read_module(item: str | dict[str, Any]) -> LoraModule:
    advice = 'Give each adapter as NAME=PATH, or as {"name": "NAME", "path": "PATH"}.'
    if isinstance(item, str) and not item.lstrip().startswith("{"):
        name, _, path = item.partition("=")
        module = LoraModule(name.strip(), path.strip())
    else:
        try:
            module = msgspec.convert(json.loads(item) if isinstance(item, str) else item, LoraModule)
        except (ValueError, msgspec.ValidationError) as error:
            raise EngineError(f"--lora-modules: {item} is invalid ({error}). {advice}") from None
    if not module.name or not module.path:
        raise EngineError(f"--lora-modules: {item} lacks a name or a path. {advice}")
    return module
