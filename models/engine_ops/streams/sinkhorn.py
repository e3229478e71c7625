"""Manifold-constrained hyper-connections (mHC): the streams are mixed by a doubly stochastic matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Case, Kernel, Norm, Random
from engine_ops.streams.common import StreamsOp, StreamsSpec, case_fields

Reading = Literal["sublayer", "weighted", "mean", "nothing"]


class HyperConnectionSpec(StreamsSpec, frozen=True, kw_only=True):
    """The step between two sublayers, in fp32. A token's gates are `post`, of [streams], and C, of [streams, streams].

    With `adds_update`, x = post × update + Cᵀx. Then, where m = projection · mix_norm(all of x) × scale + base:

        pre = sigmoid(m[:streams]) + epsilon
        post = 2 × sigmoid(m[streams : 2 × streams])
        C = sinkhorn(softmax of each row of the rest + epsilon)
        result = norm(Σ pre × x)
    """

    last_base_field: ClassVar[str | None] = "norm"
    reads: Reading
    """For a "sublayer", all of the above. "weighted" makes no new gates, and "mean" has no weights either.

    With "nothing", the result is the streams themselves.
    """
    mix_norm: Norm
    """It has no weight."""
    epsilon: float
    iterations: int
    """How often the columns are normalised. The rows are normalised in between."""
    norm: Norm | None = None
    """With it the result is in `dtype`, and without it in `residual_dtype`."""

    @property
    def num_gates(self) -> int:
        return self.streams * (1 + self.streams)

    @property
    def mixes(self) -> int:
        """The rows of the projection."""
        return {"sublayer": self.streams + self.num_gates, "weighted": self.streams}.get(self.reads, 0)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype if self.norm else self.residual_dtype

    def describe(self) -> str:
        steps = ["update"] * self.adds_update + [f"reads {self.reads}"] + ["norm"] * bool(self.norm)
        return ", ".join([f"{self.streams} × {self.hidden_size}", *steps])


@dataclass(frozen=True, slots=True)
class HyperConnectionWeights:
    """All in fp32. The first three are None if the spec has no `mixes`."""

    projection: Tensor | None = None
    """[mixes, streams × hidden_size]"""
    scale: Tensor | None = None
    """[mixes], like `base`."""
    base: Tensor | None = None
    norm: Tensor | None = None
    """[hidden_size]"""


class HyperConnectionKernel(Kernel[HyperConnectionSpec], ABC):
    """An implementation of `HyperConnectionSpec`."""

    def pack(self, weights: HyperConnectionWeights) -> Any:
        """Rearranges one layer's weights, once, into whatever `__call__` wants."""
        return weights

    @abstractmethod
    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor, packed: Any) -> Tensor:
        """Returns [tokens, hidden_size]. `gates` is [tokens, num_gates] in fp32, and the new ones replace the old."""


class Reference(HyperConnectionKernel):
    name = "hyper-connection"
    priority = 0
    captures_prefill = True

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor, packed: HyperConnectionWeights) -> Tensor:
        spec = self.spec
        count = spec.streams
        x = streams.view(len(streams), count, -1)
        if spec.adds_update:
            post, mixing = gates[:, :count], gates[:, count:].unflatten(1, (count, count))
            x.copy_(post[:, :, None] * update[:, None].float() + mixing.mT @ x.float())
            update.zero_()
        if spec.reads == "nothing":
            return streams
        if packed.projection is None or packed.scale is None or packed.base is None:
            result = x.float().mean(1)
        else:
            normed = functional.rms_norm(streams.float(), (spec.width,), None, spec.mix_norm.epsilon)
            mixes = functional.linear(normed, packed.projection) * packed.scale + packed.base
            pre = mixes[:, :count].sigmoid() + spec.epsilon
            result = (pre[:, :, None] * x.float()).sum(1)
            if spec.reads == "sublayer":
                gates[:, :count] = 2 * mixes[:, count : 2 * count].sigmoid()
                gates[:, count:] = self._sinkhorn(mixes[:, 2 * count :].unflatten(1, (count, count))).flatten(1)
        if spec.norm:
            result = functional.rms_norm(result, (spec.hidden_size,), packed.norm, spec.norm.epsilon)
        return result.to(spec.result_dtype)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        epsilon = self.spec.epsilon
        matrix = logits.softmax(2) + epsilon
        for iteration in range(self.spec.iterations):
            if iteration:
                matrix = matrix / (matrix.sum(2, keepdim=True) + epsilon)
            matrix = matrix / (matrix.sum(1, keepdim=True) + epsilon)
        return matrix


class HyperConnectionOp(StreamsOp[HyperConnectionSpec]):
    name = "hyper-connection"
    spec_type = HyperConnectionSpec
    kernel_type = HyperConnectionKernel

    def reference(self, spec: HyperConnectionSpec, layout: None) -> Reference:
        return Reference(spec)

    def gates_and_weights(
        self, spec: HyperConnectionSpec, tokens: int, random: Random
    ) -> tuple[Tensor, HyperConnectionWeights]:
        gates = random(tokens, spec.num_gates).sigmoid()
        norm = random.norm_weight(spec.hidden_size) if spec.norm else None
        if not spec.mixes:
            return gates, HyperConnectionWeights(norm=norm)
        projection = random(spec.mixes, spec.width, spread=spec.width**-0.5)
        return gates, HyperConnectionWeights(projection, random.norm_weight(spec.mixes), random(spec.mixes), norm)

    def meta_result(self, spec: HyperConnectionSpec, *arguments: Any) -> Tensor:
        streams: Tensor = arguments[0]
        return streams if spec.reads == "nothing" else torch.empty_like(arguments[1], dtype=spec.result_dtype)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        norm = Norm(1e-6)
        spec = partial(HyperConnectionSpec, **case_fields(dtype), mix_norm=norm, epsilon=1e-6, iterations=3)
        yield Case("hyper-connection", spec(adds_update=True, reads="sublayer", norm=norm))
