"""The options about pictures whose values are JSON: --limit-mm-per-prompt and --media-io-kwargs."""

import json
from collections.abc import Mapping
from typing import Any

from engine.utils.console import log
from engine.utils.errors import EngineError

_DEFAULT_MAX_IMAGES = 999  # as in vLLM
_WHITE = (255, 255, 255)


def read_limits(text: str) -> Any:
    """--limit-mm-per-prompt as a flag spells it: JSON, or the older image=2,video=0. Raises ValueError."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = (item.split("=") for item in text.split(","))
    return {kind.strip().lower(): int(count) for kind, count in pairs}


def image_limit(limits: Mapping[str, Any]) -> int:
    count = limits.get("image", _DEFAULT_MAX_IMAGES)
    if isinstance(count, dict):
        count = count.get("count", _DEFAULT_MAX_IMAGES)
    if isinstance(count, str) and count.isdecimal():  # quoted in YAML
        count = int(count)
    if type(count) is not int or count < 0:
        raise EngineError(f'--limit-mm-per-prompt: {count!r} is not a count of images. Write it as in {{"image": 4}}.')
    return count


def background_color(media_io_kwargs: Mapping[str, Any]) -> tuple[int, ...]:
    """What shows through a transparent picture."""
    settings = media_io_kwargs.get("image") or {}
    color = settings.get("rgba_background_color", _WHITE) if isinstance(settings, dict) else None
    levels = color if isinstance(color, list | tuple) else ()
    if len(levels) != 3 or not all(type(level) is int and 0 <= level <= 255 for level in levels):
        raise EngineError(
            '--media-io-kwargs: write a color from 0 to 255, as in {"image": {"rgba_background_color": [0, 0, 0]}}.'
        )
    return tuple(levels)


def check_media_options(limits: Mapping[str, Any], media_io_kwargs: Mapping[str, Any]) -> None:
    """Raises EngineError for a wrong value, and logs the keys that have no effect."""
    image_limit(limits)
    background_color(media_io_kwargs)
    _note_unused("--limit-mm-per-prompt", limits, "count", "--mm-processor-kwargs sets the size of pictures")
    _note_unused("--media-io-kwargs", media_io_kwargs, "rgba_background_color", "pictures are always read as RGB")


def _note_unused(flag: str, values: Mapping[str, Any], used: str, reason: str) -> None:
    if kinds := [kind for kind, value in values.items() if kind != "image" and value]:
        log.info("%s has no effect on %s: only text and images are served.", flag, ", ".join(kinds))
    image = values.get("image")
    if isinstance(image, dict) and (keys := [key for key in image if key != used]):
        log.info("%s: the image's %s has no effect: %s.", flag, ", ".join(keys), reason)
