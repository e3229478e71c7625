"""The sparse feed-forward network: a mixture of experts (MoE)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.exchange import Combine, Dispatch
from engine.model.layers.linear import Linear
from engine.model.layers.mlp import MlpNames, mlp_weights
from engine.model.layers.parallel import Parallel
from engine.model.layers.reduce import Reduce
from engine.model.layers.sublayer import Sublayer
from engine.model.quantization.source import MatrixSource
from engine.spec.activation import SWIGLU, Activation
from engine.spec.batch import Batch
from engine.spec.kernel import Norm
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.utils.errors import EngineError


@dataclass(frozen=True)
class MoeNames:
    """What a checkpoint calls the parts of a mixture of experts, under the layer's name."""

    router: str = "gate"
    router_bias: str = "gate.e_score_correction_bias"
    """A tensor's name, not a module's."""
    experts: str = "experts"
    expert: MlpNames = field(default_factory=MlpNames)
    """The parts of each expert. Stacked experts use `gate_up_proj`, by default under that name, and `down_proj`."""
    expert_scales: str = "gate.expert_scales"
    """A tensor's name, for `Routing.expert_scales`."""
    token_experts: str = "gate.tid2eid"
    """A tensor's name, for `Routing.hashed`."""


@dataclass(frozen=True)
class SharedExpert:
    """An expert that every token uses. With a `gate`, its result is multiplied by the sigmoid of that projection."""

    name: str
    size: int
    gate: str | None = None
    names: MlpNames = field(default_factory=MlpNames)


