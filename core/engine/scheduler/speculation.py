"""Whether a step should verify drafts: only if the tokens that it is expected to gain are worth its extra time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

_HOPE = 0.7  # the share of a new request's drafts that is expected to be accepted
_LEARNING_RATE = 0.3
# In tokens, for each step sat out. Whatever a try costs, trying again at this pace takes under 1% of the time.
_RECOVERY = 0.001
_EFFORT = 4096  # for all the guessers of a step together: a millisecond or two


class Proposer(Protocol):
    def __call__(self, count: int, effort: int) -> list[int]:
        """So many tokens that may follow those known, or none. `effort` bounds the entries that it may index."""


@dataclass(slots=True)
class Record:
    """How drafting has gone for one request."""

    proposer: Proposer | None
    rate: float = _HOPE
    """The share of its drafts that were accepted, of late."""
    untried: tuple[int, list[int]] | None = None
    """A guess that no step verified, and its position. The text will show how good it was, at no cost."""

    def learn(self, accepted: int, drafts: int) -> None:
        self.rate += _LEARNING_RATE * (accepted / drafts - self.rate)

    def review(self, tokens: list[int]) -> None:
        if self.untried:
            position, guess = self.untried
            text = tokens[position : position + len(guess)]
            wrong = next((index for index, token in enumerate(text) if token != guess[index]), None)
            if wrong is not None or len(text) == len(guess):
                self.learn(len(guess) if wrong is None else wrong, len(guess))
                self.untried = None


@dataclass(frozen=True)
class SpeculationPolicy:
    drafts: int
    costs: Sequence[float]
    """The time of a step that verifies over that of a plain one, for 1 row and up. More rows never verify."""
    proposer: Callable[[list[int]], Proposer | None]
    lookahead: int = 0
    """How many tokens after a page's own the drafter's entries in it depend on."""

    def guess(self, record: Record, tokens: list[int], rows: int) -> list[int] | None:
        """Enough for a row in flight and the one after it. None if the drafts are made on the device."""
        record.review(tokens)
        return record.proposer(2 * self.drafts + 1, _EFFORT // rows) if record.proposer else None

    def pays(self, offers: Sequence[tuple[Record, int]]) -> bool:
        """Each row has an offer: its record, and how many drafts it could take."""
        gain = sum(record.rate * drafts for record, drafts in offers)
        return gain > len(offers) * max(self.costs[len(offers) - 1] - 1, 0)

    def sit_out(self, record: Record, position: int, guess: list[int] | None) -> None:
        if guess is None:
            record.rate = min(record.rate + _RECOVERY / self.drafts, 1)
        elif guess and not record.untried:
            record.untried = position, guess[: self.drafts]


def estimate_costs(rows: int, drafts: int) -> list[float]:
    """Where nothing was timed. A dense model turns from reading weights to arithmetic at about a hundred tokens."""
    return [(110 + count * (1 + drafts)) / (100 + count) for count in range(1, rows + 1)]
