"""What one request may ask for. Each limit is far above real use, and is checked as early as it can be."""

from collections.abc import Sequence

import msgspec

from engine.config.sampling_params import SamplingParams
from engine.utils.errors import RequestError

_MOST_REPLIES = 4096  # prompts × n
_MOST_STOPS, _LONGEST_STOP = 256, 1024
_MOST_BAD_WORDS, _LONGEST_BAD_WORD = 1024, 128
_MOST_PROMPT_TOKENS = 2**25
_MOST_PROMPT_ENTRIES = 2**22
_MOST_LOGPROBS = 2**22  # about 1 GiB, as Python objects
_MOST_TOOLS = 1024
_LARGEST_SCHEMA = 256 * 1024  # bytes


def check_replies(prompts: int, n: int) -> None:
    if prompts * n > _MOST_REPLIES:
        raise RequestError(f"One request can have {_MOST_REPLIES} replies (prompts × n). Split it up.", "prompt")


def check_stops(stop: str | list[str] | None) -> None:
    stops = [stop] if isinstance(stop, str) else stop or []
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise RequestError(
            f"At most {_MOST_STOPS} stop strings of {_LONGEST_STOP} characters are allowed. Send less.",
            "stop",
        )


def check_tools(count: int) -> None:
    if count > _MOST_TOOLS:
        raise RequestError(f"At most {_MOST_TOOLS} tools are allowed. Send fewer.", "tools")


def check_schema(schema: object, field: str) -> None:
    if (size := len(msgspec.json.encode(schema))) > _LARGEST_SCHEMA:
        raise RequestError(
            f"A schema or grammar may have {_LARGEST_SCHEMA} bytes, and this request's has {size}. Make it smaller.",
            field,
        )


def check_token_count(count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"At most {most} tokens can be decoded at once. Split them up.", "tokens")


def check_repeated_prompts(prompts: Sequence[Sequence[int]], params: SamplingParams, sent_back: bool) -> None:
    """Bounds prompt tokens × n: each choice holds its prompt's tokens, and may score them or send them back."""
    tokens = sum(map(len, prompts)) * params.n
    if tokens > _MOST_PROMPT_TOKENS:
        raise RequestError(f"Prompt tokens × n may be at most {_MOST_PROMPT_TOKENS}. Split the request up.", "n")
    scored = params.prompt_logprobs is not None
    if (scored or sent_back) and tokens * (1 + (params.prompt_logprobs or 0)) > _MOST_PROMPT_ENTRIES:
        raise RequestError(
            f"With echo, prompt_logprobs or return_token_ids, prompt tokens × n × (1 + logprobs) may be at most "
            f"{_MOST_PROMPT_ENTRIES}. Split the request up.",
            "prompt_logprobs" if scored else "n",
        )


def check_logprobs(count: int) -> None:
    """Bounds the logprobs that a request holds until it ends. `max_tokens` is no guide: most replies stop short."""
    if count > _MOST_LOGPROBS:
        raise RequestError(
            f"Output tokens of all choices × (1 + logprobs) may be at most {_MOST_LOGPROBS}. Lower n, max_tokens or "
            "logprobs.",
            "logprobs",
        )


def check_bad_words(words: list[str] | None) -> None:
    if words and (len(words) > _MOST_BAD_WORDS or max(map(len, words)) > _LONGEST_BAD_WORD):
        raise RequestError(
            f"At most {_MOST_BAD_WORDS} bad words of {_LONGEST_BAD_WORD} characters are allowed. Send less.",
            "bad_words",
        )
