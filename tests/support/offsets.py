"""A pool of over 2³¹ elements. Memory that is never touched costs nothing."""

import torch

from engine.plugin import Batch, Span
from support.plugins import DEVICE


def far_page_equals_first(kernel, call):
    """`call(rows, cache, batch)` runs the kernel on a slice of nine tokens."""
    spec = kernel.spec.cache
    pages = 2**31 // (spec.vectors * spec.page_size * spec.size) + 2
    cache = kernel.layout.allocate(pages, DEVICE)

    def run(page, first, count):
        places = range(first, first + count)
        lists = (places, [spec.page_size * page + p for p in places], [0], [0, count], [[page]], [first + 1])
        tensors = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in lists)
        return call(slice(first, first + count), cache, Batch(*tensors, int(count == 1), (Span(0, first, count),)))

    near, far = (torch.cat([run(page, 0, 3), run(page, 3, 1), run(page, 4, 5)]) for page in (0, pages - 1))
    assert torch.equal(near, far)
    assert torch.equal(cache[0, :, :9], cache[-1, :, :9])
