"""The keys of `--speculative-config` that all methods share, in vLLM's form. The planner checks a method's own."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from engine.utils.console import log
from engine.utils.errors import EngineError

MAX_SPECULATIVE_TOKENS = 15  # a step uploads its inputs once for each number that may be accepted
_WITHOUT_EFFECT = (
    *("draft_tensor_parallel_size", "draft_sample_method", "max_model_len", "enforce_eager", "parallel_drafting"),
    *("disable_padded_drafter_batch", "use_local_argmax_reduction", "attention_backend", "moe_backend"),
    "code_revision",
)


class SharedKeys(msgspec.Struct, frozen=True, kw_only=True):
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_SPECULATIVE_TOKENS)] | None = None
    disable_by_batch_size: Annotated[int, Meta(ge=1)] | None = None
    rejection_sample_method: str = "standard"


class Speculation(msgspec.Struct, frozen=True, kw_only=True):
    """`--speculative-config`, before its method is looked up among the plugins."""

    method: str | None
    model: str | None
    """A checkpoint, or as in vLLM a method's name. This or `method` is set."""
    revision: str | None
    quantization: str | None
    num_speculative_tokens: int | None
    disable_by_batch_size: int | None
    own_keys: dict[str, Any]


def refuse(problem: str) -> EngineError:
    return EngineError(f"--speculative-config: {problem}")


def read_speculation(values: dict[str, Any]) -> Speculation | None:
    if not values:
        return None
    values = {key: value for key, value in values.items() if value is not None and key not in _WITHOUT_EFFECT}
    try:
        shared = msgspec.convert(values, SharedKeys)
    except msgspec.ValidationError as error:
        raise refuse(f"{error}. Correct it.") from None
    if not (shared.method or shared.model):
        raise refuse('it names no method. Set "method", or name the checkpoint of a drafter as "model".')
    if shared.rejection_sample_method not in ("standard", "strict"):
        raise refuse('drafts are always verified exactly. Leave "rejection_sample_method" out.')
    return Speculation(
        method=shared.method,
        model=shared.model,
        revision=shared.revision,
        quantization=shared.quantization,
        num_speculative_tokens=shared.num_speculative_tokens,
        disable_by_batch_size=shared.disable_by_batch_size,
        own_keys={key: value for key, value in values.items() if key not in SharedKeys.__struct_fields__},
    )


def note_unused(values: dict[str, Any]) -> None:
    for key in _WITHOUT_EFFECT:
        if values.get(key) is not None:
            log.info("%s has no effect in --speculative-config: drafting runs as the model does.", key)
