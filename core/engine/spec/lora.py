"""LoRA: the low-rank updates of several adapters, added to the result of one GEMM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.spec.activation import SWIGLU, Activation
from engine.spec.kernel import Kernel, Norm, Spec, dtype_name

RANK_MULTIPLE = 16


class LoraSpec(Spec, frozen=True, kw_only=True):
    """out = epilogue(base + norm(x) · Aᵀ · Bᵀ), where each token's slot picks A and B. Slot 0 is the base model.

    `base` is the result of a GEMM on the same x. That GEMM may fuse several modules, each with an A of its own.
    """

    last_base_field: ClassVar[str | None] = "activation"
    in_features: int
    runs: tuple[tuple[int, int], ...]
    """The GEMM's rows, in order: how many, and the index of the module that they belong to."""
    rank: int
    """A multiple of 16. An adapter of lower rank is padded with zeros."""
    slots: int
    """The number of adapters on the device, in the slots from 1 on."""
    dtype: torch.dtype
    """Of the arithmetic, and of A and B."""
    input_dtype: torch.dtype
    """Of x. It differs from `dtype` only with `norm`."""
    output_dtype: torch.dtype
    """Of `base` and `out`."""
    norm: Norm | None = None
    gated: bool = False
    """Epilogue: there are two runs, gate and up, and out = activation(gate, up)."""
    residual: bool = False
    """Epilogue: the result is added to what `out` holds."""
    activation: Activation = SWIGLU
    shrunk: bool = False
    """A feature: the base GEMM has done LoRA's shrink. The last columns of `base` hold x · Aᵀ for every slot."""

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.runs)

    @property
    def modules(self) -> int:
        return 1 + max(module for _, module in self.runs)

    @property
    def lora_a_rows(self) -> int:
        """The rows of one slot in `LoraWeights.lora_a`."""
        return 0 if self.shrunk else self.modules * self.rank

    @property
    def base_features(self) -> int:
        return self.rows + self.shrunk * self.slots * self.modules * self.rank

    @property
    def out_features(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def in_place(self) -> bool:
        """Whether it has no epilogue. `out` is then `base` itself, and the base model's tokens need no work."""
        return not (self.gated or self.residual or self.shrunk)

    @property
    def token_bytes(self) -> int:
        return max(self.in_features * self.input_dtype.itemsize, self.base_features * self.output_dtype.itemsize)

    def describe(self) -> str:
        ranks = f"{self.modules} × {self.rank}" if self.modules > 1 else str(self.rank)
        shape = f"{self.in_features} → {ranks} → {self.out_features} {dtype_name(self.dtype)}"
        extras = [name for name in ("norm", "gated", "residual", "shrunk") if getattr(self, name)]
        return ", ".join([shape, f"{self.slots} slots", *extras])


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One layer's slots. Slot s is at index s - 1. All values are finite."""

    lora_a: Tensor
    """[slots, modules × rank, in_features]. Empty if the spec is `shrunk`."""
    lora_b: Tensor
    """[slots, rows, rank], multiplied by the adapter's scale."""
    norm: Tensor | None = None
    """[in_features], fp32."""


class LoraKernel(Kernel[LoraSpec], ABC):
    """An implementation of `LoraSpec`."""

    def pack(self, weights: LoraWeights) -> Any:
        """What `__call__` wants. It must keep `lora_a` and `lora_b` themselves: adapters are copied into them later."""
        return weights

    @abstractmethod
    def __call__(self, x: Tensor, base: Tensor, token_slots: Tensor, packed: Any, out: Tensor) -> None:
        """x is [tokens, in_features], base [tokens, base_features] and out [tokens, out_features].

        token_slots is [tokens], in int32. All are contiguous. It may overwrite `base`.
        """
