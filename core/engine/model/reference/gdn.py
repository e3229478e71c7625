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
        mixed, z, b, a = x.split([spec.channels, heads * spec.value_size, heads, heads], dim=1)
        window = torch.cat([recent.view(-1, spec.channels), mixed])
        recent.copy_(window[tokens:].flatten())
        mixed = functional.silu((window.unfold(0, spec.taps, 1) * weights.convolution.T).sum(-1))

        def unit(part: Tensor) -> Tensor:
            part = part.reshape(tokens, spec.key_heads, 1, -1).repeat_interleave(heads // spec.key_heads, dim=1)
            return part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

        q, k = unit(mixed[:, :keys]) * spec.key_size**-0.5, unit(mixed[:, keys : 2 * keys])
        v = mixed[:, 2 * keys :].reshape(tokens, heads, 1, -1)
        decay = (-weights.log_rate.exp() * functional.softplus(a + weights.bias)).exp()[..., None, None]
        strength, state = b.sigmoid()[..., None, None], state.view(heads, spec.key_size, spec.value_size)
        results = torch.empty_like(v)
        for token in range(tokens):
            state *= decay[token]
            state += k[token].mT * (strength[token] * (v[token] - k[token] @ state))
            results[token] = q[token] @ state
        return rms_norm(results, spec.norm, weights.norm).flatten(1) * functional.silu(z)
