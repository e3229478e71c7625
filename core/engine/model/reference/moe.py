"""A mixture of experts, one expert at a time."""

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.linear import gate, rms_norm
from engine.model.reference.weights import dequantize
from engine.spec.moe import MoeKernel, MoeWeights, Routing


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
        weights, experts = route(logits[:, : spec.experts], spec.routing, packed.router_bias)
        if spec.shared:
            own = logits[:, -1:].sigmoid() if spec.shared_gate else torch.ones_like(logits[:, :1])
            weights, experts = torch.cat([weights, own], dim=1), functional.pad(experts, (0, 1), value=spec.experts)
        total = torch.zeros_like(out, dtype=torch.float32)
        for expert in sorted(set(experts.flatten().tolist()).intersection(spec.own)):
            tokens, choice = torch.where(experts == expert)
            gate_up = dequantize(
                packed.gate_up.map(itemgetter(expert - spec.own.start)), spec.gate_up_format, spec.dtype
            )
            down = dequantize(packed.down.map(itemgetter(expert - spec.own.start)), spec.down_format, out.dtype)
            result = functional.linear(gate(functional.linear(x[tokens], gate_up)).to(out.dtype), down)
            total.index_add_(0, tokens, result * weights[tokens, choice, None])
        out.add_(total)
