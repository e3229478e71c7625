"""Gives the decode rows of a step draft tokens, which makes it a verify step, unless it also reads a prompt."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.scheduler.kv_cache import KVCache
from engine.scheduler.sequence import Sequence
from engine.scheduler.speculation import DraftHistory, SpeculationPolicy
from engine.scheduler.step import Draft, Row, Step


class _Candidate(NamedTuple):
    sequence: Sequence
    history: DraftHistory
    proposal: list[int] | None
    size: int

    @property
    def expected_tokens(self) -> float:
        return self.history.acceptance_rate * self.size


def add_drafts(step: Step, running: Mapping[int, Sequence], policy: SpeculationPolicy, cache: KVCache) -> None:
    """Adds drafts to a scheduled step, if the policy expects them to pay."""
    sampling = [row for row in step.rows if row.samples]
    if len(sampling) > len(policy.costs):
        return
    reads_prompt = len(sampling) < len(step.rows) or step.rows[-1].length > 1
    reads_prompt |= bool(step.admissions or step.prompt_logprobs or step.image_tokens)
    if reads_prompt:
        chosen = _choose_beside_prompts(step, running, policy, cache)
    else:
        chosen = _choose_all_or_none(step.rows, running, policy, cache)

    drafts = {}
    for sequence, _, proposal, wanted in chosen:
        # Nobody is preempted for draft tokens. The blocks of rejected ones serve the next step.
        start = sequence.num_computed_tokens + sequence.num_pending_drafts
        cache.allocate(sequence, start + wanted, step)
        size = min(wanted, sequence.capacity - start)
        sequence.num_pending_drafts += size
        # A proposal follows the tokens that the host knows, so it begins with those that a step in flight will add.
        drafts[sequence.req_index] = Draft(size, (proposal or [])[sequence.num_output_placeholders - 1 :])
    if not any(draft.size for draft in drafts.values()):
        return

    def order(row: Row) -> tuple[bool, bool, int]:
        size = drafts[row.req_index].size
        return row.length > 1, reads_prompt and size > 0, -size

    drafts = {row.req_index: Draft(0, []) for row in step.rows} | drafts
    step.rows.sort(key=order)
    step.drafts = [drafts[row.req_index] for row in step.rows]
    step.verifies_in_prefill = reads_prompt


def _choose_all_or_none(
    rows: list[Row], running: Mapping[int, Sequence], policy: SpeculationPolicy, cache: KVCache
) -> list[_Candidate]:
    """The requests that draft in a step that only decodes. Every row of a verify step costs the same."""
    candidates = [_candidate(running[row.req_index], policy, cache, len(rows)) for row in rows]
    if policy.is_worth_verifying(sum(each.expected_tokens for each in candidates), len(rows)):
        return candidates
    _skip(candidates, policy)
    return []


def _choose_beside_prompts(
    step: Step, running: Mapping[int, Sequence], policy: SpeculationPolicy, cache: KVCache
) -> list[_Candidate]:
    """The requests that draft in a step that reads a prompt: those up to the context at which the step gains most."""
    if not policy.prefill_costs or (room := policy.prefill_costs.max_tokens - sum(step.row_lengths())) <= 0:
        return []
    admitted = {admission.req_index for admission in step.admissions}  # the drafter has not seen them yet
    decoding = []
    for row in step.rows:
        sequence = running[row.req_index]
        in_output = row.position >= len(sequence.request.prompt)
        if row.samples and row.length == 1 and in_output and row.req_index not in admitted:
            decoding.append(sequence)
    decoding.sort(key=lambda sequence: sequence.num_computed_tokens)

    candidates = []
    expected_tokens = best_gain = 0.0
    best_count = 0
    for sequence in decoding:
        candidate = _candidate(sequence, policy, cache, len(decoding))
        if not (size := min(candidate.size, room)):
            continue
        room -= size
        candidates.append(candidate._replace(size=size))
        expected_tokens += candidates[-1].expected_tokens
        # In the time of a decode step, each of these requests would get a token.
        extra_time = policy.prefill_costs.extra_time(len(candidates), sequence.num_computed_tokens)
        gain = expected_tokens - len(decoding) * extra_time
        if gain > best_gain:
            best_gain, best_count = gain, len(candidates)
    _skip(candidates[best_count:], policy)
    return candidates[:best_count]


def _candidate(sequence: Sequence, policy: SpeculationPolicy, cache: KVCache, rows: int) -> _Candidate:
    if not sequence.draft_history:
        sequence.draft_history = DraftHistory(policy.proposer(sequence.tokens))
    proposal = policy.propose(sequence.draft_history, sequence.tokens, rows)
    size = 0 if proposal == [] else min(policy.drafts, _max_drafts(sequence, cache))
    return _Candidate(sequence, sequence.draft_history, proposal, size)


def _skip(candidates: list[_Candidate], policy: SpeculationPolicy) -> None:
    for sequence, history, proposal, _ in candidates:
        policy.skip(history, len(sequence.tokens), proposal)


def _max_drafts(sequence: Sequence, cache: KVCache) -> int:
    position = sequence.num_computed_tokens
    end = cache.draft_end(position, sequence.max_length - 1)
    # `min_tokens` ends at an exact position, so drafting stops in time for the host to know the position.
    banned_before = sequence.request.sampling.banned_before
    if position < banned_before:
        end = min(end, banned_before - 2)
    return max(end - position - sequence.num_pending_drafts, 0)
