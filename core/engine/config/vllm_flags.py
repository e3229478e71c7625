"""vLLM's options that the engine does not have. vllm_flags.toml lists them."""

import tomllib
from importlib import resources
from typing import Any, NamedTuple

from engine.utils.console import log
from engine.utils.errors import EngineError


class UnsupportedFlag(NamedTuple):
    """One such option. It is noted in the log, or refused if ignoring it would mislead."""

    reason: str
    refused: bool
    kind: str
    """"switches", "values" or "lists"."""
    harmless: list[str]
    """The values that ask for what the engine does anyway."""


_TABLE = tomllib.loads(resources.files("engine.config").joinpath("vllm_flags.toml").read_text("utf-8"))
SHORT_FLAGS: dict[str, str] = _TABLE["short_flags"]
UNSUPPORTED = {
    name: UnsupportedFlag(group["reason"], section == "refused", kind, group.get("harmless", {}).get(name, []))
    for section in ("no_effect", "refused")
    for group in _TABLE[section]
    for kind in ("switches", "values", "lists")
    for name in group.get(kind, ())
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def note(name: str, reason: str) -> None:
    log.info("%s has no effect: %s.", flag(name), reason)


def without_unsupported(values: dict[str, Any]) -> dict[str, Any]:
    """The engine's own options among `values`. Raises one error that names every refused flag."""
    refused: dict[str, list[str]] = {}
    for name, value in values.items():
        option = UNSUPPORTED.get(name)
        if option is None:
            continue
        if not option.refused:
            note(name, option.reason)
        elif not value or str(value) in option.harmless or (name == "headless" and values.get("node_rank")):
            note(name, "it asks for what the engine does anyway")
        else:
            refused.setdefault(option.reason, []).append(flag(name))
    if refused:
        raise EngineError("\n".join(f"{reason}. Leave out {', '.join(flags)}." for reason, flags in refused.items()))
    return {name: value for name, value in values.items() if name not in UNSUPPORTED}
