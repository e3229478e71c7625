"""The options and request settings of models that embed or score, and how those models pool."""

import numbers
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from engine.utils.errors import EngineError, RequestError

PoolingMode = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""As sentence-transformers names them."""
Task = Literal["generate", "embed", "score"]

_TASKS: dict[str, Task] = {
    "generate": "generate",
    "embed": "embed",
    "embedding": "embed",
    "classify": "score",
    "score": "score",
}
_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """What a pooling model makes of a prompt: a vector that holds its embedding, or its score's logit, or both."""

    mode: PoolingMode
    embeds: bool = False
    scores: bool = False
    """The logit is the vector's last element."""
    normalize: bool = True
    sigmoid: bool = True
    dimensions: int | None = None
    """The default length of an embedding, if it is not the whole."""
    allowed_dimensions: tuple[int, ...] = ()
    """Any, if empty."""
    max_length: int | None = None
    """The length that the model was trained for, which is the default context."""
    lowercase: bool = False
    default_prompt: str = ""
    """It goes before each text. For a decoder that scores, it is the instruction."""
    answer_tokens: tuple[int, int] | None = None
    """For a language model that scores: the ids of "no" and "yes". The logit is that of the second less the first."""
    has_pair_template: bool = False
    """Whether the tokenizer's chat template is the one that joins a query and a document."""

    def describe(self) -> str:
        tasks = ["embeds"] * self.embeds + ["scores pairs"] * self.scores
        return f"{' and '.join(tasks)}, with {self.mode} pooling"


class PoolerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """--pooler-config, with vLLM's keys."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    """The normalisation of an embedding, and the sigmoid of a score."""
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def mode(self) -> PoolingMode | None:
        return _MODES.get(self.seq_pooling_type or self.pooling_type or "")


def read_pooler_config(values: dict[str, Any]) -> PoolerConfig:
    try:
        return msgspec.convert(values, PoolerConfig)
    except msgspec.ValidationError as error:
        raise EngineError(
            f"--pooler-config: {error}. It takes pooling_type (CLS, MEAN or LAST), normalize, use_activation and "
            "dimensions."
        ) from None


def asked_task(runner: str, task: str, convert: str) -> Task | None:
    """The task that --runner, --task and --convert name between them, if any."""
    named = {_TASKS[value] for value in (runner, task, convert) if value in _TASKS}
    if len(named) > 1 or (runner == "pooling" and "generate" in named):
        raise EngineError("--runner, --task and --convert ask for different tasks. Give one of them.")
    return next(iter(named), None)


@dataclass(kw_only=True)
class PoolingParams:
    """The settings of one request to embed or score. None is the model's default."""

    dimensions: int | None = None
    """Keeps so many leading elements of an embedding, before it is normalised."""
    normalize: bool | None = None
    """Scales an embedding to length 1."""
    use_activation: bool | None = None
    """Applies the sigmoid to a score. For an embedding, it is another name of `normalize`."""
    truncate_prompt_tokens: int | None = None
    """Cuts the end off a text, so that the prompt has at most so many tokens. -1 is the model's context."""

    def __post_init__(self) -> None:
        for name, special in (("dimensions", ()), ("truncate_prompt_tokens", (-1,))):
            value = getattr(self, name)
            is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if value is not None and not (is_integer and (value > 0 or value in special)):
                raise RequestError(f"{name} must be a positive integer{', or -1' if special else ''}.", name)
        for name in ("normalize", "use_activation"):
            if not isinstance(getattr(self, name), bool | None):
                raise RequestError(f"{name} must be true or false.", name)
