"""What the scheduler tells the runner, and what comes back. Plain data, so it can be sent to other ranks."""

from typing import NamedTuple

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """The part of `SamplingParams` that the runner needs."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    banned: list[int] = []
    banned_before: int = 0
    """The `banned` tokens are not sampled for a position before this one."""

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Admission(msgspec.Struct, frozen=True):
    """A request takes a seat, for the first time or after it was preempted."""

    req_index: int
    sampling: Sampling
    prompt: list[int]
    reply: list[int]
    """`prompt` and `reply` are for the penalties, and are empty without them."""
    saved_state: int | None = None
    """Before the step, this slot's recurrent state is copied to the seat."""


class Row(NamedTuple):
    req_index: int
    position: int
    tokens: list[int] | None
    """None stands for the one token that this seat sampled last, which may not have left the device."""
    samples: bool

    @property
    def length(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)


class NewBlocks(NamedTuple):
    """Pages for a seat's line of the page table, from column `first` on."""

    req_index: int
    first: int
    pages: list[int]


class Save(NamedTuple):
    """After the step, a seat's recurrent state is copied to a slot."""

    req_index: int
    slot: int
    position: int
    passing: bool
    """The request's next such save makes this one obsolete."""


class Score(NamedTuple):
    """Asks for the logprobs of prompt tokens, from the logits that a seat's row has from `position` on."""

    req_index: int
    position: int
    targets: list[int]
    """The token that follows each position."""
    alternatives: int


class Draft(NamedTuple):
    """The tokens that a step verifies after a row's own."""

    size: int
    guess: list[int]
    """Empty if they are made on the device. For an unsure row, they start as far into it as the row has moved."""


class Step(msgspec.Struct, tag=True):
    rows: list[Row] = []
    """Rows of one token come first."""
    admissions: list[Admission] = []
    new_blocks: list[NewBlocks] = []
    saves: list[Save] = []
    scores: list[Score] = []
    guided: dict[int, int] = {}
    """The requests that sample under a grammar, by seat. If there are any, sampling waits for `Masks`."""
    drafts: list[Draft] = []
    """In a step that verifies, one for each row, the longest first. Its rows all have one token, and all sample."""
    pending_drafts: dict[int, int] = {}
    """By seat, the drafts of its row in flight. Its row here moves on by as many as the device accepts of those."""
    accepted: dict[int, int] = {}
    """By seat, how many drafts its last row accepted, where that has retired. Recurrent states have yet to see them."""
    following: dict[int, int] = {}
    """For a drafter that looks ahead: by seat, the token after a row that does not sample."""


class Masks(msgspec.Struct, frozen=True, tag=True):
    """The tokens that grammars allow, for some lines of a step's logits."""

    lines: list[int]
    bits: bytes
    """For each line, a bit for every token, the lowest first, filled up to whole bytes."""


class Logprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    chosen: float
    rank: int
    top_tokens: list[int]
    top_values: list[float]


class Sampled(msgspec.Struct, frozen=True):
    """One token for each line of logits. A negative one means that they were not numbers.

    A row that samples has one line. In a step that verifies, it has one more for each draft that a row may have.
    """

    tokens: list[int]
    logprobs: dict[int, Logprobs] = {}
    """By index into `tokens`."""
    scores: list[list[Logprobs]] = []
    """For each of the step's."""
    accepted: list[int] = []
    """In a step that verifies, by row: how many of its lines count, after the first."""
