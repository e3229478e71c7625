"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.ops.moe import MoeKernel, MoeWeights, Routing
from engine.reference.linear import gate, rms_norm


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, both [tokens, top_k]."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranking = scores if bias is None else scores + bias
    if routing.groups > 1:
        grouped = ranking.unflatten(1, (routing.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(routing.top_groups).indices
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        ranking = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    experts = ranking.topk(routing.top_k).indices
    weights = scores.gather(1, experts)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale, experts


class Moe(MoeKernel):
    name = "moe"
    priority = 0
    capturable = False

    def __call__(self, x: Tensor, packed: MoeWeights, out: Tensor) -> None:
        spec = self.spec
        x = rms_norm(x, spec.norm, packed.norm).to(spec.dtype)
        logits = functional.linear(x.float(), packed.router.float())
        weights, experts = route(logits, spec.routing, packed.router_bias)
        total = torch.zeros_like(out, dtype=torch.float32)
        for expert in experts.unique().tolist():
            tokens, choice = torch.where(experts == expert)
            inner = gate(functional.linear(x[tokens], packed.gate_up.values[expert]))
            result = functional.linear(inner.to(out.dtype), packed.down.values[expert].to(out.dtype))
            total.index_add_(0, tokens, result * weights[tokens, choice, None])
        out.add_(total)
