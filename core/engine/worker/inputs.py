"""Turns a step into the tensors that the model reads, and keeps what the device knows about each seat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import Step
from engine.spec.batch import Batch, Span
from engine.worker.replays import GraphKey
from engine.worker.staging import Choices, Section, Staging, upload

# Bounds on what a step uploads.
_INTEGERS_PER_LINE, _INTEGERS_PER_OUTCOME, _INTEGERS_PER_TOKEN, _INTEGERS_FIXED = 32, 10, 3, 256
Numbers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Inputs:
    batch: Batch
    tokens: Tensor
    """Of the rows that have several."""
    sampled_at: Tensor
    """The index of the last token of each row that samples."""
    extras: list[Tensor]
    graphed: bool
    settling: Batch | None = None
    """For recurrent states to take in accepted drafts, before a batch that does not verify."""

    def graph(self, part: str) -> GraphKey | None:
        return GraphKey(part, len(self.batch.req_indices), self.batch.drafts) if self.graphed else None


def shifts(step: Step, seats: Sequence[int], drafts: int) -> Numbers:
    """[outcomes, seats]: how far each seat's row moves on, for each number of drafts that the device may accept."""
    pending_drafts = np.array([step.pending_drafts.get(req_index, 0) for req_index in seats], np.int64)
    return np.minimum(np.arange(1 + drafts if step.pending_drafts else 1)[:, None], pending_drafts)


