"""A lossy cache layout: keys and values in int8, with a scale for each head of each token."""

import torch
from torch import Tensor

from engine.plugin import KVLayout
from engine_kernels import any_size

SCALE_BYTES = 4


class Int8Layout(KVLayout):
    """[slots, vectors, size + 4] in int8. A vector's codes are followed by its fp32 scale."""

    name = "int8"
    tolerance = 0.04

    def allocate(self, pages: int, device: torch.device) -> Tensor:
        shape = (pages * self.spec.page_size, self.spec.vectors, self.spec.size + SCALE_BYTES)
        return any_size(torch.empty(shape, dtype=torch.int8, device=device))

    def write(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        scales = entries.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        codes = (entries / scales).round().to(torch.int8)
        cache[slots] = torch.cat([codes, scales.view(torch.int8)], dim=-1)

    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        stored = cache[slots]
        scales = stored.view(torch.float32)[..., -1:]
        return (stored[..., : self.spec.size] * scales).to(self.spec.dtype)
