"""Helpers for the rules of a quantization method, which say from `quantization_config` how each module is stored."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

from engine.model.quantization.encodings import UNQUANTIZED, Encoding
from engine.utils.errors import EngineError

Json = dict[str, Any]
Rules = list[tuple[Callable[[str], object], Encoding]]
"""Pairs of a test of a module's name, and how such modules are stored. The first that matches counts."""


def every_module(name: str) -> bool:
    """The test for a last rule."""
    return True


def require_setting(values: Json, key: str, *allowed: object) -> None:
    """Refuses the checkpoint unless this key has one of the allowed values. None allows it to be absent."""
    if values.get(key) not in allowed:
        supported = " or ".join(repr(each) for each in allowed if each not in (None, {})) or "leaving it out"
        raise EngineError(
            f"config.json: quantization with {key}={values.get(key)!r} is not supported, only {supported}. "
            "Use another checkpoint of this model."
        )


def module_names(values: Json, key: str) -> list[str]:
    names = values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} is not a list of names")
    return names


def ignore_rules(values: Json, *keys: str) -> Rules:
    """Rules that leave unquantized the modules that are listed under these keys.

    An entry is a regular expression after "re:", a shell pattern, or any run of the dotted parts of a name.
    """
    patterns = [name for key in keys for name in module_names(values, key)]
    plain = {pattern for pattern in patterns if not pattern.startswith("re:") and "*" not in pattern}
    others = [re.compile(p[3:] if p.startswith("re:") else fnmatch.translate(p)) for p in patterns if p not in plain]
    lengths = {pattern.count(".") + 1 for pattern in plain}

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start : start + length]) for length in lengths for start in range(len(parts)))
        return any(each.match(module) for each in others) or not plain.isdisjoint(runs)

    return [(matches, UNQUANTIZED)]
