"""An operation of the plugin's own: the squared ReLU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.plugin import Case, Kernel, Op, Random, Spec


class Relu2Spec(Spec, frozen=True, kw_only=True):
    """out = max(x, 0)², on [tokens, size]."""

    size: int
    dtype: torch.dtype

    def describe(self) -> str:
        return f"{self.size} wide"

    @property
    def token_bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Reference(Kernel[Relu2Spec]):
    """The squared ReLU in plain PyTorch."""

    name = "relu2"
    captures_prefill = True

    def __call__(self, x: Tensor) -> Tensor:
        return x.relu().square()


class Relu2Op(Op[Relu2Spec]):
    name = "relu2"
    spec_type = Relu2Spec

    def reference(self, spec: Relu2Spec, layout: None) -> Reference:
        return Reference(spec)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        return partial(kernel, random(tokens, kernel.spec.size, dtype=kernel.spec.dtype))

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> list[Case]:
        return [Case("relu2, 1,100 wide", Relu2Spec(size=1100, dtype=dtype))]
