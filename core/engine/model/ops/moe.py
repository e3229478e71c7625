"""The mixture-of-experts operation: routing, and each token's experts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.model.ops.common import FORMATS, NORM, count_copies, exact_in_fp8, random_matrix, residual_dtype, run_all
from engine.model.reference.moe import Moe, route, router_logits
from engine.spec.activation import Activation
from engine.spec.examples import FP8_ERROR, Random, require_close
from engine.spec.kernel import Phase
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing
from engine.spec.op import Case, Op

_ROUTER_JITTER = 0.02  # several times what rounding can do to a router's logit
_SMALL = 0.05  # the size of a residual that does not hide the experts' part
_VOCABULARY = 4096  # for hash routing


class MoeOp(Op[MoeSpec]):
    name = "moe"
    spec_type = MoeSpec
    kernel_type = MoeKernel
    hook = "engine_moe"

    def reference(self, spec: MoeSpec, layout: None) -> Moe:
        return Moe(spec)

    def example(self, kernel: MoeKernel, tokens: int, random: Random) -> Callable[[], Tensor]:
        weights = moe_weights(kernel.spec, random)
        x = _inputs(kernel, weights, tokens, random)
        packed = kernel.pack(weights)
        ids = _token_ids(kernel.spec, tokens, random)

        return partial(_run, kernel, x, packed, **ids)

    def compare(self, kernel: Any, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        spec = kernel.spec
        random = Random(device)
        weights = moe_weights(spec, random)
        x = _inputs(kernel, weights, tokens, random)
        ids = _token_ids(spec, tokens, random)
        expected = _run(Moe(spec), x.clone(), weights, **ids)
        packed = kernel.pack(weights)
        allowed = max(FP8_ERROR * kernel.rounds_inputs, kernel.tolerance)

        def whole() -> None:
            got = _run(kernel, x.clone(), packed, **ids)
            require_close("result", got, expected, spec.dtype, allowed)

        def padded() -> None:
            positions = torch.arange(tokens, dtype=torch.int32, device=device)
            positions[1::3] = -1
            got = _run(kernel, x.clone(), packed, positions=positions, **ids)
            wanted = torch.where(positions[:, None] < 0, _residual(spec, x), expected)
            require_close("result with padding", got, wanted, spec.dtype, allowed)

        run_all([whole, padded] if kernel.skips_padding else [whole])

    def timed_calls(self, kernel: MoeKernel, tokens: int, random: Random) -> list[Callable[[], object]]:
        spec = kernel.spec
        weights = moe_weights(spec, random)
        read = weights.gate_up.values.nbytes * min(tokens * spec.routing.top_k, spec.experts) // spec.experts
        packed = kernel.pack(weights)
        make = partial(random, tokens, spec.hidden_size, dtype=spec.dtype if spec.skip_norm else spec.residual_dtype)
        out = _residual(spec, make())
        # Each call picks other experts.
        copies = range(count_copies(read))
        return [partial(kernel, make(), packed, out, **_token_ids(spec, tokens, random)) for _ in copies]

    def share_read(self, spec: MoeSpec) -> float:
        return (spec.routing.top_k + spec.shared) / (spec.experts + spec.shared)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        residual = residual_dtype(dtype)

        def case(name: str, **features: Any) -> Case:
            features = {"hidden_size": 128, "expert_size": 128, "experts": 3, "routing": Routing(top_k=2), **features}
            return Case(f"experts, {name}", MoeSpec(norm=NORM, dtype=dtype, residual_dtype=residual, **features))

        grouped = Routing(top_k=4, scoring="sigmoid", bias=True, groups=3, top_groups=2, scale=2.5)
        yield case(
            "grouped routing, a rank's share", hidden_size=72, expert_size=24, experts=9, routing=grouped, held=(4, 3)
        )
        yield case("a gated shared one", hidden_size=72, expert_size=24, shared=True, shared_gate=True)
        yield case(
            "biases, a clamped gate, a router with its own norm",
            routing=Routing(top_k=2, logit_bias=True, expert_scales=True),
            activation=Activation(alpha=1.702, limit=1.0, up_offset=1.0),
            expert_bias=True,
            router_norm=True,
        )
        hashed = Routing(top_k=2, scoring="sqrtsoftplus", hashed=True)
        yield case("hash routing", hidden_size=72, expert_size=24, routing=hashed)
        for name in ("block FP8", "int4", "MXFP4 for narrow inputs"):
            yield case(name, gate_up_format=FORMATS[name], down_format=FORMATS[name])


def _residual(spec: MoeSpec, x: Tensor) -> Tensor:
    """What the experts' result is added to: x itself, unless that is no residual."""
    return (x * _SMALL).to(spec.residual_dtype) if spec.skip_norm else x


def _run(kernel: MoeKernel, x: Tensor, packed: Any, **by_token: Tensor) -> Tensor:
    out = _residual(kernel.spec, x)
    kernel(x, packed, out, **by_token)
    return out


def moe_weights(spec: MoeSpec, random: Random) -> MoeWeights:
    hidden, inner, held = spec.hidden_size, spec.expert_size, len(spec.own)
    return MoeWeights(
        random.norm_weight(hidden),
        random(spec.experts + spec.shared_gate, hidden, dtype=spec.dtype, spread=hidden**-0.5),
        random_matrix(random, spec.gate_up_format, held, 2 * inner, hidden, dtype=spec.dtype),
        random_matrix(random, spec.down_format, held, hidden, inner, dtype=spec.dtype),
        random(spec.experts, mean=-0.8, spread=0.1) if spec.routing.bias else None,
        random(spec.experts) if spec.routing.logit_bias else None,
        random.norm_weight(spec.experts) if spec.routing.expert_scales else None,
        random.norm_weight(hidden) if spec.router_norm else None,
        random(held, 2 * inner, dtype=spec.dtype, spread=0.5) if spec.expert_bias else None,
        random(held, hidden, dtype=spec.dtype, spread=0.5) if spec.expert_bias else None,
        _integers(random, spec.experts, _VOCABULARY, spec.routing.top_k) if spec.routing.hashed else None,
    )


def _integers(random: Random, end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape, dtype=torch.int32, device=random.device, generator=random.generator)


def _token_ids(spec: MoeSpec, tokens: int, random: Random) -> dict[str, Tensor]:
    """The keyword that hash routing adds to a call."""
    return {"token_ids": _integers(random, _VOCABULARY, tokens)} if spec.routing.hashed else {}


def _inputs(kernel: MoeKernel, weights: MoeWeights, tokens: int, random: Random) -> Tensor:
    """Tokens whose experts no rounding can change.

    They are small, so that the residual does not hide the experts' part. What they have in common makes some experts
    popular, so that the experts get very different numbers of tokens.
    """
    spec = kernel.spec
    x = random(4 * tokens + 32, spec.hidden_size, spread=0.035)
    x = (x + random(spec.hidden_size, spread=0.035)).to(spec.residual_dtype)
    if spec.skip_norm:
        x = (x / _SMALL).to(spec.dtype)
    if kernel.rounds_inputs:
        x = exact_in_fp8(x, None if spec.skip_norm else weights.norm)
    logits = router_logits(x, spec, weights)[:, : spec.experts]

    def experts(logits: Tensor) -> Tensor:
        return route(logits, spec.routing, weights.router_bias)[1].sort().values

    chosen = experts(logits)
    flips = [(experts(logits + random(*logits.shape, spread=_ROUTER_JITTER)) != chosen).any(1) for _ in range(32)]
    return x[torch.stack(flips).sum(0).argsort(stable=True)[:tokens]]
