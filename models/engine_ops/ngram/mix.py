"""Adds a token's n-gram embedding to the streams, under a gate for each, and a short convolution of that."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Batch, Case, Norm, Random
from engine_ops.ngram.history import HistoryKernel, HistoryOp, HistorySpec, recall, remember


class NgramMixSpec(HistorySpec, frozen=True, kw_only=True):
    """A token's projected embedding is a key for each stream, and then one value. For each stream x:

    s = norm(key) · norm(x) / √hidden_size
    u = sigmoid(sign(s) × √max(|s|, 1e-6)) × value
    x += u + silu(causal convolution of norm(u))
    """

    last_base_field: ClassVar[str | None] = "residual_dtype"
    streams: int
    hidden_size: int
    taps: int
    dilation: int
    norm: Norm
    residual_dtype: torch.dtype

    @property
    def look_back(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def width(self) -> int:
        return self.streams * self.hidden_size

    @property
    def token_bytes(self) -> int:
        return (self.width + self.hidden_size) * self.residual_dtype.itemsize

    def describe(self) -> str:
        return f"{self.streams} × {self.hidden_size}, {self.taps} taps, dilation {self.dilation}"


@dataclass(frozen=True, slots=True)
class NgramMixWeights:
    """One layer's constants, in fp32."""

    score: Tensor
    """[streams × hidden_size]: the product of the key's and the stream's norm weights."""
    norm: Tensor
    """[streams × hidden_size]: of the norm before the convolution."""
    convolution: Tensor
    """[taps, streams × hidden_size], the oldest tap first."""


class NgramMixKernel(HistoryKernel[NgramMixSpec], ABC):
    """An implementation of `NgramMixSpec`."""

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return torch.empty(slots, self.spec.ring_size, self.spec.width, dtype=self.spec.dtype, device=device)

    @abstractmethod
    def __call__(
        self, streams: Tensor, projected: Tensor, weights: NgramMixWeights, states: Tensor, batch: Batch
    ) -> Tensor:
        """Updates `streams` in place, and returns it. `projected` is [tokens, width + hidden_size] in `dtype`."""


class Reference(NgramMixKernel):
    name = "n-gram mix"
    priority = 0
    capturable = False
    verifies = True

    def __call__(
        self, streams: Tensor, projected: Tensor, weights: NgramMixWeights, states: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec

        def normed(x: Tensor) -> Tensor:
            by_stream = x.float().reshape(len(x), spec.streams, -1)
            return functional.rms_norm(by_stream, (spec.hidden_size,), None, spec.norm.epsilon)

        keys, value = projected.split([spec.width, spec.hidden_size], dim=1)
        products = normed(keys) * normed(streams) * weights.score.view(spec.streams, -1)
        scores = products.sum(2, keepdim=True) * spec.hidden_size**-0.5
        gated = (torch.sigmoid(scores.sign() * scores.abs().clamp(min=1e-6).sqrt()) * value[:, None]).flatten(1)
        inputs = (normed(gated).flatten(1) * weights.norm).to(spec.dtype)
        convolved = inputs * weights.convolution[-1]
        for tap in range(1, spec.taps):
            convolved += recall(inputs, states, batch, tap * spec.dilation, 0) * weights.convolution[-1 - tap]
        remember(inputs, states, batch)
        return streams.copy_(streams + gated + functional.silu(convolved))


class NgramMixOp(HistoryOp[NgramMixSpec]):
    name = "n-gram mix"
    spec_type = NgramMixSpec
    kernel_type = NgramMixKernel
    token_arguments = 2

    def reference(self, spec: NgramMixSpec, layout: None) -> Reference:
        return Reference(spec)

    def weights(self, spec: NgramMixSpec, random: Random) -> NgramMixWeights:
        convolution = random(spec.taps, spec.width, spread=0.5)
        return NgramMixWeights(random.norm_weight(spec.width), random.norm_weight(spec.width), convolution)

    def inputs(self, spec: NgramMixSpec, tokens: int, random: Random) -> tuple[Tensor, ...]:
        streams = random(tokens, spec.width, dtype=spec.residual_dtype)
        return streams, random(tokens, spec.width + spec.hidden_size, dtype=spec.dtype)

    def meta_result(self, spec: NgramMixSpec, *arguments: Any) -> Tensor:
        streams: Tensor = arguments[0]
        return streams

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        wider = torch.float32 if dtype == torch.float16 else dtype
        spec = NgramMixSpec(
            streams=2, hidden_size=72, taps=2, dilation=2, norm=Norm(1e-6), dtype=dtype, residual_dtype=wider, drafts=1
        )
        yield Case("n-gram mix", spec)
