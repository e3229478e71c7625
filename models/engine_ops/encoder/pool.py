"""Pooling: one vector for each sequence, from the hidden states of its tokens."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from engine.plugin import Case, Kernel, Op, Random, Spec
from engine_ops.encoder.attention import Sequences


class EncoderPoolSpec(Spec, frozen=True, kw_only=True):
    """A call is `(hidden_states, sequences, out)`, and both tensors are a contiguous [tokens, size].

    Each sequence's vector goes to the row of `out` where its last token is, and other rows stay as they are. So a
    step reads an encoder's results where it reads a decoder's. A sequence may be empty.
    """

    size: int
    dtype: torch.dtype
    mode: Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    """`mean_sqrt_len_tokens` is the sum over the root of the length. `weightedmean` weighs token i by i + 1."""

    @property
    def token_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.mode}, {self.size} wide"


_POOL: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: x.flip(0).cumsum(0).sum(0) / (len(x) * (len(x) + 1) / 2),
}


class Reference(Kernel[EncoderPoolSpec]):
    name = "pool"
    priority = 0
    capturable = False

    def __call__(self, hidden_states: Tensor, sequences: Sequences, out: Tensor) -> None:
        for start, end in pairwise(sequences.bounds):
            if end > start:
                out[end - 1] = _POOL[self.spec.mode](hidden_states[start:end].float())


class PoolOp(Op[EncoderPoolSpec]):
    name = "pool"
    spec_type = EncoderPoolSpec

    def reference(self, spec: EncoderPoolSpec, layout: None) -> Reference:
        return Reference(spec)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        sequences = Sequences.of([1, 3, 0, max(tokens, 37)], random.device)
        hidden_states = random(sequences.bounds[-1], spec.size, dtype=spec.dtype)

        def call() -> Tensor:
            out = torch.ones_like(hidden_states)
            kernel(hidden_states, sequences, out)
            return out

        return call

    def meta_result(self, spec: EncoderPoolSpec, *arguments: Any) -> None:
        return None

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        yield Case("mean pooling", EncoderPoolSpec(size=200, dtype=dtype, mode="mean"))
