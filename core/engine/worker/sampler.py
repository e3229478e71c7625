"""Each request's sampling settings, what changes the logits before the sampling kernel, and the logprobs after it.

Drafts are verified by sampling every position as if it came alone, and accepting them while they equal the samples.
The noise depends only on the seed and the position, so the reply is the one that would have come without drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.model.layers.parallel import Parallel
from engine.scheduler.step import Admission, Masks, Row, Step
from engine.spec.sampling import SamplingBatch, SamplingKernel
from engine.worker import logprobs
from engine.worker.inputs import InputBuilder, Inputs, shifts
from engine.worker.staging import Choices, Section, upload, upload_bytes

_COLDEST = 1e-5  # a lower temperature is greedy: dividing by it would only overflow


def _keys(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.int32]:
    """SplitMix64. A draw depends on the seed and the position alone, so preemption cannot change it."""
    x: NDArray[np.uint64] = seeds + (positions + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))).view(np.int32)


class Bias(NamedTuple):
    """On the device from the admission on, however long it is."""

    tokens: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """What one step samples, as the host knows it."""

    sections: list[Section]
    """To upload, and to hand to `Sampler.sample`."""
    logprobs: dict[int, int]
    """How many alternatives each line wants, for the lines that want logprobs."""
    biases: dict[int, Bias]
    bans: dict[int, Bias]


class Sampler:
    def __init__(self, kernel: SamplingKernel, state: InputBuilder, parallel: Parallel, drafts: int) -> None:
        self._state, self._parallel, self._drafts = state, parallel, drafts
        seats, device = len(state.last_tokens), state.last_tokens.device
        self._kernel, self._device, self._vocab_size = kernel, device, kernel.spec.vocab_size
        self._filters = np.zeros((seats, 4), np.float32)
        self._penalties = np.zeros((seats, 3), np.float32)
        self._penalized = np.zeros(seats, np.bool_)
        self._seeds = np.zeros(seats, np.uint64)
        self._logprobs = np.full(seats, -1)
        self._biases: dict[int, Bias] = {}
        self._bans: dict[int, Bias] = {}
        self._banned_before = np.zeros(seats, np.int64)
        self._biased = np.zeros(seats, np.bool_)
        # Twice a token's count in the reply, plus one if the prompt has it.
        self._seen = torch.empty(seats, self._vocab_size, dtype=torch.int32, device=device)
        self._two = torch.full((), 2, dtype=torch.int32, device=device)
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)

    def admit(self, admission: Admission) -> None:
        req_index, sampling = admission.req_index, admission.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0
        self._filters[req_index] = temperature, sampling.min_p, top_k, sampling.top_p
        self._penalties[req_index] = (
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        self._penalized[req_index], self._seeds[req_index] = sampling.penalized, sampling.seed
        self._logprobs[req_index] = -1 if sampling.logprobs is None else sampling.logprobs
        self._biased[req_index] = bool(sampling.logit_bias)
        self._banned_before[req_index] = sampling.banned_before if sampling.banned else 0
        if sampling.logit_bias:
            self._biases[req_index] = self._upload_bias(sampling.logit_bias)
        if sampling.banned:
            self._bans[req_index] = self._upload_bias(dict.fromkeys(sampling.banned, -torch.inf))
        if sampling.penalized:
            seen = self._seen[req_index].zero_()
            seen.index_fill_(0, upload(admission.prompt, self._device).long(), 1)
            seen.index_add_(0, upload(admission.output, self._device), self._two.expand(len(admission.output)))

    def _upload_bias(self, bias: dict[int, float]) -> Bias:
        return Bias(upload(list(bias), self._device), upload(list(bias.values()), self._device, torch.float32))

    def prepare(self, step: Step, rows: Sequence[Row]) -> SamplingMetadata:
        """`rows` are those that sample."""
        seats = np.array([row.req_index for row in rows], np.int32)
        positions = np.array([row.position + row.length for row in rows], np.int64)
        if step.drafts:
            seats = seats.repeat(1 + self._drafts)
            positions = (positions[:, None] + np.arange(1 + self._drafts)).ravel()
        keys: Section = _keys(self._seeds[seats], positions)
        if step.pending_drafts:  # the scheduler sees to it that no move lifts a ban
            moved = positions + shifts(step, seats.tolist(), self._drafts)
            keys = Choices.among(_keys(self._seeds[seats], moved), seats.repeat(2))
        (penalized,) = self._penalized[seats].nonzero()
        (reporting,) = (self._logprobs[seats] >= 0).nonzero()
        sections: list[Section] = [
            seats,
            self._filters[seats].view(np.int32).ravel(),
            keys,
            penalized,
            self._penalties[seats[penalized]].view(np.int32).ravel(),
            reporting,
        ]
        return SamplingMetadata(
            sections,
            dict(zip(reporting.tolist(), self._logprobs[seats[reporting]].tolist(), strict=True)),
            {line: self._biases[seats[line]] for line in self._biased[seats].nonzero()[0].tolist()},
            {line: self._bans[seats[line]] for line in (positions < self._banned_before[seats]).nonzero()[0].tolist()},
        )

    def sample(self, logits: Tensor, draw: SamplingMetadata, inputs: Inputs, masks: Masks | None) -> list[Tensor]:
        """Leaves each seat's last token on the device.

        Returns the tokens; then, if the step verifies, each row's accepted drafts; then any report of logprobs.
        """
        seats, filters, keys, penalized, penalties, reporting = inputs.extras
        fed = inputs.tokens[: len(logits)].view(-1, 1 + self._drafts) if inputs.batch.drafts else None
        raw = logits.index_select(0, reporting).log_softmax(-1) if len(reporting) else None
        masked = set(masks.logits_indices) if masks else ()  # a mask has its line's ban in it
        if biases := [*draw.biases.items(), *((row, ban) for row, ban in draw.bans.items() if row not in masked)]:
            self._add(logits, biases)
        if len(penalized):
            self._penalize(logits, penalized, seats[penalized], penalties.view(torch.float32).view(-1, 3), fed)
        if masks and masks.logits_indices:
            self._mask(logits, masks)
        tokens = self._draw(logits, filters, keys)
        # The next step is already planned, so even a failed row needs a token that can be embedded.
        usable = tokens.clamp(min=0)
        if fed is None:
            results = [tokens]
            self._state.last_tokens.index_put_((seats,), usable)
            if len(penalized):
                self._seen[seats[penalized], usable[penalized]] += 2
        else:
            results = [tokens, self._accept(tokens, usable, fed, inputs)]
        if raw is not None:
            results += logprobs.report(raw, usable[reporting], max(draw.logprobs.values()))
        return results

    def _draw(self, logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
        tokens = self._kernel(logits, SamplingBatch(filters.view(torch.float32).view(-1, 4), keys.view(-1, 2)))
        self._parallel.broadcast(tokens)  # ranks with other kernels could round a close draw differently
        return tokens

    def pick_draft(self, inputs: Inputs, logits: Tensor, draft: int) -> None:
        """With the noise that the model's own sample will get, so that the two agree wherever their logits do."""
        rows, width = len(logits), 1 + self._drafts
        filters, keys = (each.view(rows, width, -1)[:, draft].flatten().clone() for each in inputs.extras[1:3])
        inputs.tokens.view(-1, width)[:rows, draft + 1] = self._draw(logits, filters, keys).clamp(min=0)

    def _accept(self, tokens: Tensor, usable: Tensor, fed: Tensor, inputs: Inputs) -> Tensor:
        """A draft also fails if it is padding, or if no token could be sampled after it."""
        lines, penalized = inputs.extras[0], inputs.extras[3]
        sound = torch.minimum(tokens, inputs.batch.positions[: len(tokens)]).view_as(fed)[:, 1:] >= 0
        kept = ((tokens.view_as(fed)[:, :-1] == fed[:, 1:]) & sound).cumprod(1)
        accepted, seats = kept.sum(1), inputs.batch.req_indices[: len(fed)].long()
        self._state.accepted.index_put_((seats,), accepted)
        self._state.last_tokens.index_put_((seats,), usable.view_as(fed).gather(1, accepted[:, None])[:, 0])
        if len(penalized):
            counts = 2 * functional.pad(kept, (1, 0), value=1).flatten()[penalized].int()
            self._seen.view(-1).index_add_(0, (lines * self._vocab_size + usable)[penalized], counts)
        return accepted

    def _add(self, logits: Tensor, biases: Sequence[tuple[int, Bias]]) -> None:
        """The same few launches for any number of rows."""
        starts, lengths = [row * self._vocab_size for row, _ in biases], [len(bias.tokens) for _, bias in biases]
        sent = upload(starts + lengths, self._device, torch.int64).view(2, -1)
        places = sent[0].repeat_interleave(sent[1], output_size=sum(lengths))  # or it would ask the device for that
        places += torch.cat([bias.tokens for _, bias in biases])
        logits.view(-1).index_add_(0, places, torch.cat([bias.values for _, bias in biases]))

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        lines = upload(masks.logits_indices, self._device, torch.int64)
        bits = upload_bytes(masks.bits, self._device).view(len(lines), -1, 1)
        refused = ((bits & self._bits) == 0).flatten(1)[:, : self._vocab_size]
        logits.index_copy_(0, lines, logits.index_select(0, lines).masked_fill_(refused, -torch.inf))

    def _penalize(self, logits: Tensor, rows: Tensor, seats: Tensor, penalties: Tensor, fed: Tensor | None) -> None:
        repetition, frequency, presence = penalties.split(1, dim=1)
        seen, values = self._seen[seats], logits[rows]
        if fed is not None:  # a line has also seen the drafts before it
            earlier = torch.arange(self._drafts, device=rows.device) < rows[:, None] % fed.shape[1]
            seen.scatter_add_(1, fed[rows // fed.shape[1], 1:].long(), 2 * earlier.int())
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        counts = seen >> 1
        logits[rows] = values - frequency * counts - presence * (counts > 0)
