"""What a step's result means for one sequence: its tokens, its prompt's logprobs, and the statistics."""

import time

from engine.scheduler.request import FinishReason, FirstToken, Update
from engine.scheduler.sequence import Sequence, Status
from engine.scheduler.stats import Stats
from engine.scheduler.step import PromptLogprobs, Sampled, Step


def ask_for_prompt_logprobs(sequence: Sequence, end: int, step: Step) -> None:
    """Has the step score those of the prompt's tokens that a row up to `end` predicts."""
    first = sequence.length - 1 - sequence.num_unscored_tokens
    if first < end:
        targets = sequence.tokens[first + 1 : end + 1]
        num_logprobs = sequence.request.prompt_logprobs or 0
        step.prompt_logprobs.append(PromptLogprobs(sequence.req_index, first, targets, num_logprobs))
        sequence.num_unscored_tokens -= len(targets)


def count_drafts(sequence: Sequence, drafts: int, totals: Stats) -> None:
    """Takes note that a step has verified so many draft tokens."""
    sequence.num_pending_drafts -= drafts
    sequence.num_computed_tokens += sequence.num_accepted_drafts
    if drafts and sequence.draft_history and sequence.status is not Status.FINISHED:
        sequence.draft_history.record(sequence.num_accepted_drafts, drafts)
        totals.drafts += 1
        totals.draft_tokens += drafts
        totals.accepted_tokens += sequence.num_accepted_drafts


def append_token(sequence: Sequence, sampled: Sampled, index: int, totals: Stats) -> Update:
    """Gives a sequence the token of one row of logits. The update says whether that has finished it."""
    token, logprobs = sampled.tokens[index], sampled.logprobs.get(index)
    request = sequence.request
    first_token = None
    if len(sequence.tokens) == len(request.prompt):
        totals.prompt_tokens += len(request.prompt)
        first_token = FirstToken(time.monotonic() - sequence.first_scheduled_at, sequence.prompt_logprobs)
        sequence.prompt_logprobs = []
    reason: FinishReason | None = None
    vector = None
    if token < 0:
        reason = "error"
    elif sampled.vectors:
        reason, vector = "stop", sampled.vectors[index]
    else:
        sequence.tokens.append(token)
        totals.generated_tokens += 1
        if token in request.stop_tokens:
            reason = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            reason = "length"
    return Update(request.id, token, logprobs, reason, sequence.num_cached_tokens or 0, first_token, vector=vector)
