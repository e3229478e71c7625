"""Runs steps on the device without waiting for them."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from engine.model.layers.cached import CachedLayer
from engine.model.layers.gdn import GatedDeltaNet
from engine.planner.plan import Plan
from engine.scheduler.step import Masks, Sampled, Step
from engine.spec.sampling import SamplingKernel
from engine.worker import logprobs
from engine.worker.drafting.base import Drafter
from engine.worker.drafting.mtp import Mtp
from engine.worker.drafting.ngram import Ngram
from engine.worker.inputs import InputBuilder, Inputs
from engine.worker.replays import Replays
from engine.worker.sampler import Sampler, SamplingMetadata
from engine.worker.staging import upload


@dataclass(frozen=True, slots=True)
class Forward:
    """A step whose model has been launched, but not yet its sampling."""

    step: Step
    draw: SamplingMetadata
    inputs: Inputs
    logits: Tensor
    scores: list[logprobs.Report]
    stream: Tensor | None
    """For a drafter that reads it."""
    drafted: tuple[Tensor, torch.cuda.Event | None] | None

    def drafts(self) -> list[list[int]]:
        """By row, if the step verifies and is guided. They do not wait for the model."""
        if not self.drafted:
            return []
        tokens, copied = self.drafted
        if copied:
            copied.synchronize()
        return [fed[1 : 1 + draft.size] for fed, draft in zip(tokens.tolist(), self.step.drafts, strict=False)]


@dataclass(frozen=True, slots=True)
class InFlight:
    step: Step
    draw: SamplingMetadata
    results: list[Tensor]
    scores: list[logprobs.Report]
    done: torch.cuda.Event | None

    def wait(self) -> Sampled:
        if self.done:
            self.done.synchronize()
        tokens, wanted = (self.results[0].tolist(), self.draw.logprobs) if self.results else ([], {})
        accepted = self.results[1].tolist() if self.results and self.step.drafts else []
        fields = self.results[2 if accepted else 1 :]
        reported = dict(zip(wanted, logprobs.read(fields, wanted.values()), strict=True)) if wanted else {}
        scores = [
            logprobs.read(report, [score.num_logprobs] * len(score.targets))
            for score, report in zip(
                self.step.prompt_logprobs, self.scores, strict=False
            )  # only the last stage has any
        ]
        return Sampled(tokens, reported, scores, accepted)


class ModelRunner:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self._recurrent = [layer for layer in plan.layers if isinstance(layer, GatedDeltaNet)]
        self.inputs = InputBuilder(plan, device, recurrent=bool(self._recurrent))
        self.logits = torch.empty(plan.lines, plan.sampling.vocab_size, dtype=torch.float32, device=device)
        self.replays = Replays()
        self.graph_sizes: dict[int, list[int]] = {}
        """The numbers of rows that have graphs, in rising order, by the drafts that a row has room for."""
        self.drafter = self._make_drafter()
        embedding, parallel = plan.model.embedding, plan.parallel
        self._sampler = Sampler(cast(SamplingKernel, plan.kernel(plan.sampling)), self.inputs, parallel, plan.drafts)
        # From the stage before, and for the next stage or the drafter. Graphs need them at fixed addresses.
        self._hands_on = not parallel.last_stage or self.drafter.reads_stream
        self._received, self._handed_on = (
            torch.ones(rows, embedding.hidden_size, dtype=embedding.dtype, device=device)
            for rows in (0 if parallel.first_stage else plan.token_budget, plan.lines if self._hands_on else 0)
        )
        self._unfinished: deque[torch.cuda.Event] = deque(maxlen=2)
        self._cached = [layer for layer in plan.layers if isinstance(layer, CachedLayer)]
        for layer in self._recurrent:
            layer.states = layer.kernel.allocate(plan.max_num_seqs + plan.snapshots, device)

    def _make_drafter(self) -> Drafter:
        if predictor := self.plan.model.predictor:
            return Mtp(self.plan, predictor, self.inputs, self.replays, self.logits)
        return Ngram(self.plan.speculation.lookup) if self.plan.speculation else Drafter()

    @property
    def page_bytes(self) -> int:
        return max(sum(int(layer.kernel.layout.page_bytes) for layer in self._cached), 1)  # some models cache nothing

    def allocate(self, pages: int) -> None:
        for layer in self._cached:
            layer.cache = layer.kernel.layout.allocate(pages, self.device)

    def launch(self, step: Step) -> InFlight:
        return self.sample(self.forward(step))

    def sample(self, forward: Forward, masks: Masks | None = None) -> InFlight:
        """Must come before the next `forward`, which overwrites the logits and the inputs."""
        results, scores, done = [], forward.scores, None
        if len(forward.logits) and self.plan.parallel.last_stage:
            results = self._sampler.sample(forward.logits, forward.draw, forward.inputs, masks)
        if self.device.type == "cuda":
            results = [result.to("cpu", non_blocking=True) for result in results]
            scores = [[field.to("cpu", non_blocking=True) for field in report] for report in scores]
            done = torch.cuda.Event()
            done.record()
            self._unfinished.append(done)
        if forward.stream is not None:
            if following := forward.step.next_tokens:
                sent = upload([*following, *following.values()], self.device).view(2, -1)
                self.inputs.last_tokens.index_put_((sent[0],), sent[1])
            self.drafter.observe(forward.inputs, forward.stream)
        return InFlight(forward.step, forward.draw, results, scores, done)

    def forward(self, step: Step, *, whole: bool = False) -> Forward:
        """With `whole`, every token goes through all of the model, whether or not anything reads the result."""
        if len(self._unfinished) == self._unfinished.maxlen:
            self._unfinished[0].synchronize()  # its staging buffer is the one that this step takes
        for admission in step.admissions:
            self._sampler.admit(admission)
            if admission.snapshot is not None:
                self._copy_state(admission.snapshot, admission.req_index)
        sampling = [row for row in step.rows if row.samples]
        draw = self._sampler.prepare(step, sampling)
        size = self._graph_size(step) if len(sampling) == len(step.rows) else None
        inputs = self.inputs.build(step, size, draw.sections)
        model, parallel = self.plan.model, self.plan.parallel
        logits = self.logits[: len(sampling) * (1 + inputs.batch.drafts)]
        if inputs.settling:
            for layer in self._recurrent:
                layer.settle(inputs.settling)
        drafted = self._draft(step, inputs) if step.drafts else None
        if parallel.collectives and not parallel.first_stage:
            parallel.collectives.receive(self._received[: len(inputs.batch.slot_mapping)])
        scores = []
        if size:
            stream = self._replay(inputs)
        elif whole or step.prompt_logprobs or step.drafts or self._hands_on:
            stream = self._run_blocks(inputs)
            if step.prompt_logprobs and parallel.last_stage:
                scores = self._score(step, stream)
            if sampling and parallel.last_stage:
                model.head.logits(stream if step.drafts else stream.index_select(0, inputs.sampled_at), logits)
        else:
            stream = model.run_for_tokens(self._first_stream(inputs), inputs.batch, inputs.sampled_at)
            if sampling:
                model.head.logits(stream, logits)
        if parallel.collectives and not parallel.last_stage:
            parallel.collectives.send(stream)
        for save in step.snapshots:
            self._copy_state(save.req_index, save.slot)
        return Forward(step, draw, inputs, logits, scores, stream if self.drafter.reads_stream else None, drafted)

    def _draft(self, step: Step, inputs: Inputs) -> tuple[Tensor, torch.cuda.Event | None] | None:
        """Grammars need the drafts on the host."""
        self.drafter.propose(inputs, partial(self._sampler.pick_draft, inputs))
        if not step.guided:
            return None
        tokens, copied = inputs.tokens.view(len(inputs.batch.req_indices), -1).to("cpu", non_blocking=True), None
        if self.device.type == "cuda":
            copied = torch.cuda.Event()
            copied.record()
        return tokens, copied

    def _score(self, step: Step, stream: Tensor) -> list[logprobs.Report]:
        starts = accumulate((row.length for row in step.rows), initial=0)
        offsets = {row.req_index: start - row.position for row, start in zip(step.rows, starts, strict=False)}
        return [
            logprobs.score_prompt(
                self.plan.model.head,
                stream.narrow(0, offsets[score.req_index] + score.position, len(score.targets)),
                score,
                self.logits,
            )
            for score in step.prompt_logprobs
        ]

    def rehearse(self, step: Step, size: int) -> list[Tensor]:
        """Runs all of a step that graphs of this size hold, and nothing else. Returns copies of what that gave."""
        inputs, results = self.inputs.build(step, size), []
        if step.drafts:
            self.drafter.propose(inputs, lambda logits, _: results.append(logits.clone()))
        stream, lines = self._replay(inputs), len(step.rows) * (1 + inputs.batch.drafts)
        results.append((self.logits if self.plan.parallel.last_stage else stream)[:lines].clone())
        if self.drafter.reads_stream:
            self.drafter.observe(inputs, stream)
        return results

    def _replay(self, inputs: Inputs) -> Tensor:
        """Returns the stream, if anything after this stage's model wants it."""
        self.replays.run(inputs.graph("model"), partial(self._decode, inputs))
        return self._handed_on[: len(inputs.batch.slot_mapping)]

    def _decode(self, inputs: Inputs) -> None:
        stream = self._run_blocks(inputs)
        if self.plan.parallel.last_stage:
            self.plan.model.head.logits(stream, self.logits[: len(stream)])
        if self._hands_on:
            self._handed_on[: len(stream)].copy_(stream)

    def _first_stream(self, inputs: Inputs) -> Tensor:
        if self.plan.parallel.first_stage:
            return self.plan.model.embedding(self.inputs.tokens(inputs))
        return self._received[: len(inputs.batch.slot_mapping)].clone()

    def _run_blocks(self, inputs: Inputs) -> Tensor:
        stream = self._first_stream(inputs)
        self.plan.model(stream, inputs.batch)
        return stream

    def _copy_state(self, source: int, destination: int) -> None:
        for layer in self._recurrent:
            layer.states[destination] = layer.states[source]

    def _graph_size(self, step: Step) -> int | None:
        sizes = self.graph_sizes.get(self.plan.drafts if step.drafts else 0, [])
        index = bisect_left(sizes, len(step.rows))
        return sizes[index] if index < len(sizes) and step.rows[-1].length == 1 else None
