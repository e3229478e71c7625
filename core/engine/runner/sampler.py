"""Each request's sampling settings, the penalties before the sampling kernel, and the logprobs after it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.layers.parallel import Parallel
from engine.ops.sampling import SamplingBatch, SamplingKernel
from engine.runner.staging import Integers, upload
from engine.scheduling.step import Admission, Logprobs, Row, Sampled

_COLDEST = 1e-5  # a lower temperature is greedy: dividing by it would only overflow
_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def _keys(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.int32]:
    """SplitMix64. A draw depends on the seed and the position alone, so preemption cannot change it."""
    x = seeds + (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))).view(np.int32)


@dataclass(frozen=True, slots=True)
class Draw:
    """What one step samples, as the host knows it."""

    sections: list[Integers]
    """To upload, and to hand to `Sampler.sample`."""
    logprobs: dict[int, int]
    """How many alternatives each row wants, for the rows that want logprobs."""

    def read(self, results: Sequence[Tensor]) -> Sampled:
        tokens, *reports = (result.tolist() for result in results)
        logprobs = {
            row: Logprobs(chosen, rank, top_tokens[:count], top_values[:count])
            for (row, count), chosen, rank, top_tokens, top_values in zip(self.logprobs.items(), *reports, strict=True)
        }
        return Sampled(tokens, logprobs)


class Sampler:
    def __init__(self, kernel: SamplingKernel, seats: int, device: torch.device, parallel: Parallel) -> None:
        self._parallel = parallel
        self._kernel, self._device, self._vocab_size = kernel, device, kernel.spec.vocab_size
        self._filters = np.zeros((seats, 4), np.float32)
        self._penalties = np.zeros((seats, 3), np.float32)
        self._penalized = np.zeros(seats, np.bool_)
        self._seeds = np.zeros(seats, np.uint64)
        self._logprobs = np.full(seats, -1)
        # Twice a token's count in the reply, plus one if the prompt has it.
        self._seen = torch.empty(seats, self._vocab_size, dtype=torch.int32, device=device)
        self._two = torch.full((), 2, dtype=torch.int32, device=device)

    def admit(self, admission: Admission) -> None:
        seat, sampling = admission.seat, admission.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0
        self._filters[seat] = temperature, sampling.min_p, top_k, sampling.top_p
        self._penalties[seat] = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        self._penalized[seat], self._seeds[seat] = sampling.penalized, sampling.seed
        self._logprobs[seat] = -1 if sampling.logprobs is None else sampling.logprobs
        if sampling.penalized:
            seen = self._seen[seat].zero_()
            seen.index_fill_(0, upload(admission.prompt, self._device).long(), 1)
            seen.index_add_(0, upload(admission.reply, self._device), self._two.expand(len(admission.reply)))

    def prepare(self, rows: Sequence[Row]) -> Draw:
        seats = np.array([row.seat for row in rows], np.int32)
        positions = np.array([row.position + row.length for row in rows], np.uint64)
        (penalized,) = self._penalized[seats].nonzero()
        (reporting,) = (self._logprobs[seats] >= 0).nonzero()
        sections: list[Integers] = [
            seats,
            self._filters[seats].view(np.int32).ravel(),
            _keys(self._seeds[seats], positions),
            penalized,
            self._penalties[seats[penalized]].view(np.int32).ravel(),
            reporting,
        ]
        return Draw(sections, dict(zip(reporting.tolist(), self._logprobs[seats[reporting]].tolist(), strict=True)))

    def sample(self, logits: Tensor, draw: Draw, sections: Sequence[Tensor], last_tokens: Tensor) -> list[Tensor]:
        """Stores each row's token in `last_tokens`, and returns the tensors for `Draw.read`."""
        seats, filters, keys, penalized, penalties, reporting = sections
        raw = logits.index_select(0, reporting).log_softmax(-1) if len(reporting) else None
        if len(penalized):
            self._penalize(logits, penalized, seats[penalized], penalties.view(torch.float32).view(-1, 3))
        tokens = self._kernel(logits, SamplingBatch(filters.view(torch.float32).view(-1, 4), keys.view(-1, 2)))
        self._parallel.copy_from_first(tokens)  # ranks with other kernels could round a close draw differently
        # The next step is already planned, so even a failed row needs a token that can be embedded.
        usable = tokens.clamp(min=0)
        last_tokens.index_put_((seats,), usable)
        if len(penalized):
            self._seen[seats[penalized], usable[penalized]] += 2
        if raw is None:
            return [tokens]
        chosen = raw.gather(1, usable[reporting, None].long())
        top_values, top_tokens = raw.topk(min(max(draw.logprobs.values()), self._vocab_size))
        ranks = (raw > chosen).sum(-1, dtype=torch.int32) + 1
        return [
            tokens,
            chosen[:, 0].clamp(min=_LOWEST_LOGPROB),
            ranks,
            top_tokens,
            top_values.clamp(min=_LOWEST_LOGPROB),
        ]

    def _penalize(self, logits: Tensor, rows: Tensor, seats: Tensor, penalties: Tensor) -> None:
        repetition, frequency, presence = penalties.split(1, dim=1)
        seen, values = self._seen[seats], logits[rows]
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        counts = seen >> 1
        logits[rows] = values - frequency * counts - presence * (counts > 0)
