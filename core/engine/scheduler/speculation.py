"""The policy of speculative decoding: a step verifies drafts only if the expected tokens are worth its extra time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

_INITIAL_ACCEPTANCE_RATE = 0.7
_LEARNING_RATE = 0.3
# The expected gain, in tokens, that a request regains with each step that does not draft. At this pace, trying again
# takes under 1% of the time, whatever a try costs.
_RECOVERY = 0.001
_EFFORT = 4096  # for all the proposers of a step together: a millisecond or two
_CONTEXT_PER_STEP = 4096  # a guess at the tokens of context that a prefill row reads in the time of a decode step


class Proposer(Protocol):
    """Proposes draft tokens for one request, on the host."""

    def __call__(self, count: int, effort: int) -> list[int]:
        """Returns `count` tokens that may follow the known ones, or none. It may index up to `effort` new tokens."""


@dataclass(slots=True)
class DraftHistory:
    """How drafting has gone for one request."""

    proposer: Proposer | None
    acceptance_rate: float = _INITIAL_ACCEPTANCE_RATE
    """A moving average of the share of its draft tokens that were accepted."""
    unverified: tuple[int, list[int]] | None = None
    """The position and tokens of a proposal that no step verified. The output shows for free how good it was."""

    def record(self, accepted: int, drafts: int) -> None:
        self.acceptance_rate += _LEARNING_RATE * (accepted / drafts - self.acceptance_rate)

    def score_unverified(self, tokens: list[int]) -> None:
        """Compares the unverified proposal with the output, once there is enough of that to tell."""
        if not self.unverified:
            return
        position, proposal = self.unverified
        output = tokens[position : position + len(proposal)]
        matched = next((index for index, token in enumerate(output) if token != proposal[index]), len(output))
        if matched < len(output) or matched == len(proposal):
            self.record(matched, len(proposal))
            self.unverified = None


@dataclass(frozen=True)
class PrefillDraftCosts:
    """The time that drafts add to a step that reads a prompt, over that of a decode step, for 1 row with drafts and up.

    It grows with their context, because prefill attention is not made for a few queries over many keys.
    """

    max_tokens: int
    """The most tokens in such a step, drafts included."""
    base: Sequence[float]
    per_context_token: Sequence[float]

    def extra_time(self, rows: int, context: int) -> float:
        """For so many rows with drafts, of which the longest has this context."""
        return self.base[rows - 1] + self.per_context_token[rows - 1] * context


@dataclass(frozen=True)
class SpeculationPolicy:
    """What the scheduler knows of the drafter, and of the cost of verifying."""

    drafts: int
    """The most draft tokens that a request has in a step."""
    costs: Sequence[float]
    """The time of a verify step over that of a decode step, for 1 row and up. Larger steps never verify."""
    proposer: Callable[[list[int]], Proposer | None]
    """Makes a request's proposer from its growing list of tokens. It returns None if the device drafts."""
    lookahead: int = 0
    """The number of tokens after a block on which the drafter's cache entries in it depend."""
    prefill_costs: PrefillDraftCosts | None = None
    """None if a step that reads a prompt never verifies."""

    def propose(self, history: DraftHistory, tokens: list[int], rows: int) -> list[int] | None:
        """Enough draft tokens for a step in flight and the one after it, or None if the device drafts."""
        history.score_unverified(tokens)
        if not history.proposer:
            return None
        return history.proposer(2 * self.drafts + 1, _EFFORT // rows)

    def is_worth_verifying(self, expected_tokens: float, rows: int) -> bool:
        """Whether so many accepted draft tokens pay for the extra time of a verify step."""
        return expected_tokens > rows * max(self.costs[rows - 1] - 1, 0)

    def skip(self, history: DraftHistory, position: int, proposal: list[int] | None) -> None:
        """Takes note of a step that did not verify, so that a request whose drafts improve gets to use them again."""
        if proposal is None:
            history.acceptance_rate = min(history.acceptance_rate + _RECOVERY / self.drafts, 1)
        elif proposal and not history.unverified:
            history.unverified = position, proposal[: self.drafts]


def estimate_costs(rows: int, drafts: int) -> list[float]:
    """`SpeculationPolicy.costs` where nothing was timed. A dense model becomes compute-bound at about 100 tokens."""
    return [(110 + count * (1 + drafts)) / (100 + count) for count in range(1, rows + 1)]


def estimate_prefill_costs(costs: Sequence[float], max_tokens: int) -> PrefillDraftCosts:
    """`SpeculationPolicy.prefill_costs` where nothing was timed, from the `costs` of verify steps."""
    return PrefillDraftCosts(max_tokens, [max(cost - 1, 0) for cost in costs], [1 / _CONTEXT_PER_STEP] * len(costs))
