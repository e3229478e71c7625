"""The gated delta rule: attention through a state of fixed size, in place of a cache that grows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.kernel import Kernel, Norm, Spec


class DeltaRuleSpec(Spec, frozen=True, kw_only=True):
    """Gated DeltaNet's linear attention.

    A token's input is [q, k, v, z, b, a], each with all its heads. b and a have one number a value head.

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
    """The convolution's kernel size."""
    norm: Norm
    dtype: torch.dtype
    drafts: int = 0
    """The most draft tokens that a row can have: `num_speculative_tokens`, or 0. See `Batch.drafts`."""

    @property
    def channels(self) -> int:
        """The convolution's channels: q, k and v."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def width(self) -> int:
        """The output size of the projection that feeds it."""
        return self.channels + self.value_heads * (self.value_size + 2)

    @property
    def token_bytes(self) -> int:
        return self.width * 4

    def describe(self) -> str:
        return f"{self.key_heads}/{self.value_heads} heads with states of {self.key_size} × {self.value_size}"


@dataclass(frozen=True, slots=True)
class DeltaRuleWeights:
    """One layer's constants, all in fp32."""

    convolution: Tensor
    """[taps, channels], the oldest tap first."""
    log_rate: Tensor
    """[value_heads]: the checkpoint's A_log."""
    bias: Tensor
    """[value_heads]: the checkpoint's dt_bias."""
    norm: Tensor
    """[value_size]"""


class DeltaRuleKernel(Kernel[DeltaRuleSpec], ABC):
    """The gated delta rule, with a state layout of its own.

    A row's state slot is its `req_index`. The engine copies whole slots to cache prefixes.

    In a verify batch, a state first advances by the `accepted` draft tokens of its request's previous row, and then by
    the row's first token. The row's draft tokens are only recorded in the slot, since they may be rejected. A row that
    is all padding still advances by its accepted tokens; the engine sends one before such a request joins another kind
    of batch.
    """

    @abstractmethod
    def allocate(self, slots: int, device: torch.device) -> Tensor:
        """The states, as [slots, ...], with arbitrary contents. A row at position 0 must ignore its slot's."""

    @abstractmethod
    def __call__(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        """x is [tokens, width]. Advances the states, and returns [tokens, value_heads × value_size]."""
