"""A request as the scheduler takes it, and the updates that it gives back."""

from typing import Literal

import msgspec

from engine.scheduler.image import PromptImage
from engine.scheduler.step import Logprobs, Sampling

FinishReason = Literal["stop", "length", "error"]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """A validated request: its prompt plus `max_tokens` fits the context, and so fits the cache."""

    id: int
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    prompt_logprobs: int | None = None
    salt: bytes = b""
    """The hash of `cache_salt`. Only requests with the same salt share blocks."""
    priority: int = 0
    grammar: str | None = None
    """A Lark grammar for structured output, which is known to compile."""
    masked: bool = False
    """Whether it needs a token bitmask even without a grammar, as for `bad_words` or `allowed_token_ids`."""
    reasoning_ends: frozenset[int] = frozenset()
    """The tokens that end reasoning. If there are any, the grammar applies only after the first of them."""
    images: list[PromptImage] = []
    """In the order of the prompt."""
    second_segment: int = 0
    """For a cross-encoder: the position at which the tokens of type 1 begin. 0 if there are none."""
    adapter: bytes = b""
    """The key of its LoRA adapter, if it has one. Every rank holds that adapter until the request has ended."""


class FirstToken(msgspec.Struct, frozen=True, array_like=True):
    """What comes with a request's first token."""

    seconds: float
    """The time since the request was first scheduled. It is no timestamp, because each host has its own clock."""
    prompt_logprobs: list[Logprobs]
    """The logprobs of the prompt from its second token on, if they were asked for."""


class Update(msgspec.Struct, frozen=True, array_like=True):
    """One new token of a request. With the finish reason "error" there is none, and `token` means nothing."""

    id: int
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    first_token: FirstToken | None = None
    error: str | None = None
    """Why its grammar could not go on. None with the finish reason "error" means that the logits were NaN."""
    vector: bytes | None = None
    """A pooling model's result, in fp32. It comes in place of a token, and ends the request."""
