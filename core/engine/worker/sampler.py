"""Each request's sampling settings, the logits processors before the sampling kernel, and the logprobs after it.

Draft tokens are verified by sampling every position as if it came alone, and accepting them while they equal the
samples. The noise depends only on the seed and the position, so the output is what it would have been without drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import Admission, Masks, Step
from engine.spec.sampling import SamplingBatch
from engine.worker import logprobs
from engine.worker.buckets import Bucket
from engine.worker.distributed.sampled_rows import SampledRows
from engine.worker.input_builder import InputBuilder, shifts
from engine.worker.inputs import Inputs
from engine.worker.staging import Indices, Positions, upload, upload_bytes

_MIN_TEMPERATURE = 1e-5  # a lower one is greedy: dividing by it would only overflow


class Bias(NamedTuple):
    """Values to add to some tokens' logits. They stay on the device from the admission on."""

    tokens: Tensor
    values: Tensor


class _BiasUploader:
    """Uploads a `logit_bias`, or a list of banned tokens.

    It remembers the last: a request's choices arrive one after the other with the same, which may be very large.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._source: dict[int, float] | list[int] | None = None

    def __call__(self, source: dict[int, float] | list[int]) -> Bias:
        if source is not self._source and source != self._source:
            values = list(source.values()) if isinstance(source, dict) else [-torch.inf] * len(source)
            self._bias = Bias(upload(list(source), self._device), upload(values, self._device, torch.float32))
        self._source = source
        return self._bias


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """What one step samples, as the host knows it. The dicts are keyed by the row of logits."""

    num_logits: int
    """Without padding rows."""
    logprobs: dict[int, int]
    """How many top logprobs to report, for the rows that want logprobs."""
    biases: dict[int, Bias]
    bans: dict[int, Bias]
    penalized: bool
    guided: bool

    @property
    def changes_logits(self) -> bool:
        return bool(self.biases or self.bans or self.penalized or self.guided)


class SamplerOutput(NamedTuple):
    """Tensors that hold until the next step samples."""

    tokens: Tensor
    accepted: Tensor | None
    """As in `Sampled`."""
    logprobs: logprobs.Report | None


class Sampler:
    """Samples a step's tokens. A graph can replay `draw`, which is all that temperature and the filters need."""

    def __init__(self, plan: Plan, builder: InputBuilder, device: torch.device) -> None:
        self._kernel = plan.sampler
        self.in_graphs = self._kernel.capturable
        """Whether graphs include `draw`. It holds a collective, so the ranks must agree."""
        self._builder = builder
        self._device = device
        self._parallel = plan.parallel
        self._drafts = plan.drafts
        self._vocab_size = plan.vocab_size
        self._max_logits = plan.max_logits
        self._spare = plan.max_num_seqs
        count = plan.max_num_seqs + 1  # padding rows are greedy, by the spare entry
        self._filters = np.tile(np.array([0, 0, self._vocab_size, 1], np.float32), (count, 1))
        self._penalties = np.zeros((count, 3), np.float32)
        self._penalized = np.zeros(count, np.bool_)
        self._seeds = np.zeros(count, np.uint64)
        self._num_logprobs = np.full(count, -1)
        self._biases: dict[int, Bias] = {}
        self._bias_uploader = _BiasUploader(device)
        self._ban_uploader = _BiasUploader(device)
        self._bans: dict[int, Bias] = {}
        self._banned_before = np.zeros(count, np.int64)
        self._biased = np.zeros(count, np.bool_)
        # Twice a token's count in the output, plus one if the prompt has it.
        self.seen = torch.empty(plan.max_num_seqs, self._vocab_size, dtype=torch.int32, device=device)
        self._two = torch.full((), 2, dtype=torch.int32, device=device)
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        self.tokens = torch.zeros(plan.max_logits, dtype=torch.int32, device=device)
        """What `draw` sampled last, by row of logits."""
        self._accepted = torch.zeros(plan.verified_rows, dtype=torch.int64, device=device)

    def admit(self, admission: Admission) -> None:
        req_index, sampling = admission.req_index, admission.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else self._vocab_size
        temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
        self._filters[req_index] = temperature, sampling.min_p, top_k, sampling.top_p
        self._penalties[req_index] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        self._penalized[req_index] = sampling.penalized
        self._seeds[req_index] = sampling.seed
        self._num_logprobs[req_index] = -1 if sampling.logprobs is None else sampling.logprobs
        self._biased[req_index] = bool(sampling.logit_bias)
        self._banned_before[req_index] = sampling.banned_before if sampling.banned else 0
        if sampling.logit_bias:
            self._biases[req_index] = self._bias_uploader(sampling.logit_bias)
        if sampling.banned:
            self._bans[req_index] = self._ban_uploader(sampling.banned)
        if sampling.penalized:
            seen = self.seen[req_index].zero_()
            seen.index_fill_(0, upload(admission.prompt, self._device).long(), 1)
            seen.index_add_(0, upload(admission.output, self._device), self._two.expand(len(admission.output)))

    def prepare(self, step: Step, bucket: Bucket | None) -> SamplingMetadata:
        """Stages the sampler's buffers. They come first and reserve their room, so their addresses never change."""
        width = 1 + self._drafts if step.drafts else 1
        rows = [(row.req_index, row.position + row.length) for row in step.rows if row.samples]
        num_logits = len(rows) * width
        if bucket:
            rows += [(self._spare, 0)] * (bucket.logits // width - len(rows))
        req_indices, positions = np.array(rows, np.int64).reshape(-1, 2).T
        if step.drafts:
            req_indices = req_indices.repeat(width)
            positions = (positions[:, None] + np.arange(width)).ravel()
        by_outcome = None
        if step.pending_drafts:  # the scheduler ensures that no outcome moves a row past min_tokens
            by_outcome = positions + shifts(step, req_indices.tolist(), self._drafts)
        (penalized,) = self._penalized[req_indices].nonzero()
        (reporting,) = (self._num_logprobs[req_indices] >= 0).nonzero()
        (biased,) = self._biased[req_indices].nonzero()
        (banned,) = (positions < self._banned_before[req_indices]).nonzero()

        staging, room = self._builder.staging, self._max_logits
        staging.put("sampled_req_indices", req_indices, torch.int64, room)
        staging.put("filters", self._filters[req_indices], torch.float32, room)
        staging.put_at("keys", self._keys, Positions(req_indices, positions, by_outcome), reserve=room)
        staging.put("penalized", penalized, reserve=room)
        staging.put("penalties", self._penalties[req_indices[penalized]], torch.float32, room)
        staging.put("reporting", reporting, reserve=room)
        return SamplingMetadata(
            num_logits=num_logits,
            logprobs={row: int(self._num_logprobs[req_indices[row]]) for row in reporting.tolist()},
            biases={row: self._biases[req_indices[row]] for row in biased.tolist()},
            bans={row: self._bans[req_indices[row]] for row in banned.tolist()},
            penalized=bool(len(penalized)),
            guided=bool(step.guided),
        )

    def _keys(self, req_indices: Indices, positions: Indices) -> NDArray[np.int32]:
        """SplitMix64 of the seed and the position alone, so that preemption cannot change a draw."""
        x = self._seeds[req_indices] + (positions + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
        keys: NDArray[np.int32] = (x ^ (x >> np.uint64(31))).view(np.int32)
        return keys.reshape(-1, 2)

    def draw(self, logits: Tensor, inputs: Inputs) -> None:
        """Samples from the logits as they are, and leaves each request's last token on the device.

        Running it again, on other logits, replaces all that it wrote.
        """
        buffers = inputs.buffers
        tokens = self._pick(logits, buffers["filters"], buffers["keys"])
        self.tokens[: len(tokens)].copy_(tokens)
        if inputs.drafts:
            self._accept(tokens, inputs)
        else:
            # The next step is already planned, so even a failed row needs a token that can be embedded.
            self._builder.last_tokens.scatter_(0, buffers["sampled_req_indices"], tokens.clamp(min=0))

    def sample(self, logits: Tensor, metadata: SamplingMetadata, inputs: Inputs, masks: Masks | None) -> SamplerOutput:
        """Finishes a step's sampling. If its graph has drawn and no request changes the logits, that draw stands."""
        buffers = inputs.buffers
        raw = logits.index_select(0, buffers["reporting"]).log_softmax(-1) if metadata.logprobs else None
        if metadata.changes_logits:
            self._process(logits, metadata, inputs, masks)
        if metadata.changes_logits or not (inputs.bucket and self.in_graphs):
            self.draw(logits, inputs)
        tokens = self.tokens[: metadata.num_logits]
        if metadata.penalized:
            self._count(tokens, inputs)
        report = None
        if raw is not None:
            rows, reporting = SampledRows(self._parallel, len(logits)), buffers["reporting"]
            fields = logprobs.report(raw, tokens[reporting].clamp(min=0), max(metadata.logprobs.values()))
            report = [rows.from_owners(field, reporting) for field in fields]
        accepted = self._accepted[: len(tokens) // (1 + inputs.drafts)] if inputs.drafts else None
        return SamplerOutput(tokens, accepted, report)

    def draw_draft(self, logits: Tensor, inputs: Inputs, index: int) -> None:
        """Samples each row's draft token with the noise that the model's own sample will get at that position.

        The two then agree wherever their logits do.
        """
        width = 1 + self._drafts
        filters = inputs.buffers["filters"][index::width].clone(memory_format=torch.contiguous_format)
        keys = inputs.buffers["keys"][index::width].clone(memory_format=torch.contiguous_format)
        inputs.token_ids[index + 1 :: width] = self._pick(logits, filters, keys).clamp(min=0)

    def draw_block(self, logits: Tensor, inputs: Inputs) -> None:
        """As `draw_draft`, for all of a step's draft tokens at once. `logits` are laid out as the model's."""
        tokens = self._pick(logits, inputs.buffers["filters"], inputs.buffers["keys"]).view(-1, 1 + self._drafts)
        inputs.token_ids.view_as(tokens)[:, 1:] = tokens[:, :-1].clamp(min=0)

    def _pick(self, logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
        rows = SampledRows(self._parallel, len(logits))
        if rows.divided:
            logits, filters, keys = logits[rows.own], filters[rows.own], keys[rows.own]
        tokens = self._kernel(logits, SamplingBatch(filters, keys)) if len(logits) else self.tokens[:0]
        return rows.share_tokens(tokens)

    def _accept(self, tokens: Tensor, inputs: Inputs) -> None:
        """Counts each row's accepted draft tokens. One also fails if it is padding, or if its logits are NaN."""
        fed = inputs.verified_tokens()
        sampled = tokens.view_as(fed)
        valid = inputs.real_drafts() & (sampled[:, 1:] >= 0)
        accepted = self._accepted[: len(fed)]
        torch.sum(((sampled[:, :-1] == fed[:, 1:]) & valid).cumprod(1), 1, out=accepted)
        state_indices = inputs.buffers["sampled_req_indices"][:: 1 + self._drafts]
        self._builder.accepted.scatter_(0, state_indices, accepted)
        self._builder.last_tokens.scatter_(0, state_indices, sampled.gather(1, accepted[:, None])[:, 0].clamp(min=0))

    def _count(self, tokens: Tensor, inputs: Inputs) -> None:
        """Adds the new tokens to the counts that penalties use."""
        rows = inputs.buffers["penalized"]
        entries = inputs.buffers["sampled_req_indices"][rows] * self._vocab_size + tokens[rows].clamp(min=0)
        counts = self._two.expand(len(rows))
        if inputs.drafts:
            width = 1 + self._drafts
            counts = counts * (rows % width <= self._accepted[rows // width])
        self.seen.view(-1).index_add_(0, entries, counts)

    def _process(self, logits: Tensor, metadata: SamplingMetadata, inputs: Inputs, masks: Masks | None) -> None:
        masked = set(masks.logits_indices) if masks else ()  # a grammar's mask has its row's ban in it
        bans = [(row, ban) for row, ban in metadata.bans.items() if row not in masked]
        if biases := [*metadata.biases.items(), *bans]:
            self._add(logits, biases)
        if metadata.penalized:
            self._penalize(logits, inputs)
        if masks and masks.logits_indices:
            self._mask(logits, masks)

    def _add(self, logits: Tensor, biases: Sequence[tuple[int, Bias]]) -> None:
        """Adds biases to their rows, in the same few launches for any number of rows."""
        starts = [row * self._vocab_size for row, _ in biases]
        lengths = [len(bias.tokens) for _, bias in biases]
        sent = upload(starts + lengths, self._device, torch.int64).view(2, -1)
        entries = sent[0].repeat_interleave(sent[1], output_size=sum(lengths))  # or it would ask the device for that
        entries += torch.cat([bias.tokens for _, bias in biases])
        logits.view(-1).index_add_(0, entries, torch.cat([bias.values for _, bias in biases]))

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        rows = upload(masks.logits_indices, self._device, torch.int64)
        bits = upload_bytes(masks.bits, self._device).view(len(rows), -1, 1)
        refused = ((bits & self._bits) == 0).flatten(1)[:, : self._vocab_size]
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(refused, -torch.inf))

    def _penalize(self, logits: Tensor, inputs: Inputs) -> None:
        rows = inputs.buffers["penalized"]
        repetition, frequency, presence = inputs.buffers["penalties"].split(1, dim=1)
        seen = self.seen[inputs.buffers["sampled_req_indices"][rows]]
        if inputs.drafts:  # a position has also seen the draft tokens before it
            width = 1 + self._drafts
            earlier = torch.arange(self._drafts, device=rows.device) < rows[:, None] % width
            seen.scatter_add_(1, inputs.verified_tokens()[rows // width, 1:].long(), 2 * earlier.int())
        values = logits[rows]
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        counts = seen >> 1
        logits[rows] = values - frequency * counts - presence * (counts > 0)
