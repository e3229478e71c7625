"""The made-up steps with which graphs are captured, checked and timed."""

import random
from collections.abc import Mapping

import numpy as np
import torch

from engine.model.layers.cached import CachedLayer
from engine.planner.plan import Plan
from engine.scheduler.step import Draft, NewBlocks, Row, Step
from engine.spec.cache_group import CacheGroup
from engine.spec.examples import Random
from engine.worker.buckets import MAX_DECODE_ROWS, Bucket

MAX_LONG_PREFILL = 512  # tokens; a larger one would take long at a long context

_TRIAL_ROWS = 4  # of a prefill
_LONG_CONTEXT = 32768
_LONG_CONTEXT_BLOCKS = 2048  # with tiny blocks, the host would spend its time on block tables
_HISTORY_BLOCKS = 16
_FILLED_AT_ONCE = 4096  # tokens


class TrialSteps:
    """Made-up steps that fit the cache. All their tokens differ, so that they go to as many experts as real ones."""

    def __init__(self, plan: Plan, blocks: Mapping[CacheGroup, int]) -> None:
        self._plan = plan
        paged = {group: count for group, count in blocks.items() if group.paged}
        self._num_groups = len(paged)
        self._num_blocks = min(paged.values())
        self._longest = min(plan.max_length, self._num_blocks * plan.page_size)
        self.long_context = min(self._longest, _LONG_CONTEXT, _LONG_CONTEXT_BLOCKS * plan.page_size)
        # Long steps use the last blocks of each pool, whose offsets are the largest.
        rows = min(plan.max_num_seqs, MAX_DECODE_ROWS)
        wanted = _HISTORY_BLOCKS + rows * (self._blocks_for(2 + plan.drafts) + 1) + self._blocks_for(MAX_LONG_PREFILL)
        self._num_filled = min(wanted, self._num_blocks)
        self._first_filled = {group: count - self._num_filled for group, count in paged.items()}

    def decode(self, rows: int, drafts: int, position: int) -> Step:
        """A decode step, or with `drafts` a verify step."""
        room = min(self._longest, 2 + drafts)
        position = min(position, room - 1)
        columns = self._blocks_for(room)
        step = Step()
        for req_index in range(min(rows, self._num_blocks // columns)):
            first, *proposed = self._tokens((2 + drafts) * req_index + position, 1 + drafts)
            step.rows.append(Row(req_index, position, [first], True))
            step.new_blocks += self._new_blocks(req_index, req_index * columns, columns)
            if drafts:
                step.drafts.append(Draft(max(room - 2, 0), proposed))
        return step

    def prefill(self, bucket: Bucket, *, mixed: bool) -> Step:
        """One short prompt; or if `mixed`, rows of one token and two prompts that leave some padding."""
        lengths = [2]
        if mixed:
            spare = max(bucket.tokens - 3, 2)
            lengths = [1, 1, max(spare // 3, 1), spare - max(spare // 3, 1)][-min(bucket.rows, _TRIAL_ROWS) :]
        step = Step()
        tokens = blocks = 0
        for req_index, wanted in enumerate(lengths):
            free_slots = (self._num_blocks - blocks) * self._plan.page_size
            length = min(wanted, self._longest, free_slots, bucket.tokens - tokens)
            if length:
                step.rows.append(Row(req_index, 0, self._tokens(tokens + mixed, length), False))
                step.new_blocks += self._new_blocks(req_index, blocks, self._blocks_for(length))
                tokens += length
                blocks += self._blocks_for(length)
        step.rows.sort(key=lambda row: row.length > 1)
        sampling = bucket.logits // (1 + self._plan.drafts) if bucket.verifies_in_prefill else bucket.logits
        step.rows[-sampling:] = [row._replace(samples=True) for row in step.rows[-sampling:]]
        if bucket.verifies_in_prefill:
            step.verifies_in_prefill = True
            step.drafts = [Draft(0, [])] * len(step.rows)
        return step

    def beside_prompt(self, rows: int, drafts: int, position: int, prompt: int) -> Step:
        """Decode rows, with `drafts` each, and a chunk of a prompt. They share blocks, so only its time is of use."""
        step = Step()
        for req_index in range(rows):
            first, *proposed = self._tokens((1 + drafts) * req_index, 1 + drafts)
            step.rows.append(Row(req_index, position, [first], True))
            step.drafts.append(Draft(drafts, proposed))
        step.rows.append(Row(rows, 0, self._tokens((1 + drafts) * rows, prompt), False))
        step.drafts = [*step.drafts, Draft(0, [])] if drafts else []
        step.verifies_in_prefill = bool(drafts)
        for row, length in zip(step.rows, step.row_lengths(), strict=True):
            block_ids = (row.req_index + np.arange(self._blocks_for(row.position + length))) % self._num_filled
            for group, first in enumerate(self._first_filled.values()):
                step.new_blocks.append(NewBlocks(row.req_index, group, 0, (first + block_ids).tolist()))
        return step

    def fill_caches(self, device: torch.device) -> None:
        """Writes random entries to the blocks that `long` uses."""
        source = Random(device)
        for layer in self._plan.layers:
            if isinstance(layer, CachedLayer):
                layout = layer.cache_layout(layer.kernel)
                page_size = layout.spec.page_size
                slots = torch.arange(self._num_filled * page_size, device=device)
                for part in (slots + self._first_filled[layer.cache_group] * page_size).split(_FILLED_AT_ONCE):
                    entries = source(len(part), layout.spec.vectors, layout.spec.size).to(layout.spec.dtype)
                    layout.write(layer.cache, part, entries)

    def long(self, bucket: Bucket, divisor: int, draw: random.Random) -> Step:
        """A step with random tokens, whose last row has about the longest context over `divisor`, and others less.

        Rows write to blocks of their own. Before those they share a few, each repeated over a part of the context, so
        that every part weighs in the result. It leaves out the rows that the cache has no room for.
        """
        page_size = self._plan.page_size
        context = draw.randint(3 * self.long_context // 4, self.long_context) // divisor
        if bucket.phase == "prefill":
            short = self.prefill(bucket, mixed=True)
        else:
            short = self.decode(bucket.rows, bucket.drafts, position=0)
        drafted = short.drafts[0].size if short.drafts else 0
        history = min(_HISTORY_BLOCKS, self._num_filled // 4)
        taken = history
        step = Step()
        for req_index, row in enumerate(reversed(short.rows)):
            length = row.length + drafted
            end = min(max(context // (1 + req_index), length + 1), self._longest)
            position = end - length
            shared = max(position - 1, 0) // page_size if history else 0  # a drafter writes one token back
            own = self._blocks_for(end) - shared
            if taken + own > self._num_filled:
                break
            block_ids = np.concatenate([np.arange(shared) * history // max(shared, 1), taken + np.arange(own)])
            taken += own
            for group, first in enumerate(self._first_filled.values()):
                step.new_blocks.append(NewBlocks(req_index, group, 0, (first + block_ids).tolist()))
            tokens = self._tokens(draw.randrange(self._plan.vocab_size), row.length)
            step.rows.insert(0, Row(req_index, position, tokens, row.samples))
        step.drafts = short.drafts[: len(step.rows)]
        step.verifies_in_prefill = short.verifies_in_prefill
        return step

    def _tokens(self, first: int, count: int) -> list[int]:
        return [token % self._plan.vocab_size for token in range(first, first + count)]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._plan.page_size)

    def _new_blocks(self, req_index: int, first: int, count: int) -> list[NewBlocks]:
        return [NewBlocks(req_index, group, 0, list(range(first, first + count))) for group in range(self._num_groups)]
