"""The keys of `--speculative-config` that all methods share, in vLLM's form. The planner checks a method's own."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from engine.utils.console import log
from engine.utils.errors import EngineError

_MAX_SPECULATIVE_TOKENS = 15  # a step uploads its inputs once for each number that may be accepted
_WITHOUT_EFFECT = (
    *("draft_tensor_parallel_size", "draft_sample_method", "max_model_len", "enforce_eager", "parallel_drafting"),
    *("disable_padded_drafter_batch", "use_local_argmax_reduction", "attention_backend", "moe_backend"),
)


class SharedKeys(msgspec.Struct, frozen=True, kw_only=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=_MAX_SPECULATIVE_TOKENS)] | None = None
    disable_by_batch_size: Annotated[int, Meta(ge=1)] | None = None
    rejection_sample_method: str = "standard"


class Speculation(msgspec.Struct, frozen=True, kw_only=True):
    """`--speculative-config`, before its method is looked up among the plugins."""

    method: str
    model: str | None
    """None if the key is missing, or names the model that is served."""
    num_speculative_tokens: int | None
    disable_by_batch_size: int | None
    own_keys: dict[str, Any]


def refuse(problem: str) -> EngineError:
    return EngineError(f"--speculative-config: {problem}")


def read_speculation(values: dict[str, Any], model: str) -> Speculation | None:
    if not values:
        return None
    values = {key: value for key, value in values.items() if value is not None and key not in _WITHOUT_EFFECT}
    try:
        shared = msgspec.convert(values, SharedKeys)
    except msgspec.ValidationError as error:
        raise refuse(f"{error}. Correct it.") from None
    method = shared.method or shared.model  # vLLM also takes a method's name as the model
    if not method:
        raise refuse('it names no method. Set "method".')
    if shared.rejection_sample_method not in ("standard", "strict"):
        raise refuse('drafts are always verified exactly. Leave "rejection_sample_method" out.')
    return Speculation(
        method=method,
        model=None if shared.model == model else shared.model,
        num_speculative_tokens=shared.num_speculative_tokens,
        disable_by_batch_size=shared.disable_by_batch_size,
        own_keys={key: value for key, value in values.items() if key not in SharedKeys.__struct_fields__},
    )


def note_unused(values: dict[str, Any]) -> None:
    for key in _WITHOUT_EFFECT:
        if values.get(key) is not None:
            log.info("%s has no effect in --speculative-config: drafting runs as the model does.", key)
