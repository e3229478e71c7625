"""GELU, between the two GEMMs of an encoder's MLP."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Case, Kernel, Op, Random, Spec


class EncoderGeluSpec(Spec, frozen=True, kw_only=True):
    """A call takes a contiguous [tokens, size], which it may overwrite, and returns its GELU."""

    size: int
    dtype: torch.dtype
    tanh: bool
    """The approximation, in place of the exact form."""
    gated: bool = False
    """The input has `size` gates, then as many values, and the result is gelu(gate) × value."""

    @property
    def token_bytes(self) -> int:
        return (1 + self.gated) * self.size * self.dtype.itemsize

    def describe(self) -> str:
        return ", ".join([f"{self.size} wide", "tanh" if self.tanh else "exact", *["gated"] * self.gated])


class Reference(Kernel[EncoderGeluSpec]):
    name = "gelu"
    priority = 0
    captures_prefill = True

    def __call__(self, x: Tensor) -> Tensor:
        spec = self.spec
        out = functional.gelu(x[:, : spec.size], approximate="tanh" if spec.tanh else "none")
        return out.mul_(x[:, spec.size :]) if spec.gated else out


class GeluOp(Op[EncoderGeluSpec]):
    name = "encoder gelu"
    spec_type = EncoderGeluSpec

    def reference(self, spec: EncoderGeluSpec, layout: None) -> Reference:
        return Reference(spec)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        x = random(max(tokens, 3), (1 + spec.gated) * spec.size, dtype=spec.dtype, spread=2)
        return lambda: kernel(x.clone())

    def meta_result(self, spec: EncoderGeluSpec, *arguments: Any) -> Tensor:
        x: Tensor = arguments[0]
        return x.new_empty(len(x), spec.size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        yield Case("encoder GELU", EncoderGeluSpec(size=1100, dtype=dtype, tanh=False))
