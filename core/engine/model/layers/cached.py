"""What the layers with a paged cache have in common."""

from typing import Any

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Layer
from engine.spec.cache import CacheSpec


class CachedLayer(Layer):
    """The runner allocates `cache` through the kernel's layout."""

    kernel: Any
    cache: Tensor


class CacheScales:
    """The scales that a checkpoint may have calibrated for an FP8 cache. Without them, the scale is 1."""

    def __init__(self, name: str, parts: str) -> None:
        spellings = ("{0}.{1}_scale", "{0}.{1}_proj.{1}_scale", "{0}.{1}_proj.output_scale", "{0}.kv_scale")
        self._choices = {
            part: [Stored(each.format(name, part), (), optional=True, other_shapes=((1,),)) for each in spellings]
            for part in "kv"
        }
        self._parts = parts
        self.stored = [each for choices in self._choices.values() for each in choices]

    def read(self, reader: Reader, spec: CacheSpec) -> Tensor | None:
        if not spec.quantized:
            return None
        scales = torch.ones(len(self._parts), device=reader.device)
        for index, part in enumerate(self._parts):
            if found := next((each for each in self._choices[part] if reader.holds(each.name)), None):
                # Calibration fills e4m3fn's range, and e4m3fnuz has about half of that.
                scale = reader.fetch(found, torch.float32).item() * (2 if spec.dtype == torch.float8_e4m3fnuz else 1)
                scales[index] = scale if scale > 0 else 1
        return scales
