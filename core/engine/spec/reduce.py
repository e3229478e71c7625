"""The step between two sublayers: all-reduce, residual add, and the norms around them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from engine.spec.kernel import Kernel, Norm, Spec, dtype_name

# An fp16 model's update can reach 65,504 / this, about 4 million. Its rounding error stays fp16's down to 0.004.
_FP16_WIRE_SCALE = 2.0**-6


class ReduceSpec(Spec, frozen=True, kw_only=True):
    """residual += post_norm(all_reduce(update)), and then hidden_states = norm(residual).

    Only the update crosses ranks, as `update × wire_scale` in `dtype`. Ranks may run different kernels, so a kernel
    that uses the group's own all-reduce must send exactly that, once.
    """

    last_base_field: ClassVar[str | None] = "norm"
    hidden_size: int
    ranks: int
    """The size of the tensor-parallel group. It can be 1 with a `post_norm`, a `residual_scale` or LoRA."""
    dtype: torch.dtype
    """The model's: of what crosses ranks, and of the normalised result."""
    residual_dtype: torch.dtype
    """Of the update and the residual."""
    post_norm: Norm | None = None
    norm: Norm | None = None
    """The next sublayer's input norm. None if that sublayer applies its own."""
    residual_scale: bool = False
    """A feature: the new residual is multiplied by a learnt number, before `norm`."""

    @property
    def wire_scale(self) -> float:
        """A power of two that keeps the update within the range of `dtype` while it crosses ranks."""
        return _FP16_WIRE_SCALE if self.dtype == torch.float16 and self.ranks > 1 else 1.0

    @property
    def token_bytes(self) -> int:
        return self.hidden_size * self.residual_dtype.itemsize

    def describe(self) -> str:
        ranks = f" over {self.ranks} ranks" if self.ranks > 1 else ""
        norms = [name for name in ("post_norm", "norm") if getattr(self, name)]
        return ", ".join([f"{self.hidden_size} {dtype_name(self.dtype)}{ranks}", *norms])


@dataclass(frozen=True, slots=True)
class ReduceWeights:
    """One layer's constants. The norms' weights are [hidden_size], in fp32."""

    post_norm: Tensor | None = None
    norm: Tensor | None = None
    residual_scale: Tensor | None = None
    """[1], fp32."""


class TensorParallelGroup(Protocol):
    """The ranks that share a layer. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, partial: Tensor) -> None:
        """Sums every rank's tensor, in place."""

    def all_gather(self, own: Tensor) -> list[Tensor]:
        """Every rank's tensor, by rank."""


class ReduceKernel(Kernel[ReduceSpec], ABC):
    """An implementation of `ReduceSpec`. The self-test runs it alone, with a group that stands in for the others."""

    @abstractmethod
    def __call__(self, update: Tensor, residual: Tensor, weights: ReduceWeights, group: TensorParallelGroup) -> Tensor:
        """Adds `update` to `residual` in place. Returns norm(residual), or `residual` if the spec has no `norm`.

        Both are [tokens, hidden_size] and contiguous. It leaves `update` zeroed, so that the next sublayer can add to
        it without a launch to clear it.
        """

    def connect(self, group: TensorParallelGroup, device: torch.device) -> str:
        """Sets up a transport of its own, such as peer memory, and returns a line for the log.

        All ranks call it together, once, and only if they all run this kernel and custom all-reduces are allowed.
        The self-test does not call it, so it must test the transport itself, and fall back on all ranks alike.
        """
        return ""

    def missing_rank(self) -> int | None:
        """A rank that its own transport has given up waiting for. It is asked in every step, and must not block."""
        return None

    def all_reduce(self, update: Tensor, group: TensorParallelGroup) -> Tensor:
        """The sum of the ranks' `update × wire_scale`, through the group's own backend. It may be `update` itself."""
        spec = self.spec
        if spec.ranks == 1:
            return update
        wire = update
        if spec.dtype != spec.residual_dtype:
            wire = torch.mul(update, spec.wire_scale, out=torch.empty_like(update, dtype=spec.dtype))
        group.all_reduce(wire)
        return wire
