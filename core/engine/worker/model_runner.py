"""Runs steps on the device without waiting for them."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import Masks, Sampled, Step
from engine.spec.batch import Batch
from engine.spec.cache_group import STATE, CacheGroup
from engine.worker import logprobs
from engine.worker.adapters import Adapters
from engine.worker.buckets import MAX_PREFILL_TOKENS, Bucket, Buckets
from engine.worker.distributed.sampled_rows import SampledRows
from engine.worker.drafting.device import DeviceDrafting
from engine.worker.host_cache import HostCache
from engine.worker.image_encoder import ImageEncoder
from engine.worker.input_builder import InputBuilder
from engine.worker.inputs import Inputs
from engine.worker.pipeline import receive_from_previous_stage, send_to_next_stage
from engine.worker.pooling import NoSampler, read_vectors
from engine.worker.replays import GraphKey, Replays, graph_key
from engine.worker.sampler import Sampler, SamplerOutput, SamplingMetadata


class _HostCopy(NamedTuple):
    tensor: Tensor
    done: torch.cuda.Event | None


@dataclass(frozen=True, slots=True)
class Forward:
    """A step whose model has been launched, and whose sampling has not been finished."""

    step: Step
    sampling: SamplingMetadata
    inputs: Inputs
    hidden_states: Tensor
    prompt_logprobs: list[logprobs.Report]
    token_ids: _HostCopy | None
    """For the grammars of a step with drafts."""

    @property
    def logits_per_row(self) -> int:
        return 1 + self.inputs.drafts

    @property
    def num_logits(self) -> int:
        """The step's rows of logits, padding included."""
        return self.inputs.bucket.logits if self.inputs.bucket else self.sampling.num_logits

    def drafts(self) -> list[list[int]]:
        """The draft tokens of each row that samples, under a grammar. This waits for the drafter, not the model."""
        if not self.token_ids:
            return []
        if self.token_ids.done:
            self.token_ids.done.synchronize()
        sizes = [draft.size for row, draft in zip(self.step.rows, self.step.drafts, strict=True) if row.samples]
        return [tokens[1 : 1 + size] for tokens, size in zip(self.token_ids.tensor.tolist(), sizes, strict=False)]


@dataclass(frozen=True, slots=True)
class InFlight:
    """A step that has been launched. Its tensors are on the host once `done` has passed."""

    step: Step
    sampling: SamplingMetadata
    output: SamplerOutput | None
    prompt_logprobs: list[logprobs.Report]
    done: torch.cuda.Event | None
    vectors: Tensor | None = None
    """A pooling model's, in place of `output`."""

    def wait(self) -> Sampled:
        if self.done:
            self.done.synchronize()
        if self.vectors is not None:
            return read_vectors(self.vectors)
        prompt_logprobs = [
            logprobs.read(report, [wanted.num_logprobs] * len(wanted.targets))
            for wanted, report in zip(self.step.prompt_logprobs, self.prompt_logprobs, strict=False)  # last stage only
        ]
        if not self.output:
            return Sampled([], {}, prompt_logprobs)
        tokens, accepted, report = self.output
        wanted = self.sampling.logprobs
        reported = dict(zip(wanted, logprobs.read(report, wanted.values()), strict=True)) if report else {}
        return Sampled(tokens.tolist(), reported, prompt_logprobs, [] if accepted is None else accepted.tolist())


