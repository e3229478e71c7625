"""A checkpoint's JSON files, which people edit by hand."""

import functools
import json
from pathlib import Path
from typing import Any

from engine.model.checkpoint.textfile import not_utf8, read_bytes
from engine.utils.console import log
from engine.utils.errors import EngineError


def read_value(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_conflicts, parse_float=_number)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except json.JSONDecodeError as error:
        raise EngineError(
            f"{path} cannot be read as JSON (line {error.lineno}: {error.msg}). Correct it, or download it again. "
            "JSON has no comments, no comma before a closing bracket, and only straight double quotes."
        ) from None
    except ValueError as error:
        raise EngineError(f"{path}: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    values = read_value(path)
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
    """A whole number as an int, because some tools write every number with a point."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**31 else value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, refused if it sets one key to two values."""
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not values[key] and value != values[key]:
            raise ValueError(f"{key} is set twice, to different values. Keep one of the two.")
    return values
