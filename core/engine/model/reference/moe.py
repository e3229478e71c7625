"""A mixture of experts, one expert at a time."""

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.linear import gate, rms_norm
from engine.model.reference.weights import dequantize
from engine.spec.moe import MoeKernel, MoeSpec, MoeWeights, Routing


def _normed(x: Tensor, spec: MoeSpec, weight: Tensor | None) -> Tensor:
    return x if spec.skip_norm else rms_norm(x, spec.norm, weight).to(spec.dtype)


def router_logits(x: Tensor, spec: MoeSpec, weights: MoeWeights) -> Tensor:
    """[tokens, experts + shared_gate], in fp32."""
    normed = _normed(x, spec, weights.router_norm if spec.router_norm else weights.norm)
    logits = functional.linear(normed.float(), weights.router.float())
    if weights.logit_bias is not None:
        logits[:, : spec.experts] += weights.logit_bias
    return logits


def _best_experts(scores: Tensor, routing: Routing, bias: Tensor | None) -> Tensor:
    ranking = scores if bias is None else scores + bias
    if routing.groups > 1:
        grouped = ranking.unflatten(1, (routing.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(routing.top_groups).indices
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        ranking = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    return ranking.topk(routing.top_k).indices


def route(logits: Tensor, routing: Routing, bias: Tensor | None, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, both [tokens, top_k]. With hash routing, the experts are `given`."""
    if routing.scoring == "sqrtsoftplus":
        scores = functional.softplus(logits).sqrt()
    else:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    experts = _best_experts(scores, routing, bias) if given is None else given.long()
    weights = scores.gather(1, experts)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale, experts


class Moe(MoeKernel):
    name = "moe"
    priority = 0
    capturable = False

    def __call__(self, x: Tensor, packed: MoeWeights, out: Tensor, token_ids: Tensor | None = None) -> None:
        spec = self.spec
        logits = router_logits(x, spec, packed)
        x = _normed(x, spec, packed.norm)
        given = None if packed.token_experts is None else packed.token_experts[token_ids]
        weights, experts = route(logits[:, : spec.experts], spec.routing, packed.router_bias, given)
        if packed.expert_scales is not None:
            weights = weights * packed.expert_scales[experts]
        if spec.shared:
            own = logits[:, -1:].sigmoid() if spec.shared_gate else torch.ones_like(logits[:, :1])
            weights, experts = torch.cat([weights, own], dim=1), functional.pad(experts, (0, 1), value=spec.experts)
        total = torch.zeros_like(out, dtype=torch.float32)
        for expert in sorted(set(experts.flatten().tolist()).intersection(spec.own)):
            tokens, choice = torch.where(experts == expert)
            own_one = itemgetter(expert - spec.own.start)
            gate_up = dequantize(packed.gate_up.map(own_one), spec.gate_up_format, spec.dtype)
            down = dequantize(packed.down.map(own_one), spec.down_format, out.dtype)
            gate_up_bias = None if packed.gate_up_bias is None else own_one(packed.gate_up_bias)
            down_bias = None if packed.down_bias is None else own_one(packed.down_bias).to(out.dtype)
            inner = gate(functional.linear(x[tokens], gate_up, gate_up_bias), spec.activation)
            result = functional.linear(inner.to(out.dtype), down, down_bias)
            total.index_add_(0, tokens, result * weights[tokens, choice, None])
        out.add_(total)
