"""Runs a kernel and the reference on the same small inputs. The inputs are awkward on purpose."""

from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.linear import Linear, rms_norm
from engine.model.reference.moe import Moe, route
from engine.model.reference.sampling import Sampler
from engine.planner.selftest.attention import compare_attention, compare_delta_drafts, compare_delta_rule
from engine.planner.selftest.inputs import FP8_ERROR, MismatchError, Random, require_close
from engine.spec.attention import PagedAttentionKernel
from engine.spec.gdn import DeltaRuleKernel
from engine.spec.kernel import Kernel
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.mla import LatentAttentionKernel
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights
from engine.spec.sampling import SamplingBatch, SamplingKernel

_ROUTER_JITTER = 0.02  # several times what rounding can do to a router's logit


def linear_weights(spec: LinearSpec, random: Random) -> LinearWeights:
    return LinearWeights(
        random.matrix(spec.weight_format, spec.weight_rows, spec.in_features, dtype=spec.dtype),
        random(spec.weight_rows, dtype=spec.dtype) if spec.bias else None,
        random.gains(spec.in_features) if spec.norm else None,
    )


def moe_weights(spec: MoeSpec, random: Random) -> MoeWeights:
    hidden, inner, held = spec.hidden_size, spec.expert_size, len(spec.own)
    return MoeWeights(
        random.gains(hidden),
        random(spec.experts + spec.shared_gate, hidden, dtype=spec.dtype, spread=hidden**-0.5),
        random.matrix(spec.gate_up_format, held, 2 * inner, hidden, dtype=spec.dtype),
        random.matrix(spec.down_format, held, hidden, inner, dtype=spec.dtype),
        random(spec.experts, mean=-0.8, spread=0.1) if spec.routing.bias else None,
    )


def _exact_in_fp8(x: Tensor, gains: Tensor | None) -> Tensor:
    """Powers of two, once the norm is applied. Rounding others can cost a gated product the whole tolerance."""
    sizes = x.float().abs()
    powers = x.sign() * sizes.clamp(min=sizes.mean() / 16).log2().round().exp2()
    return (powers if gains is None else powers / gains).to(x.dtype)


@singledispatch
def compare(kernel: Kernel[Any], tokens: int, device: torch.device) -> None:
    """Raises MismatchError unless the kernel agrees with the reference at about so many tokens."""
    raise MismatchError(f"{type(kernel).__name__} is not a subclass of the kernel class for its hook")


@compare.register
def _linear(kernel: LinearKernel, tokens: int, device: torch.device) -> None:
    spec, random = kernel.spec, Random(device)
    weights = linear_weights(spec, random)
    # A wider input is there to hold values that `dtype` cannot.
    spread = 3 if spec.input_dtype == spec.dtype else 1e5
    x = random(tokens, spec.in_features, dtype=spec.input_dtype, spread=spread)
    if kernel.rounds_inputs:
        x = _exact_in_fp8(x, weights.norm)
    expected = random(tokens, spec.out_features, dtype=spec.output_dtype)
    got = expected.clone()
    Linear(spec)(x, weights, expected)
    kernel(x, kernel.pack(weights), got)
    require_close("result", got, expected, spec.dtype, FP8_ERROR * kernel.rounds_inputs)


@compare.register
def _moe(kernel: MoeKernel, tokens: int, device: torch.device) -> None:
    spec, random = kernel.spec, Random(device)
    hidden, weights = spec.hidden_size, moe_weights(spec, random)
    # Small, so that the residual does not hide the experts' part. What the tokens have in common makes some experts
    # popular, so that queues of very different lengths occur.
    x = (random(4 * tokens + 32, hidden, spread=0.035) + random(hidden, spread=0.035)).to(spec.residual_dtype)
    expected = _decided(spec, weights, _exact_in_fp8(x, weights.norm) if kernel.rounds_inputs else x, random)[:tokens]
    got = expected.clone()
    Moe(spec)(expected, weights, expected)
    kernel(got, kernel.pack(weights), got)
    require_close("result", got, expected, spec.dtype, FP8_ERROR * kernel.rounds_inputs)


def _decided(spec: MoeSpec, weights: MoeWeights, x: Tensor, random: Random) -> Tensor:
    """The tokens, with first those whose experts no rounding can change."""
    logits = functional.linear(rms_norm(x, spec.norm, weights.norm), weights.router[: spec.experts].float())

    def experts(logits: Tensor) -> Tensor:
        return route(logits, spec.routing, weights.router_bias)[1].sort().values

    chosen = experts(logits)
    flips = [(experts(logits + random(*logits.shape, spread=_ROUTER_JITTER)) != chosen).any(1) for _ in range(32)]
    return x[torch.stack(flips).sum(0).argsort(stable=True)]


@compare.register
def _attention(kernel: PagedAttentionKernel | LatentAttentionKernel, tokens: int, device: torch.device) -> None:
    decodes = [(0, 1), (16, 1), (290, 1)]
    if tokens == 1:
        try:
            compare_attention(kernel, decodes, device, padding=1)
        finally:  # where kernels are only compiled, every comparison fails
            if drafts := kernel.spec.drafts:
                compare_attention(kernel, [(290, 1 + drafts), (15, 2), (1, 1)], device, verifying=True)
    else:
        compare_attention(kernel, [*decodes[:2], (0, tokens), (141, 37)], device)


@compare.register
def _delta_rule(kernel: DeltaRuleKernel, tokens: int, device: torch.device) -> None:
    steps = [(1, 0), *[(1, 1)] * kernel.spec.taps] if tokens == 1 else [(70, tokens), (1, 19), (2, 1)]
    if kernel.spec.drafts and tokens == 1:
        compare_delta_drafts(kernel, device)  # which has plain steps too
    else:
        compare_delta_rule(kernel, steps, device)


@compare.register
def _sampling(kernel: SamplingKernel, tokens: int, device: torch.device) -> None:
    vocab = kernel.spec.vocab_size
    filters = [(0, 0, vocab, 1), (1, 0, vocab, 1), (2, 0.2, vocab, 1), (3, 0, 5, 1), (1.5, 0, vocab, 0.3)]
    filters += [(2, 0.01, 40, 0.6), (1, 0, vocab, 1)]
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(len(filters), vocab, generator=generator)
    logits[-1, vocab // 2] = torch.nan
    keys = torch.randint(-(2**31), 2**31, (len(filters), 2), dtype=torch.int32, generator=generator)
    logits, batch = logits.to(device), SamplingBatch(torch.tensor(filters, device=device), keys.to(device))
    got, expected = kernel(logits, batch).tolist(), Sampler(kernel.spec)(logits, batch).tolist()
    if got != expected:
        raise MismatchError(f"it drew {got}, and the reference {expected}")