class ModelRunner:
    """One rank's model, caches, sampler and graphs.

    A step that fits one of `buckets` is padded to it, and replayed if that has graphs. Any other is launched eagerly.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self.buckets = Buckets(drafts=plan.drafts)
        self.replays = Replays()
        self.builder = InputBuilder(plan, device)
        self.sampler = NoSampler() if plan.pooling else Sampler(plan, self.builder, device)
        self.logits = torch.empty(plan.max_logits, plan.logits_size, dtype=torch.float32, device=device)
        self.adapters = Adapters(plan, device)
        self.drafting = None
        if plan.speculation and plan.speculation.drafter.on_device:
            self.drafting = DeviceDrafting(
                plan, plan.speculation, self.builder, self.sampler, self.replays, self.logits
            )
        self.host_cache: HostCache | None = None
        self.encoder = None
        if plan.vision and plan.vision.tower:
            self.encoder = ImageEncoder(plan, plan.vision, plan.vision.tower, device)
        # Whether the next stage or the drafter needs every token's hidden state.
        self._keeps_hidden_states = bool(self.drafting) or not plan.parallel.last_stage
        self._spread_layers = plan.spread_layers
        # Graphs need their input from the stage before, and their output, at fixed addresses.
        self._received = self._hidden_buffer(0 if plan.parallel.first_stage else plan.token_budget, for_head=False)
        most_tokens = max(plan.max_logits, min(plan.token_budget, MAX_PREFILL_TOKENS))
        for_head = plan.parallel.last_stage and not plan.model.returns_streams and not plan.pooling
        self._hidden_states = self._hidden_buffer(most_tokens, for_head=for_head)
        self._unfinished: deque[torch.cuda.Event] = deque(maxlen=2)
        self._stateful: list[Any] = [layer for layer in plan.layers if layer.cache_group == STATE]
        for layer in self._stateful:
            layer.allocate_cache(plan.max_num_seqs + plan.snapshots, device)

    def _hidden_buffer(self, tokens: int, *, for_head: bool) -> Tensor:
        model = self.plan.model
        width = model.embedding.hidden_size * (1 if for_head else model.streams)
        dtype = model.head.spec.input_dtype if for_head else model.embedding.dtype
        return torch.ones(tokens, width, dtype=dtype, device=self.device)

    def allocate(self, blocks: Mapping[CacheGroup, int]) -> None:
        """Allocates the paged caches. `blocks` is in the order in which the scheduler numbers the groups."""
        self.builder.block_tables.number_groups(group for group in blocks if group.paged)
        for layer in self.plan.layers:
            if layer.cache_group and layer.cache_group.paged:
                layer.allocate_cache(blocks[layer.cache_group], self.device)

    def forget_graphs(self) -> None:
        """Goes back to how it was before capture. No request may be running."""
        self.replays.clear()
        self.buckets = Buckets(drafts=self.plan.drafts)
        for declared in self.builder.declared:  # the made-up steps of a capture admit no requests
            for req_index in range(self.plan.max_num_seqs):
                declared.admit(req_index, [])

    def release_scratch(self) -> list[Tensor]:
        """Its large buffers, which may be zeroed once no request is running and the prefix cache is empty."""
        scratch = [self.logits, self.sampler.seen, self._received, self._hidden_states]
        if self.encoder:
            scratch.append(self.encoder.cache)
        return scratch + (self.host_cache.release_staging() if self.host_cache else [])

    def launch(self, step: Step) -> InFlight:
        return self.sample(self.forward(step))

    def forward(self, step: Step, *, whole: bool = False) -> Forward:
        """Launches a step up to its logits. With `whole`, no token skips the layers whose result nothing reads."""
        self._wait_for_staging()
        if self.host_cache:
            self.host_cache.run(step)
        for admission in step.admissions:
            self.sampler.admit(admission)
            if admission.snapshot is not None:
                self._copy_state(admission.snapshot, admission.req_index)
        if self.adapters:
            self.adapters.admit(step.admissions)
        if step.encodes and self.encoder:
            self.encoder.encode(step.encodes)
        if step.verifies_in_prefill and self.drafting:
            self._draft_for_prefill(step.drafted_rows())
        bucket = self.buckets.for_step(step)
        sampling = self.sampler.prepare(step, bucket)
        inputs = self.builder.build(step, bucket)
        if settling := self.builder.make_settling_batch(step, inputs):
            for layer in self._stateful:
                layer.settle(settling)
        token_ids = None
        if step.drafts:
            if not step.verifies_in_prefill:
                self._draft(step, inputs)
            elif step.guided:
                inputs.look_up_tokens()  # the model's graph does so too late for the grammars
            if step.guided:
                token_ids = _HostCopy(self._to_host(inputs.verified_tokens()), self._record_event())

        parallel = self.plan.parallel
        if not parallel.first_stage:
            receive_from_previous_stage(parallel, self._received[: inputs.num_tokens])
        if bucket:
            hidden_states, prompt_logprobs = self._run_padded(step, inputs, bucket)
        else:
            hidden_states, prompt_logprobs = self._run_unpadded(step, inputs, sampling.num_logits, whole)
        if not parallel.last_stage:
            send_to_next_stage(parallel, hidden_states)
        for snapshot in step.snapshots:
            self._copy_state(snapshot.req_index, snapshot.slot)
        return Forward(step, sampling, inputs, hidden_states, prompt_logprobs, token_ids)

    def sample(self, forward: Forward, masks: Masks | None = None) -> InFlight:
        """Finishes a step. It must come before the next `forward`, which overwrites the logits and the inputs."""
        inputs, sampling = forward.inputs, forward.sampling
        output = vectors = None
        if self.plan.pooling:
            vectors = self._to_host(self.logits[: sampling.num_logits])
        elif sampling.num_logits and self.plan.parallel.last_stage:
            tokens, accepted, report = self.sampler.sample(self.logits[: forward.num_logits], sampling, inputs, masks)
            output = SamplerOutput(
                self._to_host(tokens),
                None if accepted is None else self._to_host(accepted),
                None if report is None else [self._to_host(field) for field in report],
            )
        prompt_logprobs: list[logprobs.Report] = [list(map(self._to_host, each)) for each in forward.prompt_logprobs]
        if done := self._record_event():
            self._unfinished.append(done)
        if self.drafting:
            self.drafting.observe(inputs, forward.hidden_states)
        return InFlight(forward.step, sampling, output, prompt_logprobs, done, vectors)

    def serve_other_replicas(self, padded_tokens: int) -> None:
        """Takes part in a step of the other replicas, with only the experts that they need."""
        no_tokens = self.builder.token_ids[:0]
        self.plan.parallel.replicas.begin_step(no_tokens, no_tokens, padded_tokens)
        for layer in self._spread_layers:
            layer.serve_other_replicas(self.device)

    def run_graphed_parts(self, step: Step, bucket: Bucket) -> list[Tensor]:
        """Runs what a bucket's graphs hold, without the other pipeline stages. Returns copies of the real results."""
        self._wait_for_staging()
        sampling = self.sampler.prepare(step, bucket)
        inputs = self.builder.build(step, bucket)
        if copied := self._record_event():
            self._unfinished.append(copied)
        results = []
        if inputs.is_verify_batch:
            inputs.look_up_tokens()
            if self.drafting:
                for index in range(inputs.drafts):
                    results.append(self.drafting.propose(inputs, index)[: len(step.rows)].clone())
                    inputs.look_up_tokens()  # a close draw must not change what is compared
        hidden_states, _ = self._run_padded(step, inputs, bucket)
        if self.plan.parallel.last_stage:
            own = SampledRows(self.plan.parallel, bucket.logits).own
            logits = torch.zeros_like(self.logits[: sampling.num_logits])
            logits[own] = self.logits[: sampling.num_logits][own]
            results.append(logits)
            if self.sampler.in_graphs:
                results.append(logits.gather(1, self.sampler.tokens[: len(logits), None].clamp(min=0).long()))
        else:
            tokens = len(step.rows) * (1 + inputs.drafts) if inputs.is_verify_batch else sum(step.row_lengths())
            results.append(hidden_states[:tokens].clone())
        if self.drafting:
            self.drafting.observe(inputs, hidden_states)
        return results

    def _draft(self, step: Step, inputs: Inputs) -> None:
        """Fills in the tokens of a verify batch."""
        inputs.look_up_tokens()
        if self.drafting:
            for index in range(step.drafts[0].size):
                self.drafting.propose(inputs, index)

    def _draft_for_prefill(self, drafted_rows: Step) -> None:
        """Runs the drafter on inputs of its own, so that it replays the graphs of a verify step."""
        bucket = self.buckets.for_step(drafted_rows)
        self.sampler.prepare(drafted_rows, bucket)
        inputs = self.builder.build(drafted_rows, bucket)
        self._draft(drafted_rows, inputs)
        self.builder.drafted[: inputs.num_tokens].copy_(inputs.token_ids)

    def _wait_for_staging(self) -> None:
        """Waits for the step before the last, whose pinned staging buffer this step reuses."""
        if len(self._unfinished) == self._unfinished.maxlen:
            self._unfinished[0].synchronize()

    def _run_padded(self, step: Step, inputs: Inputs, bucket: Bucket) -> tuple[Tensor, list[logprobs.Report]]:
        self.replays.run(graph_key("model", bucket), partial(self._model_part, inputs, bucket))
        hidden_states = self._hidden_states[: bucket.tokens]
        if bucket.phase != "prefill" or not self.plan.parallel.last_stage:
            return hidden_states, []
        prompt_logprobs = self._prompt_logprobs(step, hidden_states)
        if bucket.logits:
            key = GraphKey("verifying head" if bucket.verifies_in_prefill else "head", "prefill", bucket.logits)
            self.replays.run(key, partial(self._head_part, inputs))
        return hidden_states, prompt_logprobs

    def _model_part(self, inputs: Inputs, bucket: Bucket) -> None:
        hidden_states = self.plan.model.run(*self._embed(inputs))
        if self._keeps_hidden_states or bucket.phase == "prefill":
            self._hidden_states[: bucket.tokens].copy_(hidden_states)
        if self.plan.parallel.last_stage and bucket.phase != "prefill":
            self._logits_and_draw(hidden_states, inputs)

    def _head_part(self, inputs: Inputs) -> None:
        self._logits_and_draw(self._hidden_states.index_select(0, inputs.buffers["logits_indices"]), inputs)

    def _logits_and_draw(self, hidden_states: Tensor, inputs: Inputs) -> None:
        logits = self._logits_to_sample(hidden_states)
        if self.sampler.in_graphs:
            self.sampler.draw(logits, inputs)

    def _logits_to_sample(self, hidden_states: Tensor) -> Tensor:
        logits = self.logits[: len(hidden_states)]
        with SampledRows(self.plan.parallel, len(logits)).filling_own_logits():
            self.plan.model.logits(hidden_states, logits)
        return logits

    def _run_unpadded(
        self, step: Step, inputs: Inputs, num_logits: int, whole: bool
    ) -> tuple[Tensor, list[logprobs.Report]]:
        model = self.plan.model
        hidden_states, batch = self._embed(inputs, step.padded_tokens)
        prompt_logprobs = []
        whole |= bool(self.adapters)  # their layers run on all of a step's tokens
        # Other replicas need all of this one's experts, whichever of its own tokens sample.
        if whole or self._spread_layers or step.prompt_logprobs or step.drafts or self._keeps_hidden_states:
            hidden_states = model.run(hidden_states, batch)
            if not self.plan.parallel.last_stage:
                return hidden_states, []
            prompt_logprobs = self._prompt_logprobs(step, hidden_states)
            sampled = hidden_states
            if not inputs.is_verify_batch:
                sampled = hidden_states.index_select(0, inputs.buffers["logits_indices"])
        else:
            sampled = model.run_for_tokens(hidden_states, batch, inputs.buffers["logits_indices"])
        if num_logits:
            self._logits_to_sample(sampled)
        return hidden_states, prompt_logprobs

    def _embed(self, inputs: Inputs, padded_tokens: int = 0) -> tuple[Tensor, Batch]:
        """The hidden states that this stage starts from, and their batch."""
        if not inputs.is_verify_batch:  # that has them already, with its draft tokens
            inputs.look_up_tokens()
        features = None
        if self.encoder and "image_slots" in inputs.buffers:
            features = self.encoder.features(inputs.buffers["image_slots"])
        batch = inputs.make_batch(features)
        if self.adapters:
            self.adapters.bind(batch)
        if self._spread_layers:
            padded_tokens = padded_tokens or inputs.num_tokens
            self.plan.parallel.replicas.begin_step(batch.positions, inputs.token_ids, padded_tokens)
        if not self.plan.parallel.first_stage:
            return self._received[: inputs.num_tokens].clone(), batch
        hidden_states = self.plan.model.embedding(inputs.token_ids)
        if features is not None:
            hidden_states = torch.where(inputs.buffers["image_slots"][:, None] > 0, features[:, 0], hidden_states)
        return hidden_states, batch

    def _prompt_logprobs(self, step: Step, hidden_states: Tensor) -> list[logprobs.Report]:
        if not step.prompt_logprobs:
            return []
        offsets = step.token_offsets()
        reports = []
        for wanted in step.prompt_logprobs:
            own = hidden_states.narrow(0, offsets[wanted.req_index] + wanted.position, len(wanted.targets))
            reports.append(logprobs.report_prompt(self.plan.model, own, wanted, self.logits))
        return reports

    def _copy_state(self, source: int, destination: int) -> None:
        for layer in self._stateful:
            layer.copy_state(source, destination)

    def _to_host(self, tensor: Tensor) -> Tensor:
        """Starts a copy, which the next step cannot overwrite."""
        return tensor if tensor.is_meta else tensor.to("cpu", non_blocking=True, copy=True)

    def _record_event(self) -> torch.cuda.Event | None:
        if self.device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record()
        return event
