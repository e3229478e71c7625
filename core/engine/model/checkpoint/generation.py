"""What generation_config.json, and the options that change it, say about sampling."""

from pathlib import Path
from typing import Any, NamedTuple

from engine.config.options import Options
from engine.config.sampling_params import SamplingParams
from engine.model.checkpoint.source import Source
from engine.utils.console import log
from engine.utils.errors import EngineError, RequestError

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These shape the response, so only a request sets them. The operator can give any other field a default.
_OF_THE_REQUEST = ("n", "logprobs", "prompt_logprobs", "structured_outputs", "detokenize")
_SETTABLE = tuple(name for name in SamplingParams.__dataclass_fields__ if name not in _OF_THE_REQUEST)
_LENGTH = "max_new_tokens"


class GenerationDefaults(NamedTuple):
    sampling: dict[str, Any]
    """Defaults for `SamplingParams`."""
    longest: int | None
    """The cap on any reply's length. Only the operator can set this, not the checkpoint."""


def read_suggested(options: Options, own: dict[str, Any]) -> GenerationDefaults:
    """The sampling defaults, from the options and `own`, the checkpoint's generation_config.json."""
    choice, chosen = options.generation_config, options.override_generation_config
    if unknown := sorted(chosen.keys() - {*_SETTABLE, _LENGTH}):
        known = ", ".join((*_SETTABLE, _LENGTH))
        raise EngineError(f"--override-generation-config cannot set {unknown[0]}. It takes: {known}.")
    if choice not in ("auto", "vllm"):
        if not Path(choice, "generation_config.json").expanduser().is_file():
            raise EngineError(f"{choice} is no folder with a generation_config.json. Name one, or auto or vllm.")
        chosen = Source(choice).read_json("generation_config.json") | chosen
    values = ({name: own[name] for name in _SAMPLING if name in own} if choice == "auto" else {}) | chosen
    sampling = {name: values[name] for name in _SETTABLE if values.get(name) is not None}
    try:
        SamplingParams(**dict[str, Any](max_tokens=None) | sampling)
        SamplingParams(max_tokens=values.get(_LENGTH))
    except RequestError as error:
        field = _LENGTH if error.field == "max_tokens" and "max_tokens" not in sampling else error.field
        cause = str(error).replace("max_tokens", _LENGTH) if field == _LENGTH else str(error)
        if field in options.override_generation_config:
            raise EngineError(f"--override-generation-config: {cause} Correct it.") from None
        raise EngineError(f"generation_config.json: {cause} Correct it, or pass --generation-config vllm.") from None
    if shown := sampling | ({_LENGTH: values[_LENGTH]} if values.get(_LENGTH) else {}):
        log.info("Sampling defaults from generation_config.json: %s", shown)
    return GenerationDefaults(sampling, values.get(_LENGTH))
