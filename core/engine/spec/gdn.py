"""The gated delta rule: attention through a state of fixed size, in place of a cache that grows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.kernel import Kernel, Norm, Spec


class DeltaRuleSpec(Spec, frozen=True, kw_only=True):
    """A token's input is [q, k, v, z, b, a], each with all its heads. b and a have one number a value head.

    q, k and v pass a causal convolution and SiLU. q and k are scaled to unit length, and q by key_size ** -0.5.
    Value head h uses key head h // (value_heads // key_heads), and an fp32 state S of [key_size, value_size]:

        S *= exp(-exp(log_rate) × softplus(a + bias))
        S += k ⊗ sigmoid(b) × (v - Sᵀk)
        result = norm(Sᵀq) × silu(z)
    """

    last_base_field: ClassVar[str | None] = "drafts"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """Of the convolution."""
    norm: Norm
    dtype: torch.dtype
    drafts: int = 0
    """With speculative decoding, the most that a row can have. See `Batch.drafts`."""

    @property
    def channels(self) -> int:
        """q, k and v."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def width(self) -> int:
        return self.channels + self.value_heads * (self.value_size + 2)

    @property
    def token_bytes(self) -> int:
        return self.width * 4

    def describe(self) -> str:
        return f"{self.key_heads}/{self.value_heads} heads with states of {self.key_size} × {self.value_size}"


@dataclass(frozen=True, slots=True)
class DeltaRuleWeights:
    """All fp32."""

    convolution: Tensor
    """[taps, channels], the oldest tap first."""
    log_rate: Tensor
    """[value_heads]"""
    bias: Tensor
    """[value_heads]"""
    norm: Tensor
    """[value_size]"""


class DeltaRuleKernel(Kernel[DeltaRuleSpec], ABC):
    """Owns the form of its states. A row's slot is its seat; the engine copies whole slots to save prefixes.

    In a batch that verifies, a state first takes in the `accepted` drafts of its seat's previous row, and then the
    row's first token. What the other tokens would do to it is only noted, in the slot. A row that is all padding
    still takes in its accepted drafts; the engine sends one before a seat with any goes into another kind of batch.
    """

    @abstractmethod
    def allocate(self, slots: int, device: torch.device) -> Tensor:
        """[slots, ...]. The contents are arbitrary: a row at position 0 must ignore its slot's."""

    @abstractmethod
    def __call__(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        """x is [tokens, width]. Advances the states, and returns [tokens, value_heads × value_size]."""
