"""Turns a step into the tensors that the model reads, and keeps what the device knows about each seat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.ops.batch import Batch, Span
from engine.planning.plan import Plan
from engine.runner.staging import Integers, Staging, upload
from engine.scheduling.step import Step

_INTEGERS_PER_ROW, _INTEGERS_PER_TOKEN, _INTEGERS_FIXED = 32, 3, 128  # bounds on what a step uploads


@dataclass(frozen=True, slots=True)
class Inputs:
    batch: Batch
    prefill_tokens: Tensor
    sampled_at: Tensor
    """The index of the last token of each row that samples."""
    extras: list[Tensor]


class InputBuilder:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._page_size, self._device = plan.page_size, device
        self._columns = -(-plan.max_length // plan.page_size)
        self._host_table = np.zeros((plan.seats, self._columns), np.int32)
        # One tensor, so that one scatter brings both parts up to date.
        self._state = torch.zeros(self._host_table.size + plan.seats, dtype=torch.int32, device=device)
        self._page_table = self._state[: self._host_table.size].view(plan.seats, -1)
        self.last_tokens = self._state[self._host_table.size :]
        """By seat: the input of its next one-token row."""
        capacity = _INTEGERS_PER_ROW * plan.seats + _INTEGERS_PER_TOKEN * plan.token_budget + _INTEGERS_FIXED
        self._staging = Staging(capacity, device)

    def build(self, step: Step, padding: int = 0, extras: Sequence[Integers] = ()) -> Inputs:
        """`extras` travel in the same copy."""
        places, values = self._grant_pages(step)
        prefill: list[int] = []
        for row in step.rows:
            if row.tokens and len(row.tokens) > 1:
                prefill += row.tokens
            elif row.tokens:
                places.append(self._host_table.size + row.seat)
                values += row.tokens
        spans = tuple(Span(row.seat, row.position, row.length) for row in step.rows)
        seats, firsts, lengths = np.array([*spans, *[(0, -1, 1)] * padding], np.int32).T
        starts = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
        pages = self._host_table[np.repeat(seats, lengths), positions // self._page_size]
        slots = np.where(positions < 0, -1, pages * self._page_size + positions % self._page_size)
        decodes = int((lengths == 1).sum())
        context = [min(int(firsts[:decodes].sum()) + decodes, 2**31 - 1)]
        sampled_at = starts[1:][[index for index, row in enumerate(step.rows) if row.samples]] - 1

        # The first five are what a graph reads, so nothing of a changing size may come before them.
        sent = self._staging.upload(
            [positions, slots, seats, starts, context, prefill, sampled_at, places, values, *extras]
        )
        if places:
            self._state.index_put_((sent[7],), sent[8])
        batch = Batch(sent[0], sent[1], sent[2], sent[3], self._page_table, sent[4], decodes, spans)
        return Inputs(batch, sent[5], sent[6], sent[9:])

    def _grant_pages(self, step: Step) -> tuple[list[int], list[int]]:
        places, values = [], []
        for seat, first, pages in step.grants:
            self._host_table[seat, first : first + len(pages)] = pages
            if len(pages) == 1:
                places.append(seat * self._columns + first)
                values += pages
            else:
                self._page_table[seat, first : first + len(pages)] = upload(pages, self._device)
        return places, values

    def tokens(self, inputs: Inputs) -> Tensor:
        batch = inputs.batch
        if not batch.decodes:
            return inputs.prefill_tokens
        decode = self.last_tokens.index_select(0, batch.seats[: batch.decodes])
        return torch.cat([decode, inputs.prefill_tokens]) if len(inputs.prefill_tokens) else decode