class InputBuilder:
    def __init__(self, plan: Plan, device: torch.device, *, recurrent: bool) -> None:
        self._page_size, self._device, self._drafts, self._recurrent = plan.page_size, device, plan.drafts, recurrent
        self._spans_are_read = not all(plan.kernel(spec).capturable for spec in plan.operations)
        self._columns = -(-plan.max_length // plan.page_size)
        self._host_table = np.zeros((plan.max_num_seqs, self._columns), np.int32)
        # One tensor, so that one scatter brings both parts up to date.
        self._state = torch.zeros(self._host_table.size + plan.max_num_seqs, dtype=torch.int32, device=device)
        self._page_table = self._state[: self._host_table.size].view(plan.max_num_seqs, -1)
        self.last_tokens = self._state[self._host_table.size :]
        """By seat: the input of its next one-token row."""
        self.accepted = torch.zeros(plan.max_num_seqs, dtype=torch.int64, device=device)
        """By seat: how many drafts were accepted when it last had any verified."""
        each = _INTEGERS_PER_LINE + (_INTEGERS_PER_OUTCOME * (plan.drafts + 3) if plan.drafts else 0)
        capacity = each * plan.lines + _INTEGERS_PER_TOKEN * plan.token_budget + _INTEGERS_FIXED
        self._staging = Staging(capacity, device, self.accepted)

    def build(self, step: Step, size: int | None = None, extras: Sequence[Section] = ()) -> Inputs:
        """`size` is that of the graph that will read them. `extras` travel in the same copy."""
        places, values = self._grant_pages(step)
        for row in step.rows:
            if row.tokens and len(row.tokens) == 1:
                places.append(self._host_table.size + row.req_index)
                values += row.tokens
        spans, padding = self._spans(step), size - len(step.rows) if size else 0
        sections, decodes = (self._verifying(step, padding), 0) if step.drafts else self._plain(step, spans, padding)
        unsettled = [*step.pending_drafts, *step.accepted] if self._recurrent and not step.drafts else []

        # A graph reads the first sections, so nothing of a changing size may come before them.
        sent = self._staging.upload([*sections, places, values, *extras, *self._settling(step, unsettled)])
        positions, slots, seats, starts, context, tokens, per_row = sent[:7]
        if places:
            self._state.index_put_((sent[7],), sent[8])
        if step.pending_drafts and self._spans_are_read:
            accepted = self.accepted.tolist()  # waits for the step in flight
            spans = tuple(Span(s, first + accepted[s] * (s in step.pending_drafts), count) for s, first, count in spans)
        where, settling = (self._page_table, context), None
        if step.drafts:
            tokens[:: 1 + self._drafts] = self.last_tokens.index_select(0, seats)
            batch = Batch(positions, slots, seats, starts, *where, 0, spans, self._drafts, per_row)
        else:
            batch = Batch(positions, slots, seats, starts, *where, decodes, spans)
        if unsettled:
            (nowhere, seats, starts, taken), empty = sent[-4:], tuple(Span(req_index, -1, 0) for req_index in unsettled)
            settling = Batch(nowhere, nowhere, seats, starts, *where, 0, empty, self._drafts, taken)
        return Inputs(batch, tokens, per_row, sent[9 : 9 + len(extras)], bool(size), settling)

    def _spans(self, step: Step) -> tuple[Span, ...]:
        if step.drafts:
            rows = zip(step.rows, step.drafts, strict=True)
            return tuple(Span(row.req_index, row.position, 1 + draft.size) for row, draft in rows)
        return tuple(Span(row.req_index, row.position, row.length) for row in step.rows)

    def _plain(self, step: Step, spans: Sequence[Span], padding: int) -> tuple[list[Section], int]:
        """Also returns the number of one-token rows."""
        prefill: list[int] = []
        for row in step.rows:
            if row.tokens and len(row.tokens) > 1:
                prefill += row.tokens
        seats, firsts, lengths = np.array([*spans, *[(0, -1, 1)] * padding], np.int32).T
        starts = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
        slots = self._slots(np.repeat(seats, lengths), positions)
        decodes = int((lengths == 1).sum())
        context = [min(int(firsts[:decodes].sum()) + decodes, 2**31 - 1)]
        sampled_at = starts[1:][[index for index, row in enumerate(step.rows) if row.samples]] - 1
        sections: list[Section] = [positions, slots, seats, starts, context, prefill, sampled_at]
        if step.pending_drafts:
            own = seats[: decodes - padding]
            moved = firsts[: len(own)] + shifts(step, own.tolist(), self._drafts)
            sections[:2] = Choices(positions, moved, own), Choices(slots, self._slots(own, moved), own)
        return sections, decodes

    def _verifying(self, step: Step, padding: int) -> list[Section]:
        """As `_plain`, but the last section is `Batch.accepted`."""
        width, real = 1 + self._drafts, [row.req_index for row in step.rows]
        seats, firsts, lengths = np.array([*self._spans(step), *[(0, -1, 0)] * padding], np.int64).T
        everyone, columns = [*real, *[-1] * padding], np.arange(width)
        moves = shifts(step, everyone, self._drafts)[..., None] + columns
        positions = np.where(columns < lengths[:, None], firsts[:, None] + moves, -1)
        guesses = np.zeros((len(seats), 2 * width), np.int64)
        for line, draft in zip(guesses, step.drafts, strict=False):
            line[1 : 1 + len(draft.tokens)] = draft.tokens
        tokens = np.where(positions < 0, 0, guesses[np.arange(len(seats))[:, None], moves])
        by_token = [
            Choices.among(values.reshape(len(values), -1), seats.repeat(width))
            for values in (positions, self._slots(seats[:, None], positions), tokens)
        ]
        context = [min(int((firsts + 1).sum()), 2**31 - 1)]
        starts, accepted = np.arange(len(seats) + 1) * width, Choices.among(self._accepted(step, everyone), seats)
        return [*by_token[:2], seats, starts, context, by_token[2], accepted]

    def _settling(self, step: Step, seats: list[int]) -> list[Section]:
        if not seats:
            return []
        starts = np.arange(len(seats) + 1) * (1 + self._drafts)
        return [[-1] * starts[-1], seats, starts, Choices.among(self._accepted(step, seats), seats)]

    def _accepted(self, step: Step, seats: list[int]) -> Numbers:
        return shifts(step, seats, self._drafts) + np.array(
            [step.accepted.get(req_index, 0) for req_index in seats], np.int64
        )

    def _slots(self, seats: Numbers, positions: Numbers) -> Numbers:
        pages = self._host_table[seats, positions // self._page_size]
        return np.where(positions < 0, -1, pages * self._page_size + positions % self._page_size)

    def _grant_pages(self, step: Step) -> tuple[list[int], list[int]]:
        places, values = [], []
        for req_index, _, first, pages in step.new_blocks:
            self._host_table[req_index, first : first + len(pages)] = pages
            if len(pages) == 1:
                places.append(req_index * self._columns + first)
                values += pages
            else:
                self._page_table[req_index, first : first + len(pages)] = upload(pages, self._device)
        return places, values

    def tokens(self, inputs: Inputs) -> Tensor:
        batch = inputs.batch
        if not batch.num_decodes:
            return inputs.tokens
        decode = self.last_tokens.index_select(0, batch.req_indices[: batch.num_decodes])
        return torch.cat([decode, inputs.tokens]) if len(inputs.tokens) else decode
