"""The cache layout that the shared attention kernels read."""

import torch
from torch import Tensor

from engine.plugin import KVLayout


def any_size(pool: Tensor) -> Tensor:
    """Marks a pool as larger than 2 GiB. Triton's AMD back end would build a second kernel for a smaller one."""
    pool.ptr_range = lambda: 2**63  # type: ignore[attr-defined]
    return pool


class HeadMajor(KVLayout):
    """[pages, vectors, page_size, size]: a program reads one head, so a head's part of a page is contiguous."""

    name = "head-major"

    def allocate(self, pages: int, device: torch.device) -> Tensor:
        spec = self.spec
        return any_size(
            torch.empty(pages, spec.vectors, spec.page_size, spec.size, dtype=spec.storage_dtype, device=device)
        )

    def write(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        cache[slots // self.spec.page_size, :, slots % self.spec.page_size] = entries.view(cache.dtype)

    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        return cache[slots // self.spec.page_size, :, slots % self.spec.page_size].view(self.spec.dtype)
