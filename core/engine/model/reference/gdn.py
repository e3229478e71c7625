"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.linear import rms_norm
from engine.spec.batch import Batch
from engine.spec.gdn import DeltaRuleKernel, DeltaRuleWeights


class DeltaRule(DeltaRuleKernel):
    """The gated delta rule. A slot holds the convolution's state, S, and the inputs of the pending draft tokens."""

    name = "delta rule"
    priority = 0
    capturable = False
    verifies = True

    @property
    def _sizes(self) -> list[int]:
        spec = self.spec
        return [(spec.taps - 1) * spec.channels, spec.value_heads * spec.key_size * spec.value_size]

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return torch.empty(
            slots, sum(self._sizes) + self.spec.drafts * self.spec.width, dtype=torch.float32, device=device
        )

    def __call__(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        out, start = x.new_zeros(len(x), self.spec.value_heads * self.spec.value_size), 0
        for row, (req_index, position, tokens) in enumerate(batch.spans):
            if position == 0:
                states[req_index] = 0
            own, slot = slice(start, start + tokens), states[req_index, : sum(self._sizes)]
            if batch.accepted is None:
                out[own] = self._row(x[own].float(), weights, slot)
                start += tokens
                continue
            drafts = states[req_index, len(slot) :].view(batch.drafts, -1)
            if accepted := int(batch.accepted[row]):
                self._row(drafts[:accepted], weights, slot)
            if tokens:
                out[own] = self._row(x[own].float(), weights, slot.clone())
                self._row(x[own][:1].float(), weights, slot)
                drafts[: tokens - 1] = x[own][1:]
            start += 1 + batch.drafts
        return out

    def _row(self, x: Tensor, weights: DeltaRuleWeights, slot: Tensor) -> Tensor:
        spec, tokens = self.spec, len(x)
        heads, keys = spec.value_heads, spec.key_heads * spec.key_size
        recent, state = slot.split(self._sizes)
        z, b, log_decay = self._gates(x[:, spec.channels :], weights)
        window = torch.cat([recent.view(-1, spec.channels), x[:, : spec.channels]])
        recent.copy_(window[tokens:].flatten())
        mixed = functional.silu((window.unfold(0, spec.taps, 1) * weights.convolution.T).sum(-1))

        def unit(part: Tensor) -> Tensor:
            part = part.reshape(tokens, spec.key_heads, 1, -1).repeat_interleave(heads // spec.key_heads, dim=1)
            return part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

        q, k = unit(mixed[:, :keys]) * spec.key_size**-0.5, unit(mixed[:, keys : 2 * keys])
        v = mixed[:, 2 * keys :].reshape(tokens, heads, 1, -1)
        decay = log_decay.exp()[..., None]
        strength, state = b.sigmoid()[..., None, None], state.view(heads, spec.key_size, spec.value_size)
        results = torch.empty_like(v)
        for token in range(tokens):
            state *= decay[token]
            state += k[token].mT * (strength[token] * (v[token] - k[token] @ state))
            results[token] = q[token] @ state
        gate = z.sigmoid() if spec.output_gate == "sigmoid" else functional.silu(z)
        return rms_norm(results, spec.norm, weights.norm).flatten(1) * gate

    def _gates(self, x: Tensor, weights: DeltaRuleWeights) -> tuple[Tensor, Tensor, Tensor]:
        """From what follows q, k and v: z, b, and the logs of the decays as [tokens, value_heads, 1 or key_size]."""
        spec = self.spec
        heads, by_channel = spec.value_heads, spec.channel_decay
        if by_channel and weights.gate_up is not None and weights.decay_up is not None:
            z, a, b = x.split([by_channel.rank, by_channel.rank, heads], dim=1)
            z, a = functional.linear(z, weights.gate_up.float()), functional.linear(a, weights.decay_up.float())
        else:
            z, b, a = x.split([heads * spec.value_size, heads, heads], dim=1)
        a = (a + weights.bias).unflatten(1, (heads, -1))
        rate = weights.log_rate.exp()[:, None]
        if by_channel and by_channel.floor is not None:
            return z, b, by_channel.floor * torch.sigmoid(rate * a)
        return z, b, -rate * functional.softplus(a)