class Moe(Layer, Sublayer):
    """residual += the weighted sum of each token's experts, which are gated MLPs on norm(residual).

    `expert_size` is config.json's moe_intermediate_size. `stacked` experts are two tensors of
    [experts, rows, columns] in the checkpoint, and not a module each. The checkpoint's tensors overrule `stacked`.
    With `expert_bias`, each stack has one of biases beside it, under its name plus `_bias`.
    With `router_norm`, the router reads that norm of the residual, which must have `norm`'s epsilon.
    Without a `norm`, the input is read as it is, and must have the model's dtype.
    Hash routing needs the `vocab_size`, and a batch with the `token_ids` of all the tokens that it is given.
    """

    spec: MoeSpec
    captures_prefill = True

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm | None,
        hidden_size: int,
        expert_size: int,
        experts: int,
        routing: Routing,
        shared: SharedExpert | None = None,
        stacked: bool = False,
        names: MoeNames = MoeNames(),
        activation: Activation = SWIGLU,
        expert_bias: bool = False,
        router_norm: RmsNorm | None = None,
        vocab_size: int = 0,
    ) -> None:
        if router_norm and not norm:
            raise ValueError("router_norm needs a norm")
        if routing.hashed and not vocab_size:
            raise ValueError("hash routing needs the vocab_size")
        if shared and (expert_bias or router_norm):
            raise ValueError("a shared expert goes with neither expert_bias nor router_norm")
        _check(routing, experts)
        parallel = context.parallel
        replicas = parallel.replicas
        self.is_spread = replicas.size > 1 and replicas.size * parallel.size <= experts and not context.drafting
        """Whether the data-parallel replicas divide its experts. They must then all call it in every step."""
        expert_parallel = self.is_spread or (parallel.whole_experts and parallel.size > 1)
        if self.is_spread:
            held = parallel.share_among_replicas(experts)
            self._replicas = replicas
            self.token_factor = replicas.size
            self._dispatch = Dispatch(context, hidden_size, context.residual_dtype if norm else context.dtype)
            self._combine = Combine(context, hidden_size)
        else:
            held = parallel.shares(experts)[parallel.rank] if expert_parallel else range(experts)
        slicing = Parallel() if expert_parallel else parallel
        prefix = f"{name}.{names.experts}"
        sizes = (hidden_size, expert_size)
        as_stack = _stacked_weights(slicing, prefix, names.expert, 0, experts, *sizes)
        as_module = mlp_weights(slicing, f"{prefix}.0", names.expert, *sizes)
        if _is_stored(context, as_stack[2]) or (stacked and not _is_stored(context, as_module[2])):
            weights = [_stacked_weights(slicing, prefix, names.expert, expert, experts, *sizes) for expert in held]
        else:
            weights = [mlp_weights(slicing, f"{prefix}.{expert}", names.expert, *sizes) for expert in held]
        self._norm = norm
        self._router = [Stored(f"{name}.{names.router}.weight", (experts, hidden_size))]
        self._bias = [Stored(f"{name}.{names.router_bias}", (experts,))] if routing.bias else []
        self._logit_bias = [Stored(f"{name}.{names.router}.bias", (experts,))] if routing.logit_bias else []
        self._scales = [Stored(f"{name}.{names.expert_scales}", (experts,))] if routing.expert_scales else []
        self._router_norm = router_norm
        self._table = Stored(f"{name}.{names.token_experts}", (vocab_size, routing.top_k), kinds=("I64", "I32"))
        self.reads_tokens = routing.hashed
        self._expert_biases = []
        if expert_bias:
            self._expert_biases = [Stored(f"{each.name}_bias", each.shape[:2], held, each.rows) for each in as_stack]
        # Shards of an expert are summed over the ranks, so only one of them may add the down projection's bias.
        self._adds_down_bias = slicing.rank == 0
        self._unfused: _UnfusedExpert | None = None
        if shared:
            own = mlp_weights(parallel, shared.name, shared.names, hidden_size, shared.size)
            gate = [Stored(f"{shared.gate}.weight", (1, hidden_size))] if shared.gate else []
            encodings = [list(map(context.quantization.encoding, each)) for each in (own, weights[0])]
            # As one more expert it needs no launches of its own.
            if shared.size == expert_size and encodings[0] == encodings[1] and not expert_parallel:
                weights.append(own)
                self._router += gate
            else:
                self._unfused = _UnfusedExpert(context, own, gate, norm, activation)
        gates_and_ups = [part for expert in weights for part in expert[:2]]
        downs = [expert[2] for expert in weights]
        self._gate_up = MatrixSource(context.quantization, gates_and_ups, context.dtype, experts=len(weights))
        self._down = MatrixSource(context.quantization, downs, context.dtype, experts=len(weights))
        spec = MoeSpec(
            hidden_size=hidden_size,
            expert_size=self._down.shape[2],
            experts=experts,
            routing=routing,
            norm=norm.spec if norm else Norm(0.0),
            dtype=context.dtype,
            residual_dtype=context.residual_dtype,
            gate_up_format=self._gate_up.form,
            down_format=self._down.form,
            shared=len(weights) > len(held),
            held=(held.start, len(held)) if expert_parallel else None,
            shared_gate=len(self._router) > 1,
            activation=activation,
            expert_bias=expert_bias,
            router_norm=router_norm is not None,
            skip_norm=norm is None,
        )
        plain = [*self._router, *self._bias, *self._logit_bias, *self._scales, *self._expert_biases]
        if routing.hashed:
            plain.append(self._table)
        if router_norm:
            plain.append(router_norm.stored(hidden_size))
        if norm and not self._unfused:  # an unfused shared expert declares the norm itself
            plain.append(norm.stored(hidden_size))
        super().__init__(context, spec, plain, [self._gate_up, self._down])
        self.reduce = self._unfused.down_proj.reduce if self._unfused else Reduce(context, hidden_size)

    def load(self, reader: Reader, kernel: MoeKernel) -> None:
        gate_up_bias = down_bias = None
        if self._expert_biases:
            gate, up, down = (reader.fetch(each, self.spec.dtype) for each in self._expert_biases)
            gate_up_bias, down_bias = torch.cat([gate, up], dim=1), down * self._adds_down_bias
        by_expert = (self._bias, self._logit_bias, self._scales)
        bias, logit_bias, scales = (reader.read(each, torch.float32) if each else None for each in by_expert)
        if reader.invents and bias is not None:
            bias.zero_()  # a trained one evens out the experts' loads, and a random one would skew them
        size = self.spec.hidden_size
        weights = MoeWeights(
            self._norm.read(reader, size) if self._norm else torch.ones(size, device=reader.device),
            reader.read(self._router, self.spec.dtype),
            self._gate_up.read(reader),
            self._down.read(reader),
            bias,
            logit_bias,
            scales,
            self._router_norm.read(reader, size) if self._router_norm else None,
            gate_up_bias,
            down_bias,
            self._read_table(reader) if self.spec.routing.hashed else None,
        )
        self._kernel: Any = kernel
        self._packed = kernel.pack(weights)

    def _read_table(self, reader: Reader) -> Tensor:
        experts = self.spec.experts
        if reader.invents:
            return (
                torch.arange(self._table.count, dtype=torch.int32, device=reader.device).view(self._table.shape)
                % experts
            )
        table = reader.fetch(self._table)
        if table.min() < 0 or table.max() >= experts:
            raise EngineError(
                f"{self._table.name} names an expert that is not one of config.json's {experts}. "
                "Check that config.json belongs to these weights."
            )
        return table.int()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        # Before the routed experts, which overwrite `hidden_states` when it is `out`.
        shared = self._unfused.activations(hidden_states) if self._unfused else None
        if self.is_spread:
            self._run_spread(hidden_states, out)
        elif batch:
            self._run(hidden_states, out, batch.positions, batch.token_ids)
        else:
            self._run(hidden_states, out, None, None)
        if self._unfused and shared is not None:
            self._unfused.down_proj.accumulate(shared, out)

    def serve_other_replicas(self, device: torch.device) -> None:
        """Runs its spread experts in a step in which this replica has no tokens."""
        size = self.spec.hidden_size
        no_tokens = torch.empty(0, size, dtype=self._dispatch.spec.dtype, device=device)
        self._run_spread(no_tokens, no_tokens.to(self.spec.residual_dtype))

    def _run_spread(self, hidden_states: Tensor, out: Tensor) -> None:
        gathered = self._dispatch(hidden_states)
        partial = torch.zeros_like(gathered, dtype=out.dtype)
        self._run(gathered, partial, self._replicas.positions, self._replicas.token_ids)
        self._combine(partial, out)

    def _run(self, x: Tensor, out: Tensor, positions: Tensor | None, token_ids: Tensor | None) -> None:
        by_token: dict[str, Tensor | None] = {}
        if self._kernel.skips_padding:
            by_token["positions"] = positions
        if self.reads_tokens:
            if token_ids is None:
                raise ValueError("hash routing needs a batch with token_ids")
            by_token["token_ids"] = token_ids
        self._kernel(x, self._packed, out, **by_token)


