"""How one request picks its tokens, and when it stops."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.utils.errors import RequestError

_INT64 = 2**63
_MOST_CHOICES = 1024
_STRONGEST_BIAS = 100.0

# field: (type, lowest, highest, may be None)
_RANGES: dict[str, tuple[type, float, float, bool]] = {
    "n": (int, 1, _MOST_CHOICES, False),
    "temperature": (float, 0, math.inf, False),
    "top_p": (float, 0, 1, False),
    "top_k": (int, -1, _INT64, False),
    "min_p": (float, 0, 1, False),
    "presence_penalty": (float, -2, 2, False),
    "frequency_penalty": (float, -2, 2, False),
    "repetition_penalty": (float, 0, math.inf, False),
    "seed": (int, -_INT64, 2 * _INT64 - 1, True),
    "max_tokens": (int, 1, _INT64, True),
    "min_tokens": (int, 0, _INT64, False),
    "logprobs": (int, 0, _INT64, True),
    "prompt_logprobs": (int, 0, _INT64, True),
    "thinking_token_budget": (int, -1, _INT64, True),
    "truncate_prompt_tokens": (int, -1, _INT64, True),
}
_ABOVE_LOWEST = ("top_p", "repetition_penalty")
_FORMS: dict[str, tuple[Any, str]] = {
    "json": (str | dict, "a JSON schema, as an object or as text"),
    "regex": (str, "a string"),
    "choice": (list | tuple, "a list of one or more strings"),
    "grammar": (str, "a string"),
    "json_object": (bool, "true"),
}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must have. Give exactly one field."""

    json: str | dict[str, Any] | None = None
    """A JSON schema."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """Lark, as llguidance extends it, or GBNF."""
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = [name for name in _FORMS if (value := getattr(self, name)) is not None and value is not False]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise RequestError(
                f"structured_outputs takes one of {', '.join(_FORMS)}, and has {found}.", "structured_outputs"
            )
        value, (kind, wanted) = getattr(self, given[0]), _FORMS[given[0]]
        if not isinstance(value, kind) or (self.choice is not None and {type(text) for text in value} != {str}):
            raise RequestError(f"structured_outputs.{given[0]} must be {wanted}.", "structured_outputs")


@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling settings, with vLLM's names.

    Filters apply in this order: `logit_bias`, penalties, temperature, `min_p`, `top_k`, `top_p`.

    `temperature=0` is greedy. A `top_k` of 0 or -1 keeps every token. `max_tokens=None` runs to the end of
    the context. `logprobs=k` reports the chosen token and the k likeliest, as the model gave them: before
    any bias, grammar, penalty or temperature. `prompt_logprobs=k` does the same for the prompt.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    logprobs: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    min_tokens: int = 0
    """No stop token or stop string ends the reply within this many tokens."""
    logit_bias: dict[int, float] | None = None
    """Added to these tokens' logits, each cut to between -100 and 100."""
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    """Keeps the prompt's last so many tokens; with -1, as many as leave room for the reply."""
    structured_outputs: StructuredOutputsParams | None = None
    bad_words: list[str] | None = None
    """The reply never has these words' tokens, as they are split at the start of a text or after a space."""
    allowed_token_ids: list[int] | None = None
    """Only these tokens are sampled."""
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, its end marker is forced. -1 sets no limit."""

    def __post_init__(self) -> None:
        for name in _RANGES:
            setattr(self, name, _in_range(name, getattr(self, name)))
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise RequestError("stop must be a string or a list of strings, none of them empty.", "stop")
        self.stop = list(stop)
        if stop and not self.detokenize:
            raise RequestError("stop strings are found in text, so they need detokenize=True.", "stop")
        ids = self.stop_token_ids or []
        if not isinstance(ids, list | tuple) or not all(isinstance(id_, numbers.Integral) for id_ in ids):
            raise RequestError("stop_token_ids must be a list of integers.", "stop_token_ids")
        self.stop_token_ids = [int(id_) for id_ in ids]
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, above max_tokens, {self.max_tokens}. Raise that.", "min_tokens"
            )
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        words = self.bad_words or []
        if not isinstance(words, list | tuple) or not all(isinstance(word, str) and word for word in words):
            raise RequestError("bad_words must be a list of strings, none of them empty.", "bad_words")
        allowed = self.allowed_token_ids
        if allowed is not None and not (isinstance(allowed, list | tuple) and allowed):
            raise RequestError("allowed_token_ids must list at least one token id.", "allowed_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")


def _biases(given: Any) -> dict[int, float]:
    """A checked `logit_bias`. Keys may be strings, as JSON's are."""
    try:
        if isinstance(given, Mapping) and not any(map(math.isnan, given.values())):
            return {
                int(token) if isinstance(token, str) else token.__index__(): min(
                    max(float(bias), -_STRONGEST_BIAS), _STRONGEST_BIAS
                )
                for token, bias in given.items()
            }
    except (AttributeError, OverflowError, TypeError, ValueError):
        pass
    raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")


def _in_range(name: str, value: Any) -> Any:
    kind, lowest, highest, optional = _RANGES[name]
    if value is None and optional:
        return None
    open_below = name in _ABOVE_LOWEST
    valid = (
        isinstance(value, numbers.Integral if kind is int else numbers.Real)
        and not isinstance(value, bool)
        and (value > lowest if open_below else value >= lowest)  # type: ignore[operator]
        and value <= min(highest, 1e30)
    )
    if not valid:
        wanted = f"{'an integer' if kind is int else 'a number'} {'above' if open_below else 'from'} {lowest}"
        limit = "" if highest in (math.inf, _INT64) else f" up to {highest}"
        raise RequestError(f"{name} must be {wanted}{limit}, not {value!r}.", name)
    return kind(value)
