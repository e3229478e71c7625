"""A checkpoint's JSON files, which people edit by hand."""

import functools
import json
from pathlib import Path
from typing import Any

from engine.model.checkpoint.textfile import read_text
from engine.utils.console import log
from engine.utils.errors import EngineError


def read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = json.loads(text, object_pairs_hook=_without_conflicts, parse_float=_number)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()):
            raise EngineError(f"{path} cannot be read as JSON: it is empty or cut short. Download it again.") from None
        raise EngineError(
            f"{path} cannot be read as JSON (line {error.lineno}, at {text[error.pos :][:20]!r}). Correct it: "
            "JSON has no comments, no comma before a closing bracket, and only straight double quotes."
        ) from None
    except ValueError as error:
        raise EngineError(f"{path}: {error}") from None
    if not isinstance(values, dict):
        raise EngineError(f"{path} does not hold a JSON object. Correct it.")
    ends = values.get("eos_token_id")
    if not all(isinstance(end, int | None) for end in (ends if isinstance(ends, list) else [ends])):
        raise EngineError(f"{path}: eos_token_id is {ends!r}. Make it a number or a list of them, without quotes.")
    for key in values:
        if key != key.strip().lower():
            _warn_once(f"{path.name}: {key!r} may be passed over. Settings are spelled as in {key.strip().lower()!r}.")
    return values


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _number(text: str) -> int | float:
    """Some tools write every number with a point."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**31 else value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """People paste a setting in, above the line that already has it."""
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not values[key] and value != values[key]:
            raise ValueError(f"{key} is set twice, to different values. Keep one of the two.")
    return values
