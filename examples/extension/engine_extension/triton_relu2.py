"""The squared ReLU in Triton, with a block size that `engine tune` can vary."""

from collections.abc import Mapping
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Kernel, Tunable
from engine_extension.relu2 import Relu2Spec
from engine_kernels import launch

_BLOCKS = ("128", "512", "2048")


@triton.jit
def relu2(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """x and out are [tokens, SIZE]. A program takes BLOCK values of one token."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * SIZE + columns
    positive = tl.maximum(tl.load(x + offsets, columns < SIZE).to(tl.float32), 0)
    tl.store(out + offsets, positive * positive, columns < SIZE)


class Relu2(Kernel[Relu2Spec]):
    name = "relu2"
    captures_prefill = True

    def __init__(self, spec: Relu2Spec, block: int = 512) -> None:
        super().__init__(spec)
        self._block = block

    def describe(self) -> str:
        return f"blocks of {self._block}"

    def tunables(self) -> list[Tunable]:
        return [Tunable("block", 256, tuple(each for each in _BLOCKS if int(each) != self._block))]

    def with_tuning(self, choices: Mapping[str, str]) -> Self:
        if choices.keys() != {"block"} or choices["block"] not in _BLOCKS:
            raise ValueError(f"its one setting is block, out of {', '.join(_BLOCKS)}")
        return type(self)(self.spec, int(choices["block"]))

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        launch(
            relu2, (len(x), triton.cdiv(self.spec.size, self._block)), x, out, SIZE=self.spec.size, BLOCK=self._block
        )
        return out
