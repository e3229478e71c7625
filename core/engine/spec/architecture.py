"""A model architecture, as a plugin offers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.config.pooling import PoolingMode, Task
from engine.spec.vision import Vision


@dataclass(frozen=True)
class Architecture:
    """Maps a name in config.json to the function that builds such a model."""

    name: str
    """As config.json lists it under `architectures`."""
    build: Callable[[Any, Any], Any]
    """Takes a `Config` and a `Context`, and returns a `Model`. All three are in `engine.layers`."""
    example: Mapping[str, Any] | None = field(default=None, compare=False)
    """A small config.json. The conformance kit builds it, and tries the plugin's kernels on its operations."""
    vision: Vision | None = None
    """Its image processor and vision tower, if it has them."""
    refusal: str = ""
    """For a model that is known and cannot be served: why not. It is then not listed, and `build` is never called."""
    tasks: tuple[Task, ...] = ("generate",)
    """What it can be built for; the first is the default. To embed or score, `build` reads `Context.pooling`."""
    pooling_mode: PoolingMode = "lasttoken"
    """For a checkpoint whose files name none."""
