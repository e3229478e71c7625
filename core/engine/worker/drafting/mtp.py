"""Drafts with a checkpoint's multi-token-prediction layer.

The layer's cache entry at position i is made from the model's state at i and the token at i + 1. Every step writes
the entries of its tokens, which takes only the layer's attention half. A draft then takes one pass through all of it.
"""

from functools import partial

import torch
from torch import Tensor

from engine.model.layers.mtp import Predictor
from engine.planner.plan import Plan
from engine.spec.batch import Batch, Span
from engine.worker.drafting.base import Drafter, Pick
from engine.worker.inputs import InputBuilder, Inputs
from engine.worker.replays import Replays


class Mtp(Drafter):
    reads_stream = True

    def __init__(self, plan: Plan, predictor: Predictor, seats: InputBuilder, replays: Replays, logits: Tensor) -> None:
        self._predictor, self._seats, self._replays, self._logits = predictor, seats, replays, logits
        self._page_size, self._spare = plan.page_size, plan.max_num_seqs
        self._states = logits.new_zeros(plan.max_num_seqs + 1, plan.model.embedding.hidden_size)
        """By seat, the state that its next pass starts from. Padding rows share the spare one."""

    def observe(self, inputs: Inputs, stream: Tensor) -> None:
        self._replays.run(inputs.graph("observe"), partial(self._observe, inputs, stream))

    def _observe(self, inputs: Inputs, stream: Tensor) -> None:
        batch, seats = inputs.batch, self._seats
        lasts = (
            batch.cu_seqlens_q[:-1] + seats.accepted.index_select(0, batch.req_indices)
            if batch.drafts
            else batch.cu_seqlens_q[1:] - 1
        )
        following = seats.tokens(inputs).roll(-1)
        following.index_put_((lasts,), seats.last_tokens.index_select(0, batch.req_indices))
        states = self._predictor.model_state(stream)
        self._predictor.remember(states, following, batch)
        owners = torch.where(batch.positions.index_select(0, lasts) < 0, self._spare, batch.req_indices)
        self._states.index_put_((owners,), states.index_select(0, lasts))

    def propose(self, inputs: Inputs, pick: Pick) -> None:
        spans = inputs.batch.spans
        for draft in range(spans[0].tokens - 1):
            self._replays.run(inputs.graph(f"draft {draft}"), partial(self._predict, inputs, draft))
            pick(self._logits[: len(spans)], draft)

    def _predict(self, inputs: Inputs, draft: int) -> None:
        """The pass for the draft at position i runs at i - 2. Rows that want fewer drafts are its padding."""
        batch, rows, size = inputs.batch, len(inputs.batch.req_indices), self._page_size
        positions = (batch.positions.view(rows, -1)[:, draft + 1] - 2).clamp(min=-1)
        padding, places = positions < 0, positions.clamp(min=0)
        slots = torch.where(padding, -1, batch.block_table[batch.req_indices, places // size] * size + places % size)
        spans = tuple(
            Span(req_index, first + draft - 1, 1) for req_index, first, count in batch.spans if count > draft + 1
        )
        starts = torch.arange(rows + 1, dtype=torch.int32, device=slots.device)
        own = Batch(positions, slots, batch.req_indices, starts, batch.block_table, batch.decode_context, rows, spans)
        owners, tokens = torch.where(padding, self._spare, batch.req_indices), inputs.tokens.view(rows, -1)[:, draft]
        states = self._predictor.predict(self._states.index_select(0, owners), tokens, own, self._logits[:rows])
        self._states.index_put_((owners,), states)
