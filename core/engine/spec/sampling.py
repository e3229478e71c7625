"""Sampling: from logits to token ids."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from engine.spec.kernel import Kernel, Spec

NO_TOKEN = -1


class SamplingSpec(Spec, frozen=True, kw_only=True):
    """Sampling with temperature, min-p, top-k and top-p."""

    last_base_field: ClassVar[str | None] = "vocab_size"
    vocab_size: int

    def describe(self) -> str:
        return f"{self.vocab_size} tokens"


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The sampling parameters of each row of logits."""

    filters: Tensor
    """[rows, 4], fp32: temperature (0 is greedy), min_p, top_k (vocab_size keeps all), top_p."""
    keys: Tensor
    """[rows, 2], int32: fixes the row's random draw, whatever else is in the batch."""


class SamplingKernel(Kernel[SamplingSpec], ABC):
    """Picks the kept token with the highest logit / temperature + Gumbel noise.

    The noise is a fixed hash of the key and the token (`engine.model.reference.sampling`), so a seed gives the
    same text on every plugin, up to rounding. Tokens with equal logits are kept or dropped together.
    """

    capturable = False
    """Sampling runs inside graphs only if its kernel sets this."""

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """logits is [rows, vocab_size] in fp32, and stays unchanged. Returns [rows] in int32.

        A row that holds NaN or +inf, or nothing but -inf, gets NO_TOKEN.
        """
