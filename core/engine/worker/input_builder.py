"""Turns a scheduled step into the tensors that the model reads."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.planner.plan import Plan
from engine.scheduler.step import Row, Step
from engine.spec.batch import Batch, Span
from engine.spec.cache_group import STATE
from engine.spec.step_inputs import StepInput
from engine.utils.console import last_line
from engine.utils.errors import EngineError
from engine.worker.block_tables import MAX_STAGED_BLOCKS, BlockTables
from engine.worker.buckets import Bucket
from engine.worker.inputs import Inputs
from engine.worker.staging import ALIGNMENT, NUMPY_DTYPES, Indices, Positions, Staging

# Bounds on the engine's own buffers, the sampler's included, in 32-bit words.
_WORDS_PER_TOKEN = 4
_WORDS_PER_ROW = 24
_NUM_BUFFERS = 32


def shifts(step: Step, req_indices: Sequence[int], drafts: int) -> Indices:
    """[outcomes, requests]: how far each request's row moves, for each number of pending drafts that is accepted."""
    pending = np.array([step.pending_drafts.get(req_index, 0) for req_index in req_indices], np.int64)
    outcomes = 1 + drafts if step.pending_drafts else 1
    return np.minimum(np.arange(outcomes)[:, None], pending)


class InputBuilder:
    """Builds each step's `Inputs`, and holds what the device remembers of each request between steps.

    Per-request tensors have a spare entry at `max_num_seqs`, which padding rows write to.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._drafts = plan.drafts
        self._spare = plan.max_num_seqs
        self._max_logits = plan.max_logits
        self._vocab_size = plan.vocab_size
        drafter = plan.speculation.drafter if plan.speculation else None
        self._drafts_on_device = bool(drafter and drafter.on_device)
        self._drafts_in_passes = bool(drafter and drafter.on_device and not drafter.proposes_block)
        self.lookahead = drafter.lookahead if drafter else 0
        self._has_states = any(layer.cache_group == STATE for layer in plan.layers)
        self._spans_are_read = not all(plan.kernel(layer.spec).capturable for layer in plan.layers if layer.spec)
        self.declared = _declared_inputs(plan)
        self.block_tables = BlockTables(plan, device)
        self.dcp_group = plan.parallel.dcp if plan.parallel.dcp.size > 1 else None
        self._drafted_start = self._vocab_size + self._spare + 1
        table_size = self._drafted_start + plan.verified_rows * (1 + plan.drafts)
        self.token_table = torch.arange(table_size, dtype=torch.int32, device=device)
        """Every token id, `last_tokens` and `drafted`. One gather gives a step's tokens, known to the host or not."""
        self.last_tokens = self.token_table[self._vocab_size : self._drafted_start].zero_()
        """By `req_index`: the token that was sampled last."""
        self.drafted = self.token_table[self._drafted_start :].zero_()
        """The tokens of `Step.drafted_rows`, once a drafter on the device has added its own."""
        self.accepted = torch.zeros(self._spare + 1, dtype=torch.int64, device=device)
        """By `req_index`: how many draft tokens were accepted when it last had any verified."""
        self.token_ids = torch.zeros(plan.token_budget, dtype=torch.int32, device=device)
        self.staging = Staging(self._staging_words(plan), self.accepted, 2 if self._drafts_on_device else 1)

    def _staging_words(self, plan: Plan) -> int:
        words = {"token": _WORDS_PER_TOKEN + len(self.block_tables.groups), "request": _WORDS_PER_ROW}
        for each in self.declared:
            words[each.per] += math.prod(each.shape) * each.dtype.itemsize // 4
        total = plan.token_budget * words["token"] + plan.max_logits * words["request"] + 3 * MAX_STAGED_BLOCKS
        if plan.drafts:  # the model's batch and the drafter's: a word for each outcome, its offset and its request
            total += 2 * (plan.drafts + 4) * plan.max_logits * sum(words.values())
        buffers = _NUM_BUFFERS + len(self.block_tables.groups) + len(self.declared)
        return total + (1 + plan.drafts) * buffers * ALIGNMENT

    def build(self, step: Step, bucket: Bucket | None) -> Inputs:
        """Sends the step's buffers, after any that are in `staging` already, padded to the bucket."""
        changed_blocks = self.block_tables.add(step.new_blocks)
        for admission in step.admissions:
            for each in self.declared:
                each.admit(admission.req_index, admission.images)
                each.admit_pair(admission.req_index, admission.second_segment)
        if step.drafts:
            rows = zip(step.rows, step.drafts, strict=True)
            spans = [(row.req_index, row.position, row.length + draft.size) for row, draft in rows]
        else:
            spans = [(row.req_index, row.position, row.length) for row in step.rows]
        if step.drafts and not step.verifies_in_prefill:
            num_tokens = self._stage_verify(step, spans, bucket)
            num_decodes = 0
        else:
            num_tokens, num_decodes = self._stage_plain(step, spans, bucket)
        # Graphs read the buffers above, so those whose sizes change from step to step come after them.
        self.block_tables.stage(changed_blocks, self.staging)
        self._stage_unsettled(step)
        buffers = self.staging.send()
        self.block_tables.update_device(buffers)
        # In a prefill that is not captured, any kernel may read the spans of the prefill rows.
        if step.pending_drafts and (self._spans_are_read or (step.verifies_in_prefill and not bucket)):
            accepted = self.accepted.tolist()  # waits for the step in flight
            spans = [
                (req_index, first + accepted[req_index] if req_index in step.pending_drafts else first, count)
                for req_index, first, count in spans
            ]
        drafts = self._drafts if step.drafts else 0
        return Inputs(buffers, bucket, num_tokens, num_decodes, drafts, step.verifies_in_prefill, spans, self)

    def _stage_plain(self, step: Step, spans: list[tuple[int, int, int]], bucket: Bucket | None) -> tuple[int, int]:
        """A decode or prefill batch. Returns its number of tokens, and `Batch.num_decodes`."""
        put = self.staging.put
        req_indices, firsts, lengths = np.array(spans, np.int64).T
        ends = lengths.cumsum()
        real_rows = len(spans)
        real_tokens = int(ends[-1])
        real_decodes = int((lengths == 1).sum())
        num_tokens = bucket.tokens if bucket else real_tokens
        num_rows = bucket.rows if bucket else real_rows

        samples = [row.samples for row in step.rows]
        if step.verifies_in_prefill:
            sampled = self._verified_indices(step, ends)[samples].ravel()
            token_indices = self._indices_with_drafts(step)
        else:
            sampled = (ends - 1)[samples]
            token_indices = list(chain.from_iterable(map(self._token_indices, step.rows)))
        # The head of a prefill has its own graphs, which need this at one address for every number of tokens.
        put("logits_indices", _padded(sampled, bucket.logits if bucket else len(sampled), 0), reserve=self._max_logits)
        put("token_indices", _padded(token_indices, num_tokens, 0))
        put("decode_context", [min(int(firsts[:real_decodes].sum()) + real_decodes, 2**31 - 1)])
        if bucket and bucket.phase == "decode":
            num_decodes = num_rows
            put("cu_seqlens_q", np.arange(num_rows + 1))
        else:
            num_decodes = 0 if bucket else real_decodes
            put("cu_seqlens_q", _padded(np.concatenate([[0], ends]), num_rows + 1, real_tokens))
            if bucket:
                put("counts", [real_decodes, real_rows, real_tokens])

        positions = np.arange(real_tokens) + (firsts + lengths - ends).repeat(lengths)
        owners = req_indices.repeat(lengths)
        moved_rows = moved_tokens = None
        if step.pending_drafts:
            movable = real_decodes + sum(draft.size > 0 for draft in step.drafts)
            moves = shifts(step, req_indices[:movable].tolist(), self._drafts)
            moved_rows = firsts[:movable] + moves
            moved_tokens = positions[: ends[movable - 1]] + moves.repeat(lengths[:movable], axis=1)
            if step.verifies_in_prefill and not self._drafts_on_device:
                real = np.arange(1 + self._drafts) < lengths[:movable, None]
                by_outcome = self._proposed_indices(step, moves)[:, real]
                self.staging.vary("token_indices", by_outcome, owners[: ends[movable - 1]])
        tokens = Positions(_padded(owners, num_tokens, 0), _padded(positions, num_tokens, -1), moved_tokens)
        rows = Positions(_padded(req_indices, num_rows, 0), _padded(firsts, num_rows, -1), moved_rows)
        put("req_indices", rows.req_indices)
        self._stage_batch("", tokens, rows)
        # A prefill graph is the same with and without pictures.
        if step.image_tokens or (self._plan.vision and bucket and bucket.phase == "prefill"):
            put("image_slots", _image_slots(step, num_tokens))

        if self._drafts_on_device:
            following = np.roll(token_indices, -1)
            following[ends - 1] = [
                step.next_tokens.get(row.req_index, self._vocab_size + row.req_index) for row in step.rows
            ]
            put("next_token_indices", _padded(following, num_tokens, 0))
            put("last_indices", _padded(ends - 1, num_rows, real_tokens - 1))
            put("state_indices", _padded(req_indices, num_rows, self._spare), torch.int64)
            if step.verifies_in_prefill or (
                bucket and bucket.phase == "prefill"
            ):  # its graph is the same with and without drafts
                put("draft_sizes", _padded([draft.size for draft in step.drafts], num_rows, 0))
        return num_tokens, num_decodes

    def _verified_indices(self, step: Step, ends: Indices) -> Indices:
        """[rows, 1 + drafts]: where a prefill has each row's last own token and its drafts. Padding repeats one."""
        sizes = np.array([draft.size for draft in step.drafts])[:, None]
        indices: Indices = ends[:, None] - 1 - sizes + np.minimum(np.arange(1 + self._drafts), sizes)
        return indices

    def _indices_with_drafts(self, step: Step) -> list[int]:
        """Where `token_table` has the tokens of a prefill with drafts, if no pending draft token is accepted."""
        indices = []
        drafted = self._drafted_start
        for row, (size, proposal) in zip(step.rows, step.drafts, strict=True):
            indices += self._token_indices(row)
            if size and self._drafts_on_device:
                indices += range(drafted + 1, drafted + 1 + size)
                drafted += 1 + self._drafts
            else:
                indices += (proposal + [0] * size)[:size]
        return indices

    def _proposed_indices(self, step: Step, moves: Indices) -> Indices:
        """[outcomes, rows, 1 + drafts]: where `token_table` has the first rows' own and proposed tokens.

        `moves` is from `shifts`. It may have padding rows.
        """
        width = 1 + self._drafts
        num_rows = moves.shape[1]
        proposed = np.zeros((num_rows, 2 * width), np.int64)
        for own, draft in zip(proposed, step.drafts, strict=False):
            own[1 : 1 + len(draft.tokens)] = draft.tokens
        indices: Indices = proposed[np.arange(num_rows)[:, None], moves[..., None] + np.arange(width)]
        rows = step.rows[:num_rows]
        indices[:, : len(rows), 0] = [self._token_indices(row)[0] for row in rows]
        return indices

    def _stage_verify(self, step: Step, spans: list[tuple[int, int, int]], bucket: Bucket | None) -> int:
        """A step whose rows all have room for the same number of draft tokens. Returns its number of tokens."""
        put = self.staging.put
        width = 1 + self._drafts
        padding = bucket.rows - len(spans) if bucket else 0
        req_indices, firsts, lengths = np.array([*spans, *[(0, -1, 0)] * padding], np.int64).T
        num_rows = len(req_indices)
        state_indices = np.where(lengths > 0, req_indices, self._spare)
        put("req_indices", req_indices)
        put("state_indices", state_indices, torch.int64)
        put("cu_seqlens_q", np.arange(num_rows + 1) * width)
        put("decode_context", [min(int((firsts + 1).sum()), 2**31 - 1)])
        self._stage_outcomes("accepted", self._accepted(step, state_indices.tolist()), req_indices)

        # The arrays from here on are [outcomes, rows, width].
        columns = np.arange(width)
        moves = shifts(step, state_indices.tolist(), self._drafts)
        positions = np.where(columns < lengths[:, None], (firsts + moves)[..., None] + columns, -1)
        token_indices = np.where(positions < 0, 0, self._proposed_indices(step, moves))
        owners = req_indices.repeat(width)
        self._stage_outcomes("token_indices", token_indices.reshape(len(moves), -1), owners)
        tokens = _by_outcome(owners, positions.reshape(len(moves), -1))
        self._stage_batch("", tokens, _by_outcome(req_indices, positions[..., 0]))

        if self._drafts_in_passes:
            put("draft.cu_seqlens_q", np.arange(num_rows + 1))
            for index in range(self._drafts):
                own = np.maximum(positions[..., index + 1] - 1 - self.lookahead, -1)
                rows = _by_outcome(req_indices, own)
                self._stage_batch(f"draft {index}.", rows, rows)
                put(f"draft {index}.state_indices", np.where(own[0] < 0, self._spare, req_indices), torch.int64)
        return num_rows * width

    def _stage_batch(self, prefix: str, tokens: Positions, rows: Positions) -> None:
        """The buffers of a batch that depend on positions."""
        put_at = self.staging.put_at
        put_at(f"{prefix}positions", lambda _, positions: positions, tokens)
        for index in range(len(self.block_tables.groups)):
            put_at(f"{prefix}slot_mapping {index}", partial(self.block_tables.slot_mapping, index), tokens)
        for each in self.declared:
            where = tokens if each.per == "token" else rows
            put_at(f"{prefix}input {each.name}", partial(_declared_values, each), where, each.dtype)

    def _stage_outcomes(self, name: str, by_outcome: Indices, req_indices: Indices) -> None:
        self.staging.put(name, by_outcome[0])
        if len(by_outcome) > 1:
            self.staging.vary(name, by_outcome, req_indices)

    def _unsettled(self, step: Step) -> list[int]:
        """The requests whose recurrent states have yet to take in accepted draft tokens. A verify step does that."""
        if step.drafts or not self._has_states:
            return []
        return [*step.pending_drafts, *step.accepted]

    def _stage_unsettled(self, step: Step) -> None:
        if req_indices := self._unsettled(step):
            cu_seqlens_q = np.arange(len(req_indices) + 1) * (1 + self._drafts)
            self.staging.put("settle.padding", np.full(cu_seqlens_q[-1], -1))
            self.staging.put("settle.req_indices", req_indices)
            self.staging.put("settle.cu_seqlens_q", cu_seqlens_q)
            self._stage_outcomes("settle.accepted", self._accepted(step, req_indices), np.array(req_indices))

    def make_settling_batch(self, step: Step, inputs: Inputs) -> Batch | None:
        """A verify batch that is all padding, if recurrent states must take in draft tokens before this step."""
        req_indices = self._unsettled(step)
        if not req_indices:
            return None
        buffers = inputs.buffers
        return Batch(
            positions=buffers["settle.padding"],
            slot_mapping=buffers["settle.padding"],
            req_indices=buffers["settle.req_indices"],
            cu_seqlens_q=buffers["settle.cu_seqlens_q"],
            block_table=self.block_tables.on_device[0],
            decode_context=buffers["decode_context"],
            num_decodes=0,
            spans=tuple(Span(req_index, -1, 0) for req_index in req_indices),
            drafts=self._drafts,
            accepted=buffers["settle.accepted"],
        )

    def _accepted(self, step: Step, req_indices: list[int]) -> Indices:
        """[outcomes, requests]: the draft tokens that each request accepted in its previous row."""
        known = np.array([step.accepted.get(req_index, 0) for req_index in req_indices], np.int64)
        return shifts(step, req_indices, self._drafts) + known

    def _token_indices(self, row: Row) -> list[int]:
        """Where `token_table` has a row's tokens."""
        return [self._vocab_size + row.req_index] if row.tokens is None else row.tokens


