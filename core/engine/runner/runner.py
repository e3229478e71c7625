"""Runs steps on the device without waiting for them."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from engine.layers.cached import CachedLayer
from engine.layers.delta import GatedDeltaNet
from engine.ops.sampling import SamplingKernel
from engine.planning.plan import Plan
from engine.runner import logprobs
from engine.runner.inputs import InputBuilder, Inputs
from engine.runner.sampler import Draw, Sampler
from engine.scheduling.step import Masks, Sampled, Step


@dataclass(frozen=True, slots=True)
class Forward:
    """A step whose model has been launched, but not yet its sampling."""

    step: Step
    draw: Draw
    inputs: Inputs
    logits: Tensor
    scores: list[logprobs.Report]


@dataclass(frozen=True, slots=True)
class InFlight:
    step: Step
    draw: Draw
    results: list[Tensor]
    scores: list[logprobs.Report]
    done: torch.cuda.Event | None

    def wait(self) -> Sampled:
        if self.done:
            self.done.synchronize()
        tokens, wanted = (self.results[0].tolist(), self.draw.logprobs) if self.results else ([], {})
        reported = dict(zip(wanted, logprobs.read(self.results[1:], wanted.values()), strict=True)) if wanted else {}
        scores = [
            logprobs.read(report, [score.alternatives] * len(score.targets))
            for score, report in zip(self.step.scores, self.scores, strict=False)  # only the last stage has any
        ]
        return Sampled(tokens, reported, scores)


class Runner:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.inputs = InputBuilder(plan, device)
        self.logits = torch.empty(plan.seats, plan.sampling.vocab_size, dtype=torch.float32, device=device)
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        """By number of rows, in rising order."""
        self._sampler = Sampler(cast(SamplingKernel, plan.kernel(plan.sampling)), plan.seats, device, plan.parallel)
        # Between pipeline stages. Graphs need them at fixed addresses.
        embedding, parallel = plan.model.embedding, plan.parallel
        self._received, self._handed_on = (
            torch.ones(rows, embedding.hidden_size, dtype=embedding.dtype, device=device)
            for rows in (0 if parallel.first_stage else plan.token_budget, 0 if parallel.last_stage else plan.seats)
        )
        self._unfinished: deque[torch.cuda.Event] = deque(maxlen=2)
        self._cached = [layer for layer in plan.layers if isinstance(layer, CachedLayer)]
        self._recurrent = [layer for layer in plan.layers if isinstance(layer, GatedDeltaNet)]
        for layer in self._recurrent:
            layer.states = layer.kernel.allocate(plan.seats + plan.snapshots, device)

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
            extras, last_tokens = forward.inputs.extras, self.inputs.last_tokens
            results = self._sampler.sample(forward.logits, forward.draw, extras, last_tokens, masks)
        if self.device.type == "cuda":
            results = [result.to("cpu", non_blocking=True) for result in results]
            scores = [[field.to("cpu", non_blocking=True) for field in report] for report in scores]
            done = torch.cuda.Event()
            done.record()
            self._unfinished.append(done)
        return InFlight(forward.step, forward.draw, results, scores, done)

    def forward(self, step: Step) -> Forward:
        if len(self._unfinished) == self._unfinished.maxlen:
            self._unfinished[0].synchronize()  # its staging buffer is the one that this step takes
        for admission in step.admissions:
            self._sampler.admit(admission)
            if admission.saved_state is not None:
                self._copy_state(admission.saved_state, admission.seat)
        sampling = [row for row in step.rows if row.samples]
        draw = self._sampler.prepare(sampling)
        size = self._graph_size(step) if len(sampling) == len(step.rows) else None
        inputs = self.inputs.build(step, size - len(step.rows) if size else 0, draw.sections)
        model, parallel, logits = self.plan.model, self.plan.parallel, self.logits[: len(sampling)]
        if parallel.collectives and not parallel.first_stage:
            parallel.collectives.receive(self._received[: len(inputs.batch.slots)])
        scores = []
        if size:
            self.graphs[size].replay()
            stream = self._handed_on[:size]
        else:
            stream = self._run_blocks(inputs)
            if step.scores and parallel.last_stage:
                scores = self._score(step, stream)
            if sampling and parallel.last_stage:
                model.head.logits(stream.index_select(0, inputs.sampled_at), logits)
        if parallel.collectives and not parallel.last_stage:
            parallel.collectives.send_on(stream)
        for save in step.saves:
            self._copy_state(save.seat, save.slot)
        return Forward(step, draw, inputs, logits, scores)

    def _score(self, step: Step, stream: Tensor) -> list[logprobs.Report]:
        starts = accumulate((row.length for row in step.rows), initial=0)
        offsets = {row.seat: start - row.position for row, start in zip(step.rows, starts, strict=False)}
        return [
            logprobs.score_prompt(
                self.plan.model.head,
                stream.narrow(0, offsets[score.seat] + score.position, len(score.targets)),
                score,
                self.logits,
            )
            for score in step.scores
        ]

    def decode(self, inputs: Inputs) -> Tensor:
        """What a graph holds: from one-token rows to their logits, or to the stream for the next stage."""
        stream, rows = self._run_blocks(inputs), inputs.batch.decodes
        if self.plan.parallel.last_stage:
            return self.plan.model.head.logits(stream, self.logits[:rows])
        return self._handed_on[:rows].copy_(stream)

    def _run_blocks(self, inputs: Inputs) -> Tensor:
        model = self.plan.model
        if self.plan.parallel.first_stage:
            stream = model.embedding(self.inputs.tokens(inputs))
        else:
            stream = self._received[: len(inputs.batch.slots)].clone()
        model(stream, inputs.batch)
        return stream

    def _copy_state(self, source: int, destination: int) -> None:
        for layer in self._recurrent:
            layer.states[destination] = layer.states[source]

    def _graph_size(self, step: Step) -> int | None:
        sizes = list(self.graphs)
        index = bisect_left(sizes, len(step.rows))
        return sizes[index] if index < len(sizes) and step.rows[-1].length == 1 else None
