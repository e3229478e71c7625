"""Runs a drafter that works on the device: its passes before a verify step, and its observation after every step."""

from functools import partial

import torch
from torch import Tensor

from engine.model.layers.decoder import Decoder
from engine.planner.drafter import PlannedDrafter, blaming
from engine.planner.plan import Plan
from engine.spec.drafter import DraftPass, Observation
from engine.worker.input_builder import InputBuilder
from engine.worker.inputs import Inputs
from engine.worker.replays import Replays, graph_key
from engine.worker.sampler import Sampler


def _aux_buffer(plan: Plan, device: torch.device) -> Tensor:
    """Room for the hidden states that a drafter reads between the model's blocks, in the largest step."""
    layers = plan.speculation.drafter.aux_layers if plan.speculation else ()
    embedding = plan.model.embedding
    return torch.zeros(plan.token_budget, len(layers) * embedding.hidden_size, dtype=embedding.dtype, device=device)


def aux_bytes(plan: Plan) -> int:
    return _aux_buffer(plan, torch.device("meta")).nbytes


class DeviceDrafting:
    """Runs a drafter's passes. Each has a graph of its own, since a step needs only as many as its longest draft."""

    def __init__(
        self,
        plan: Plan,
        planned: PlannedDrafter,
        builder: InputBuilder,
        sampler: Sampler,
        replays: Replays,
        logits: Tensor,
    ) -> None:
        self._drafter = planned.drafter
        self._label = planned.label
        self._builder = builder
        self._sampler = sampler
        self._replays = replays
        self._logits = logits
        self._aux = _aux_buffer(plan, logits.device)
        if self._drafter.aux_layers and isinstance(plan.model, Decoder):
            plan.model.keep_hidden_states(self._drafter.aux_layers, self._aux)
        with blaming(self._label):
            self._drafter.allocate(len(builder.last_tokens), logits.device)

    def propose(self, inputs: Inputs, index: int) -> Tensor:
        """Writes one draft token for each row into `inputs.token_ids`. Returns the logits that it came from.

        A drafter that proposes a block writes them all at index 0.
        """
        if self._drafter.proposes_block:
            if index == 0:
                self._run_block(inputs)
            return self._logits[index : inputs.num_tokens : 1 + inputs.drafts]
        logits = self._logits[: inputs.num_tokens // (1 + inputs.drafts)]
        self._replays.run(graph_key(f"draft {index}", inputs.bucket), partial(self._propose, inputs, index, logits))
        if not self._sampler.in_graphs:
            self._sampler.draw_draft(logits, inputs, index)
        return logits

    def _propose(self, inputs: Inputs, index: int, logits: Tensor) -> None:
        token_ids = inputs.token_ids[index :: 1 + inputs.drafts].clone(memory_format=torch.contiguous_format)
        state_indices = inputs.buffers[f"draft {index}.state_indices"]
        draft = DraftPass(index, inputs.make_draft_batch(index), token_ids, state_indices)
        with blaming(self._label):
            self._drafter.propose(draft, logits)
        if self._sampler.in_graphs:
            self._sampler.draw_draft(logits, inputs, index)

    def _run_block(self, inputs: Inputs) -> None:
        logits = self._logits[: inputs.num_tokens]
        self._replays.run(graph_key("draft block", inputs.bucket), partial(self._propose_block, inputs, logits))
        if not self._sampler.in_graphs:
            self._sampler.draw_block(logits, inputs)

    def _propose_block(self, inputs: Inputs, logits: Tensor) -> None:
        token_ids = inputs.token_ids[:: 1 + inputs.drafts].clone(memory_format=torch.contiguous_format)
        with blaming(self._label):
            self._drafter.propose(DraftPass(0, inputs.make_batch(), token_ids, inputs.buffers["state_indices"]), logits)
        if self._sampler.in_graphs:
            self._sampler.draw_block(logits, inputs)

    def observe(self, inputs: Inputs, hidden_states: Tensor) -> None:
        self._replays.run(graph_key("observe", inputs.bucket), partial(self._observe, inputs, hidden_states))

    def _observe(self, inputs: Inputs, hidden_states: Tensor) -> None:
        batch = inputs.make_batch()
        state_indices = inputs.buffers["state_indices"]
        if inputs.is_verify_batch:
            last_indices = batch.cu_seqlens_q[:-1] + self._builder.accepted.index_select(0, state_indices)
            next_token_ids = inputs.token_ids.roll(-1)
            next_token_ids.scatter_(0, last_indices, self._builder.last_tokens.index_select(0, state_indices))
        else:
            last_indices = inputs.buffers["last_indices"]
            next_token_ids = self._builder.token_table.index_select(0, inputs.buffers["next_token_indices"])
            if "draft_sizes" in inputs.buffers:  # a row that rejected draft tokens ends before them
                accepted = self._builder.accepted.index_select(0, state_indices)
                following = next_token_ids.index_select(0, last_indices)
                last_indices = last_indices - (inputs.buffers["draft_sizes"] - accepted).clamp(min=0).int()
                next_token_ids.scatter_(0, last_indices.long(), following)
        aux = self._aux[: inputs.num_tokens]
        step = Observation(batch, hidden_states, inputs.token_ids, next_token_ids, last_indices, state_indices, aux)
        with blaming(self._label):
            self._drafter.observe(step)
