"""A request as the scheduler takes it, follows it and reports on it."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from engine.scheduler.speculation import Record
from engine.scheduler.step import Logprobs, Sampling

FinishReason = Literal["stop", "length", "error"]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """Already validated: the prompt plus `max_tokens` fits the context, and so fits the pool."""

    id: int
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    prompt_logprobs: int | None = None
    salt: bytes = b""
    """Only requests with the same one share pages."""
    priority: int = 0
    grammar: str | None = None
    """In Lark, and known to compile."""
    reasoning_ends: frozenset[int] = frozenset()
    """If there are any, the grammar begins after the first of them."""


class FirstToken(msgspec.Struct, frozen=True, array_like=True):
    """What comes with a request's first token."""

    seconds: float
    """Since it was first scheduled. Not a time of day, because hosts have clocks of their own."""
    prompt_logprobs: list[Logprobs]
    """From the prompt's second token on, if they were asked for."""


class Update(msgspec.Struct, frozen=True, array_like=True):
    """One new token. With the reason "error" there is none, and `token` means nothing."""

    id: int
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    first_token: FirstToken | None = None
    error: str | None = None
    """Unless it is that the logits were not numbers."""


@dataclass(slots=True, eq=False)
class Progress:
    request: Request
    tokens: list[int]
    """The prompt, and the reply as far as it has reached the host."""
    priority: float
    arrival: int
    scheduled_at: float = 0.0
    scores: list[Logprobs] = field(default_factory=list)
    unscored: int = 0
    """Tokens at the end of the prompt whose logprobs are wanted, and no step has been asked for."""
    num_output_placeholders: int = 0
    """Tokens that steps in flight will add, whatever becomes of their drafts."""
    pending_drafts: int = 0
    """Drafts in flight. `length` and `computed` will grow by those that are accepted."""
    accepted: int = 0
    """Of the drafts of its last row that has retired."""
    record: Record | None = None
    computed: int = 0
    """Tokens whose cache entries exist, or will once the steps in flight are done."""
    steps_in_flight: int = 0
    req_index: int = -1
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    """How many of its pages the prefix cache has been told about."""
    cached_tokens: int | None = None
    """Of the prompt, at the first admission."""
    stops: list[int] = field(default_factory=list)
    """Positions at which a row must end, so that its recurrent state can be saved."""
    planned_stops: tuple[int, ...] = ()
    """The same, with those that it has passed."""
    refused: tuple[int, ...] = ()
    """The prompt tokens served and the free pages, when it last found no room. Only more of either can help."""
    passing_key: bytes | None = None
    paused: bool = False
    finished: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_output_placeholders

    @property
    def limit(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens
