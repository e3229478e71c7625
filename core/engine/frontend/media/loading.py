"""Makes the frontend's own image processor, as the ranks made theirs."""

import contextlib
import functools
from typing import Any

import PIL.Image

from engine.config.options import Options
from engine.frontend.media.reader import PictureReader
from engine.model.checkpoint.source import Source
from engine.utils.errors import EngineError


def load_reader(options: Options, source: Source, config: dict[str, Any], max_features: int) -> PictureReader:
    # These import torch, which a text-only frontend need not wait for.
    from engine.model.layers.config import Config
    from engine.planner.vision import read_processor_settings
    from engine.platform.registry import Registry

    settings = Config(config)
    architecture = Registry.load().architecture(settings.architectures)
    if not architecture.vision:
        raise EngineError(
            f"{architecture.name} has a vision tower on the ranks, and none here. Install the same plugins."
        )
    factory = functools.partial(architecture.vision.processor, settings, read_processor_settings(source))
    reader = PictureReader(options, factory, max_features)
    # Otherwise the first picture would import Pillow's readers and transformers' processor, beside live streams.
    PIL.Image.init()
    with contextlib.suppress(ValueError):
        reader.default.processor(PIL.Image.new("RGB", (64, 64)))
    return reader