def _padded(values: Indices | list[int], length: int, filler: int) -> Indices:
    padded = np.empty(length, np.int64)
    padded[: len(values)] = values
    padded[len(values) :] = filler
    return padded


def _by_outcome(req_indices: Indices, positions: Indices) -> Positions:
    return Positions(req_indices, positions[0], positions if len(positions) > 1 else None)


def _image_slots(step: Step, num_tokens: int) -> Indices:
    """Each token's slot in the encoder cache, or 0 for text."""
    slots = np.zeros(num_tokens, np.int64)
    offsets = step.token_offsets() if step.image_tokens else {}
    for req_index, position, own in step.image_tokens:
        first = offsets[req_index] + position
        slots[first : first + len(own)] = own
    return slots


def _declared_inputs(plan: Plan) -> list[StepInput]:
    declared: dict[str, StepInput] = {}
    for layer in plan.layers:
        for each in layer.step_inputs:
            if each.dtype not in NUMPY_DTYPES or each.per not in ("token", "request"):
                raise EngineError(f"{_label(each)} must be per token or request, and int32, int64 or float32.")
            first = declared.setdefault(each.name, each)
            if (type(first), first.per, first.shape, first.dtype) != (type(each), each.per, each.shape, each.dtype):
                raise EngineError(f"{_label(each)} differs from another of the same name. Rename one.")
    return list(declared.values())


def _declared_values(declared: StepInput, req_indices: Indices, positions: Indices) -> NDArray[Any]:
    values = np.zeros((len(positions), *declared.shape), NUMPY_DTYPES[declared.dtype])
    real = positions >= 0
    try:
        values[real] = declared.values(req_indices[real], positions[real])
    except Exception as error:
        raise EngineError(f"{_label(declared)} failed with {type(error).__name__}: {last_line(error)}") from error
    return values


def _label(declared: StepInput) -> str:
    return f"The step input {declared.name!r} of {type(declared).__module__}"
