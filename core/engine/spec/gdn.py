"""The gated delta rule: attention through a state of fixed size, in place of a cache that grows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.kernel import Kernel, Norm, Spec


class ChannelDecay(msgspec.Struct, frozen=True):
    """Kimi Delta Attention (KDA): each row of S has a decay of its own, and z and a are projections of low rank.

    A token's input is then [q, k, v, z, a, b], where z and a have `rank` numbers each. `gate_up` and `decay_up`
    project them to every head's value channels and key channels.
    """

    rank: int
    floor: float | None = None
    """If set, the log of a decay is floor × sigmoid(exp(log_rate) × (a + bias))."""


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
    output_gate: Literal["silu", "sigmoid"] = "silu"
    """A feature: the function of z."""
    channel_decay: ChannelDecay | None = None
    """A feature."""

    @property
    def channels(self) -> int:
        """The convolution's channels: q, k and v."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def width(self) -> int:
        """The output size of the projection that feeds it."""
        if self.channel_decay:
            return self.channels + 2 * self.channel_decay.rank + self.value_heads
        return self.channels + self.value_heads * (self.value_size + 2)

    @property
    def token_bytes(self) -> int:
        return self.width * 4

    def describe(self) -> str:
        decay = ", a decay per channel" if self.channel_decay else ""
        return f"{self.key_heads}/{self.value_heads} heads with states of {self.key_size} × {self.value_size}{decay}"


@dataclass(frozen=True, slots=True)
class DeltaRuleWeights:
    """One layer's constants, in fp32 but for the last two."""

    convolution: Tensor
    """[taps, channels], the oldest tap first."""
    log_rate: Tensor
    """[value_heads]: the checkpoint's A_log."""
    bias: Tensor
    """[value_heads]: the checkpoint's dt_bias. With `channel_decay`, [value_heads × key_size]."""
    norm: Tensor
    """[value_size]"""
    gate_up: Tensor | None = None
    """With `channel_decay`: [value_heads × value_size, rank], in `dtype`."""
    decay_up: Tensor | None = None
    """With `channel_decay`: [value_heads × key_size, rank], in `dtype`."""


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
