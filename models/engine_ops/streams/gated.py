"""Gated streams: a sublayer reads their mean under a gate for each channel, and each takes a share of its update.

A `Linear` between the two operations projects the normalised streams to the logits: `rank` for the channels' gates,
and then one for each stream's share.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Case, Kernel, Norm, Op, Random, Spec
from engine_ops.streams.common import StreamsOp, StreamsSpec, case_fields


class StreamNormSpec(StreamsSpec, frozen=True, kw_only=True):
    """With `adds_update`, each stream gains update × 2 × sigmoid(its logit / streams). Then each is normalised."""

    last_base_field: ClassVar[str | None] = "norm"
    rank: int
    """How many logits come before the streams' own."""
    norm: Norm | None
    """Without it, the result is the streams themselves."""

    def describe(self) -> str:
        steps = ["update"] * self.adds_update + ["norm"] * bool(self.norm)
        return ", ".join([f"{self.streams} × {self.hidden_size}", *steps])


class StreamNormKernel(Kernel[StreamNormSpec], ABC):
    """An implementation of `StreamNormSpec`."""

    def pack(self, weight: Tensor | None) -> Any:
        """`weight` is the norm's: [streams × hidden_size], in fp32."""
        return weight

    @abstractmethod
    def __call__(self, streams: Tensor, update: Tensor, logits: Tensor | None, packed: Any) -> Tensor:
        """`logits` is [tokens, rank + streams], or None without `adds_update`. It and the result are in `dtype`."""


class NormReference(StreamNormKernel):
    name = "stream norm"
    priority = 0
    captures_prefill = True

    def __call__(self, streams: Tensor, update: Tensor, logits: Tensor | None, packed: Tensor | None) -> Tensor:
        spec = self.spec
        x = streams.unflatten(1, (spec.streams, -1))
        if spec.adds_update and logits is not None:
            shares = 2 * torch.sigmoid(logits[:, spec.rank :].float() / spec.streams)
            x.copy_(x.float() + shares[:, :, None] * update[:, None].float())
            update.zero_()
        if spec.norm is None or packed is None:
            return streams
        normed = functional.rms_norm(x.float(), (spec.hidden_size,), None, spec.norm.epsilon)
        return (normed.flatten(1) * packed).to(spec.dtype)


class StreamNormOp(StreamsOp[StreamNormSpec]):
    name = "stream norm"
    spec_type = StreamNormSpec
    kernel_type = StreamNormKernel

    def reference(self, spec: StreamNormSpec, layout: None) -> NormReference:
        return NormReference(spec)

    def gates_and_weights(self, spec: StreamNormSpec, tokens: int, random: Random) -> tuple[Tensor, Tensor | None]:
        logits = random(tokens, spec.rank + spec.streams, dtype=spec.dtype, spread=spec.streams)
        return logits, random.norm_weight(spec.width) if spec.norm else None

    def meta_result(self, spec: StreamNormSpec, *arguments: Any) -> Tensor:
        streams: Tensor = arguments[0]
        return torch.empty_like(streams, dtype=spec.dtype) if spec.norm else streams

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        yield Case("stream norm", StreamNormSpec(**case_fields(dtype), adds_update=True, rank=24, norm=Norm(1e-6)))


class StreamGateSpec(Spec, frozen=True, kw_only=True):
    """The mean over the streams of normed × sigmoid(up · silu(logits[:rank] / streams))."""

    last_base_field: ClassVar[str | None] = "dtype"
    streams: int
    hidden_size: int
    rank: int
    logits: int
    """How many a token has. Those after `rank` are not read."""
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.streams * self.hidden_size * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.streams} × {self.hidden_size}, rank {self.rank}"


class StreamGateKernel(Kernel[StreamGateSpec], ABC):
    """An implementation of `StreamGateSpec`."""

    @abstractmethod
    def __call__(self, normed: Tensor, logits: Tensor, up: Tensor) -> Tensor:
        """`up` is [streams × hidden_size, rank], and the result [tokens, hidden_size]. All are in `dtype`."""


class GateReference(StreamGateKernel):
    name = "stream gate"
    priority = 0
    captures_prefill = True

    def __call__(self, normed: Tensor, logits: Tensor, up: Tensor) -> Tensor:
        spec = self.spec
        inner = functional.silu(logits[:, : spec.rank].float() / spec.streams).to(spec.dtype)
        gated = functional.linear(inner, up).float().sigmoid() * normed
        return gated.view(len(gated), spec.streams, -1).mean(1).to(spec.dtype)


class StreamGateOp(Op[StreamGateSpec]):
    name = "stream gate"
    spec_type = StreamGateSpec
    kernel_type = StreamGateKernel
    token_arguments = 2

    def reference(self, spec: StreamGateSpec, layout: None) -> GateReference:
        return GateReference(spec)

    def example(self, kernel: StreamGateKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        width = spec.streams * spec.hidden_size
        normed = random(tokens, width, dtype=spec.dtype)
        logits = random(tokens, spec.logits, dtype=spec.dtype, spread=2 * spec.streams)
        return partial(kernel, normed, logits, random(width, spec.rank, dtype=spec.dtype, spread=spec.rank**-0.5))

    def meta_result(self, spec: StreamGateSpec, *arguments: Any) -> Tensor:
        normed: Tensor = arguments[0]
        return normed.new_empty(len(normed), spec.hidden_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        yield Case("stream gate", StreamGateSpec(streams=4, hidden_size=72, rank=24, logits=28, dtype=dtype))
