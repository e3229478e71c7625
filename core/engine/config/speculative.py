"""`--speculative-config`, in vLLM's form."""

import difflib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from engine.utils.console import log
from engine.utils.errors import EngineError

_Length = Annotated[int, Meta(ge=1, le=64)]
_MOST_DRAFTS = 15  # a step uploads its inputs once for each number that may be accepted
_USUAL_LOOKUP = 5
_METHODS = {
    **dict.fromkeys(("ngram", "[ngram]", "ngram_gpu"), "ngram"),
    **dict.fromkeys(("mtp", "deepseek_mtp", "qwen3_next_mtp"), "mtp"),
}
_WITHOUT_EFFECT = (
    *("draft_tensor_parallel_size", "draft_sample_method", "max_model_len", "enforce_eager", "parallel_drafting"),
    *("disable_padded_drafter_batch", "use_local_argmax_reduction", "attention_backend", "moe_backend"),
)


class _Given(msgspec.Struct, kw_only=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=_MOST_DRAFTS)] | None = None
    prompt_lookup_min: _Length | None = None
    prompt_lookup_max: _Length | None = None
    disable_by_batch_size: Annotated[int, Meta(ge=1)] | None = None
    rejection_sample_method: str = "standard"


class Speculation(msgspec.Struct, frozen=True, kw_only=True):
    method: str
    drafts: int
    lookup: range
    """The lengths of n-gram to look for."""
    most_rows: int | None


def _refuse(problem: str) -> EngineError:
    return EngineError(f"--speculative-config: {problem}")


def _convert(values: dict[str, Any]) -> _Given:
    for key in values.keys() - {*_Given.__struct_fields__, *_WITHOUT_EFFECT}:
        nearest = difflib.get_close_matches(key, _Given.__struct_fields__, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
        raise _refuse(f"{key!r} is not supported. {hint}")
    try:
        return msgspec.convert({key: value for key, value in values.items() if value is not None}, _Given)
    except msgspec.ValidationError as error:
        raise _refuse(f"{error}. Correct it.") from None


def read_speculation(values: dict[str, Any], model: str) -> Speculation | None:
    if not values:
        return None
    given = _convert(values)
    named = given.method or given.model
    if not (method := _METHODS.get(named or "")):
        problem = f"{named!r} is not supported" if named else "it names no method"
        raise _refuse(f'{problem}. Set "method" to "ngram" or "mtp".')
    if given.model not in (None, model) and _METHODS.get(given.model or "") != method:
        raise _refuse(f'{method} uses no other model, such as {given.model}. Leave "model" out.')
    if given.rejection_sample_method not in ("standard", "strict"):
        raise _refuse('drafts are always verified exactly. Leave "rejection_sample_method" out.')
    if method == "ngram" and not given.num_speculative_tokens:
        raise _refuse('ngram needs "num_speculative_tokens". Try 3.')
    if method != "ngram" and (given.prompt_lookup_min or given.prompt_lookup_max):
        raise _refuse("prompt_lookup_min and prompt_lookup_max are for ngram. Leave them out.")
    longest = given.prompt_lookup_max or given.prompt_lookup_min or _USUAL_LOOKUP
    if not (lookup := range(given.prompt_lookup_min or longest, longest + 1)):
        raise _refuse("prompt_lookup_min is more than prompt_lookup_max. Lower it.")
    drafts = given.num_speculative_tokens or 1
    return Speculation(method=method, drafts=drafts, lookup=lookup, most_rows=given.disable_by_batch_size)


def note_unused(values: dict[str, Any]) -> None:
    for key in _WITHOUT_EFFECT:
        if values.get(key) is not None:
            log.info("%s has no effect in --speculative-config: drafting runs as the model does.", key)