class _UnfusedExpert:
    """A shared expert that runs as GEMMs of its own, with expert parallelism, or if its size or format differs."""

    def __init__(
        self,
        context: Context,
        weights: tuple[Stored, Stored, Stored],
        gate: list[Stored],
        norm: RmsNorm | None,
        activation: Activation,
    ) -> None:
        self._gate_up_proj = Linear(context, weights[:2], norm=norm, gated=True, activation=activation)
        self._gate = Linear(context, gate, norm=norm, usually_dense=True) if gate else None
        self.down_proj = Linear(context, weights[2:], residual=True)

    def activations(self, hidden_states: Tensor) -> Tensor:
        """The input of `down_proj`."""
        activations = self._gate_up_proj(hidden_states)
        if self._gate:
            activations.mul_(self._gate(hidden_states).sigmoid_())
        return activations


def _is_stored(context: Context, weight: Stored) -> bool:
    """Whether the checkpoint has this weight, quantized or not."""
    tensors = context.quantization.tensors(context.quantization.encoding(weight), weight)
    return any(context.holds(tensor.name) for tensor in tensors.values())


def _stacked_weights(
    parallel: Parallel, name: str, names: MlpNames, expert: int, experts: int, hidden_size: int, size: int
) -> tuple[Stored, Stored, Stored]:
    """This rank's shards of one expert's gate, up and down weights."""
    own = parallel.share_columns(size)
    fused = f"{name}.{names.gate_up_proj or 'gate_up_proj'}"
    shape = (experts, 2 * size, hidden_size)
    gate = Stored(fused, shape, own, expert=expert)
    up = Stored(fused, shape, range(size + own.start, size + own.stop), expert=expert)
    down = Stored(f"{name}.{names.down_proj}", (experts, hidden_size, size), columns=own, expert=expert)
    return gate, up, down


def _check(routing: Routing, experts: int) -> None:
    in_group = experts // routing.groups
    grouped_badly = experts % routing.groups or routing.top_groups > routing.groups or in_group < min(routing.groups, 2)
    if grouped_badly or routing.top_k > routing.top_groups * in_group:
        raise EngineError(
            f"config.json: {routing.top_k} experts cannot be picked from {routing.top_groups} of {routing.groups} "
            f"equal groups of {experts} experts. Correct those numbers."
        )
