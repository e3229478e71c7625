"""Sampling by sorting, and the definition of the noise that every sampler must use."""

import torch
from torch import Tensor

from engine.spec.sampling import NO_TOKEN, SamplingBatch, SamplingKernel

_WORD = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)


def gumbel_noise(key: Tensor, tokens: Tensor) -> Tensor:
    first, second = key.long() & _WORD
    bits = _scramble(_scramble(tokens ^ first) + second & _WORD)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _draw(logits: Tensor, key: Tensor, temperature: float, min_p: float, top_k: float, top_p: float) -> Tensor:
    scaled = (logits - logits.max()) / temperature
    kept = scaled.exp() >= min_p
    if top_k < len(logits):
        kept &= scaled >= scaled.topk(int(top_k)).values[-1]
    if top_p < 1:
        ordered = scaled[kept].sort(descending=True).values
        mass = ordered.softmax(0)
        ahead = mass.cumsum(0) - mass
        kept &= scaled >= ordered[max(int((ahead < top_p).sum()), 1) - 1]
    (tokens,) = torch.where(kept)
    return tokens[(scaled[tokens] + gumbel_noise(key, tokens)).argmax()]


class Sampler(SamplingKernel):
    name = "sampling"
    priority = 0

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        best, tokens = logits.max(-1)
        finite = best.isfinite()
        for row, (filters, usable) in enumerate(zip(batch.filters.tolist(), finite.tolist(), strict=True)):
            if usable and filters[0] > 0:
                tokens[row] = _draw(logits[row], batch.keys[row], *filters)
        return torch.where(finite, tokens, NO_TOKEN).int()
