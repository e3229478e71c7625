"""The feed-forward half of a decoder block, as a mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.linear import Linear
from engine.model.layers.mlp import mlp_weights
from engine.model.layers.parallel import Parallel
from engine.model.quantization.source import MatrixSource
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.utils.errors import EngineError


@dataclass(frozen=True)
class SharedExpert:
    """Runs on every token. With a `gate`, its result is multiplied by the sigmoid of that projection."""

    name: str
    size: int
    gate: str | None = None


class Moe(Layer):
    """stream += the weighted results of each token's experts, on the normalised stream."""

    spec: MoeSpec

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        expert_size: int,
        experts: int,
        routing: Routing,
        shared: SharedExpert | None = None,
        stacked: bool = False,
    ) -> None:
        """`stacked` experts are two tensors in the checkpoint, not three for each."""
        _check(routing, experts)
        parallel, sizes = context.parallel, (hidden_size, expert_size)
        dealt = parallel.whole_experts and parallel.size > 1
        held, slicing = (parallel.shares(experts)[parallel.rank], Parallel()) if dealt else (range(experts), parallel)
        if stacked:
            weights = [_stacked(slicing, f"{name}.experts", expert, experts, *sizes) for expert in held]
        else:
            weights = [mlp_weights(slicing, f"{name}.experts.{expert}", *sizes) for expert in held]
        self._parallel, self._norm = context.parallel, norm
        self._router = [Stored(f"{name}.gate.weight", (experts, hidden_size))]
        self._bias = [Stored(f"{name}.gate.e_score_correction_bias", (experts,))] if routing.bias else []
        self._apart: _SeparateExpert | None = None
        if shared:
            own = mlp_weights(parallel, shared.name, hidden_size, shared.size)
            gate = [Stored(f"{shared.gate}.weight", (1, hidden_size))] if shared.gate else []
            encodings = [list(map(context.quantization.encoding, each)) for each in (own, weights[0])]
            # As one more expert it needs no launches of its own.
            if shared.size == expert_size and encodings[0] == encodings[1] and not dealt:
                weights.append(own)
                self._router += gate
            else:
                self._apart = _SeparateExpert(context, own, gate, norm)
        self._gate_up, self._down = (
            MatrixSource(context.quantization, parts, context.dtype, experts=len(weights))
            for parts in ([part for each in weights for part in each[:2]], [each[2] for each in weights])
        )
        spec = MoeSpec(
            hidden_size=hidden_size,
            expert_size=self._down.shape[2],
            experts=experts,
            routing=routing,
            norm=norm.spec,
            dtype=context.dtype,
            residual_dtype=context.residual_dtype,
            gate_up_format=self._gate_up.form,
            down_format=self._down.form,
            shared=len(weights) > len(held),
            held=(held.start, len(held)) if dealt else None,
            shared_gate=len(self._router) > 1,
        )
        # An expert that runs apart accounts for the norm.
        plain = [*self._router, *self._bias, *([] if self._apart else [norm.stored(hidden_size)])]
        super().__init__(context, spec, plain, [self._gate_up, self._down])

    def load(self, reader: Reader, kernel: MoeKernel) -> None:
        weights = MoeWeights(
            self._norm.read(reader, self.spec.hidden_size),
            reader.read(self._router, self.spec.dtype),
            self._gate_up.read(reader),
            self._down.read(reader),
            reader.read(self._bias, torch.float32) if self._bias else None,
        )
        self._kernel, self._packed = kernel, kernel.pack(weights)

    def __call__(self, stream: Tensor) -> None:
        inner = self._apart.inner(stream) if self._apart else None
        x = stream
        if self._parallel.rank:  # the stream is summed over the ranks, so only the first keeps what it held
            x = stream.clone()
            stream.zero_()
        self._kernel(x, self._packed, stream)
        if self._apart and inner is not None:
            self._apart.down(inner, stream)
        self._parallel.all_reduce(stream)


class _SeparateExpert:
    def __init__(
        self, context: Context, weights: tuple[Stored, Stored, Stored], gate: list[Stored], norm: RmsNorm
    ) -> None:
        self._gate_up = Linear(context, weights[:2], norm=norm, gated=True)
        self._gate = Linear(context, gate, norm=norm, usually_dense=True) if gate else None
        self.down = Linear(context, weights[2:], residual=True)

    def inner(self, stream: Tensor) -> Tensor:
        inner = self._gate_up(stream)
        return inner.mul_(self._gate(stream).sigmoid_()) if self._gate else inner


def _stacked(
    parallel: Parallel, name: str, expert: int, experts: int, hidden_size: int, size: int
) -> tuple[Stored, Stored, Stored]:
    own = parallel.share_columns(size)
    gate, up = (
        Stored(
            f"{name}.gate_up_proj",
            (experts, 2 * size, hidden_size),
            range(first + own.start, first + own.stop),
            None,
            expert,
        )
        for first in (0, size)
    )
    return gate, up, Stored(f"{name}.down_proj", (experts, hidden_size, size), None, own, expert)


def _check(routing: Routing, experts: int) -> None:
    in_group = experts // routing.groups
    grouped_badly = experts % routing.groups or routing.top_groups > routing.groups or in_group < min(routing.groups, 2)
    if grouped_badly or routing.top_k > routing.top_groups * in_group:
        raise EngineError(
            f"config.json: {routing.top_k} experts cannot be picked from {routing.top_groups} of {routing.groups} "
            f"equal groups of {experts} experts. Correct those numbers."
        )
