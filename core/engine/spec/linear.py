"""GEMMs, with the steps before and after them that a kernel may fuse."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.spec.activation import SWIGLU, Activation
from engine.spec.kernel import Kernel, Norm, Spec, dtype_name
from engine.spec.weights import DENSE, Matrix, WeightFormat


class LinearSpec(Spec, frozen=True, kw_only=True):
    """out = x · weightᵀ + bias, with an optional prologue and epilogue."""

    last_base_field: ClassVar[str | None] = "residual"
    in_features: int
    out_features: int
    dtype: torch.dtype
    """The dtype of the arithmetic, and of dense weights."""
    input_dtype: torch.dtype
    """The dtype of x. It differs from `dtype` only with `norm`."""
    output_dtype: torch.dtype
    weight_format: WeightFormat = DENSE
    bias: bool = False
    norm: Norm | None = None
    """Prologue: x is normalised first."""
    gated: bool = False
    """Epilogue: the weight has out_features gate rows, then as many up rows; out = silu(gate) × up."""
    residual: bool = False
    """Epilogue: the result is added to what `out` holds."""
    activation: Activation = SWIGLU
    """A feature: with `gated`, what takes the place of silu(gate) × up."""
    spare_rows: int = 0
    """A feature: the last rows of a dense weight that hold LoRA's A. They change later, so `pack` must not copy it."""

    @property
    def weight_rows(self) -> int:
        return self.out_features * (2 if self.gated else 1)

    @property
    def token_bytes(self) -> int:
        return max(self.in_features * self.input_dtype.itemsize, self.weight_rows * self.output_dtype.itemsize)

    def describe(self) -> str:
        stored = dtype_name(self.dtype) if self.weight_format == DENSE else self.weight_format.describe()
        extras = [name for name in ("norm", "bias", "gated", "residual") if getattr(self, name)]
        return ", ".join([f"{self.in_features} → {self.out_features} {stored}", *extras])


@dataclass(frozen=True, slots=True)
class LinearWeights:
    """One layer's weights, before packing."""

    matrix: Matrix
    """[weight_rows, in_features]"""
    bias: Tensor | None = None
    """[weight_rows], in `dtype`."""
    norm: Tensor | None = None
    """[in_features], fp32."""


class LinearKernel(Kernel[LinearSpec], ABC):
    """A weight packing and the GEMM that reads it."""

    takes_strided_input: bool = False
    """Whether x may be a range of a wider tensor's columns, which spares a copy."""

    def pack(self, weights: LinearWeights) -> Any:
        """Rearranges one layer's weights, once, into whatever `__call__` wants. Quantized ones may be overwritten."""
        return weights

    @abstractmethod
    def __call__(self, x: Tensor, packed: Any, out: Tensor) -> None:
        """x is [tokens, in_features] and out [tokens, out_features].

        Both are contiguous, unless it `takes_strided_input`.
        """
