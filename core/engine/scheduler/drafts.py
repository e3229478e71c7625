"""Turns a decode step into a verify step, by giving its rows draft tokens."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.scheduler.kv_cache import KVCache
from engine.scheduler.sequence import Sequence
from engine.scheduler.speculation import DraftHistory, SpeculationPolicy
from engine.scheduler.step import Draft, Step


class _Candidate(NamedTuple):
    sequence: Sequence
    history: DraftHistory
    proposal: list[int] | None
    size: int


def add_drafts(step: Step, running: Mapping[int, Sequence], policy: SpeculationPolicy, cache: KVCache) -> None:
    """Adds drafts to a scheduled step, if it only decodes and the policy expects them to pay."""
    rows = len(step.rows)
    if rows > len(policy.costs) or step.admissions or step.prompt_logprobs or step.image_tokens:
        return
    if not all(row.samples and row.length == 1 for row in step.rows):
        return
    candidates = []
    expected_tokens = 0.0
    for row in step.rows:
        sequence = running[row.req_index]
        if not sequence.draft_history:
            sequence.draft_history = DraftHistory(policy.proposer(sequence.tokens))
        history = sequence.draft_history
        proposal = policy.propose(history, sequence.tokens, rows)
        size = 0 if proposal == [] else min(policy.drafts, _max_drafts(sequence, cache))
        candidates.append(_Candidate(sequence, history, proposal, size))
        expected_tokens += history.acceptance_rate * size
    if not policy.is_worth_verifying(expected_tokens, rows):
        for sequence, history, proposal, _ in candidates:
            policy.skip(history, len(sequence.tokens), proposal)
        return

    drafts = {}
    for sequence, _, proposal, wanted in candidates:
        # Nobody is preempted for draft tokens. The blocks of rejected ones serve the next step.
        start = sequence.num_computed_tokens + sequence.num_pending_drafts
        cache.allocate(sequence, start + wanted, step)
        size = min(wanted, sequence.capacity - start)
        sequence.num_pending_drafts += size
        # A proposal follows the tokens that the host knows, so it begins with those that a step in flight will add.
        drafts[sequence.req_index] = Draft(size, (proposal or [])[sequence.num_output_placeholders - 1 :])
    if any(draft.size for draft in drafts.values()):
        step.rows.sort(key=lambda row: -drafts[row.req_index].size)
        step.drafts = [drafts[row.req_index] for row in step.rows]


def _max_drafts(sequence: Sequence, cache: KVCache) -> int:
    position = sequence.num_computed_tokens
    end = cache.draft_end(position, sequence.max_length - 1)
    # `min_tokens` ends at an exact position, so drafting stops in time for the host to know the position.
    banned_before = sequence.request.sampling.banned_before
    if position < banned_before:
        end = min(end, banned_before - 2)
    return max(end - position - sequence.num_pending_drafts, 0)
