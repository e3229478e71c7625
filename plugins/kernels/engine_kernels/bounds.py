"""Keeps an interpreted kernel inside the tensors that it was given.

On a CPU, a stray read usually finds some memory, and a later mask hides its value. On a card it is a memory fault.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def _tensors(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(tensor := getattr(argument, "base", argument), torch.Tensor):  # Triton's wrappers have a base
            yield tensor


class Bounds:
    """The address ranges that a launch may touch: its tensors' whole storages, each one allocation on a card."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        storages = (tensor.untyped_storage() for tensor in _tensors(arguments))
        self._spans = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}

    def check(self, verb: str, addresses: NDArray[np.uint64], mask: NDArray[Any], size: int) -> None:
        used = np.asarray(addresses)[np.asarray(mask, bool)]
        if not used.size:
            return
        lowest, highest = int(used.min()), int(used.max())
        if any(start <= lowest and highest + size <= end for start, end in self._spans):  # the usual case, quickly
            return
        for start, end in self._spans:  # `tl.where` can mix the pointers of several tensors
            used = used[(used < start) | (used + size > end)]
        if used.size:
            raise IndexError(f"an unmasked lane {verb} outside the kernel's tensors, which would fault a GPU")
