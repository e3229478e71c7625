"""How one request picks its tokens, and when it stops."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from engine.errors import RequestError

_INT64 = 2**63
_MOST_CHOICES = 1024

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
    "logprobs": (int, 0, _INT64, True),
}
_ABOVE_LOWEST = ("top_p", "repetition_penalty")


@dataclass(kw_only=True)
class SamplingParams:
    """Filters apply in this order: penalties, temperature, `min_p`, `top_k`, `top_p`.

    `temperature=0` is greedy. A `top_k` of 0 or -1 keeps every token. `max_tokens=None` runs to the end of
    the context. `logprobs=k` reports the chosen token and the k likeliest, as the model gave them: before
    penalties and temperature.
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
