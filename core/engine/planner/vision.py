"""Plans a model's vision tower, or finds the reason to serve only text."""

from collections.abc import Mapping
from typing import Any

from engine.model.checkpoint.source import Source


def read_processor_settings(source: Source) -> Mapping[str, Any]:
    """The keys of a checkpoint's processor files, on one level. Empty if it has none."""
    settings = source.read_json("preprocessor_config.json") | source.read_json("processor_config.json")
    nested = settings.pop("image_processor", None)  # transformers 5 saves both in one file
    return settings | nested if isinstance(nested, dict) else settings
