"""Measures the memory that tensors take, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """`peak` is the most bytes that were held at once by the tensors that PyTorch's operations allocated."""

    def __init__(self):
        super().__init__()
        self._sizes = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for is_new, tensors in ((False, (args, kwargs)), (True, result)):
            for tensor in tree_leaves(tensors):
                if isinstance(tensor, torch.Tensor):
                    self._sizes.setdefault(tensor.untyped_storage(), is_new * tensor.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result
