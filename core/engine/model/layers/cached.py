"""The bases of the layers that cache: in blocks of keys and values, or in a recurrent state."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Layer
from engine.spec.batch import Batch
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.cache_group import FULL, STATE, CacheGroup


class CachedLayer(Layer):
    """A layer with a paged KV cache, which its kernel's layout allocates."""

    cache_group: CacheGroup = FULL
    kernel: Any
    cache: Tensor

    def cache_layout(self, kernel: Any) -> KVLayout:
        """Override it where several layers hold the caches of one operation. Its blocks may have fewer slots."""
        layout: KVLayout = kernel.layout
        return layout

    def cache_bytes(self, kernel: Any) -> int:
        return self.cache_layout(kernel).page_bytes

    def allocate_cache(self, blocks: int, device: torch.device) -> None:
        self.cache = self.cache_layout(self.kernel).allocate(blocks, device)


class StatefulLayer(Layer):
    """A layer with a recurrent state, which its kernel allocates. A request's slot is its `req_index`."""

    cache_group: CacheGroup = STATE
    kernel: Any
    states: Tensor

    def cache_bytes(self, kernel: Any) -> int:
        return int(kernel.allocate(1, torch.device("meta")).nbytes)

    def allocate_cache(self, blocks: int, device: torch.device) -> None:
        self.states = self.kernel.allocate(blocks, device)

    def copy_state(self, source: int, destination: int) -> None:
        self.states[destination] = self.states[source]

    @abstractmethod
    def settle(self, batch: Batch) -> None:
        """Advances the states by their accepted draft tokens. `batch` is a verify batch that is all padding."""


class CacheScales:
    """The scales that a checkpoint may have calibrated for an FP8 cache. Without them, the scale is 1."""

    def __init__(self, name: str, parts: str, k_proj: str = "k_proj", v_proj: str = "v_proj") -> None:
        """`parts` is "kv", or "k" for a cache with one scale."""
        self._choices: dict[str, list[Stored]] = {}
        for part, module in (("k", k_proj), ("v", v_proj)):
            spellings = (f"{part}_scale", f"{module}.{part}_scale", f"{module}.output_scale", "kv_scale")
            self._choices[part] = [
                Stored(f"{name}.{spelling}", (), optional=True, other_shapes=((1,),)) for spelling in spellings
            ]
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
