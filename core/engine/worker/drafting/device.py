"""Runs a drafter that works on the device: its passes before a verify step, and its observation after every step."""

from functools import partial

import torch
from torch import Tensor

from engine.planner.drafter import PlannedDrafter, blaming
from engine.spec.drafter import DraftPass, Observation
from engine.worker.inputs import InputBuilder, Inputs
from engine.worker.replays import Replays, graph_key
from engine.worker.sampler import Sampler


class DeviceDrafting:
    """Each pass has a graph of its own, since a step needs only as many as its longest draft."""

    def __init__(
        self, planned: PlannedDrafter, builder: InputBuilder, sampler: Sampler, replays: Replays, logits: Tensor
    ) -> None:
        self._drafter = planned.drafter
        self._label = planned.label
        self._builder = builder
        self._sampler = sampler
        self._replays = replays
        self._logits = logits
        with blaming(self._label):
            self._drafter.allocate(len(builder.last_tokens), logits.device)

    def propose(self, inputs: Inputs, index: int) -> Tensor:
        """Writes one draft token for each row into `inputs.token_ids`. Returns the logits that it came from."""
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

    def observe(self, inputs: Inputs, hidden_states: Tensor) -> None:
        self._replays.run(graph_key("observe", inputs.bucket), partial(self._observe, inputs, hidden_states))

    def _observe(self, inputs: Inputs, hidden_states: Tensor) -> None:
        batch = inputs.make_batch()
        state_indices = inputs.buffers["state_indices"]
        if inputs.drafts:
            last_indices = batch.cu_seqlens_q[:-1] + self._builder.accepted.index_select(0, state_indices)
            next_token_ids = inputs.token_ids.roll(-1)
            next_token_ids.scatter_(0, last_indices, self._builder.last_tokens.index_select(0, state_indices))
        else:
            last_indices = inputs.buffers["last_indices"]
            next_token_ids = self._builder.token_table.index_select(0, inputs.buffers["next_token_indices"])
        step = Observation(batch, hidden_states, inputs.token_ids, next_token_ids, last_indices, state_indices)
        with blaming(self._label):
            self._drafter.observe(step)
