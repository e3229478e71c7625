"""PEFT's adapter_config.json: the keys that are honoured, and why others are refused."""

import difflib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from engine.model.checkpoint.settings import read_object
from engine.model.lora.files import CONFIG, is_hub_name
from engine.model.lora.names import has_suffix
from engine.utils.console import log
from engine.utils.errors import EngineError

MERGE = "Merge it into its base model with PEFT's merge_and_unload, and serve that."

_T = TypeVar("_T")
_Rank = Annotated[int, msgspec.Meta(ge=1)]
# They describe the training or the file, or only qualify a key that is checked.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "task_type", "runtime_config", "lora_dropout"),
    *("fan_in_fan_out", "layers_pattern", "megatron_config", "megatron_core", "qalora_group_size", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "ensure_weight_tying"),
}
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "lora_bias": "biases of its own",
    "modules_to_save": "whole modules of its own",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "weights for experts",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# What a quantized or re-uploaded copy adds to its model's name.
_COPY_MARKS = re.compile(
    r"^meta-|[-_.](fp8|fp16|bf16|awq|gptq|bnb|unsloth|quantized|autoround|nvfp4|mxfp\d|int\d|\dbit|w\da\d+|hf)\b.*"
)


class AdapterSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that decide what an adapter computes. Modules go by their names in transformers."""

    r: _Rank
    lora_alpha: float
    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would apply the adapter's weights for this module."""
        if self.exclude_modules and _matches(self.exclude_modules, module):
            return False
        if self.target_modules in (None, "all-linear"):
            return True
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        by_suffix = isinstance(self.target_modules, list) and module not in self.target_modules
        if layers and by_suffix and layer_index(module) not in layers:
            return False
        return _matches(self.target_modules or [], module)


def layer_index(module: str) -> int:
    """The index of the block that a module is in, or -1."""
    return next((int(part) for part in module.split(".") if part.isdecimal()), -1)


def _matches(wanted: list[str] | str, module: str) -> bool:
    return bool(re.fullmatch(wanted, module)) if isinstance(wanted, str) else has_suffix(module, wanted)


def _by_pattern(patterns: Mapping[str, _T], module: str, default: _T) -> _T:
    """The value of the first regular expression that matches the last parts of the module's name."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def read_settings(path: Path, max_rank: int) -> AdapterSettings:
    values = {key: value for key, value in read_object(path).items() if value is not None}
    if (kind := values.get("peft_type", "LORA")) != "LORA":
        raise EngineError(f"Its peft_type is {kind!r}, not 'LORA'. Correct that if it is a slip. Otherwise: {MERGE}")
    _refuse_other_keys(values)
    try:
        settings = msgspec.convert(values, AdapterSettings)
    except msgspec.ValidationError as error:
        raise EngineError(f"{path.name}: {error}. Correct it.") from None
    if settings.bias != "none":
        raise EngineError(f'It trains the biases ("bias": "{settings.bias}"), which is not supported. {MERGE}')
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise EngineError(
            f"Its init_lora_weights is {settings.init_lora_weights}, which changes the base model's weights too. "
            f"Save it with path_initial_model_for_weight_conversion, if PEFT allows that for it. Otherwise: {MERGE}"
        )
    if (rank := max([settings.r, *settings.rank_pattern.values()])) > max_rank:
        raise EngineError(f"Its rank {rank} is above the limit of {max_rank}. Pass --max-lora-rank {rank}.")
    named = [each for each in (settings.target_modules, settings.exclude_modules) if isinstance(each, str)]
    for pattern in (*named, *settings.rank_pattern, *settings.alpha_pattern):
        try:
            re.compile(f"({pattern})" if pattern not in named else pattern)
        except re.error as error:
            raise EngineError(f"{path.name}: {pattern!r} is not a regular expression ({error}). Correct it.") from None
    return settings


def _refuse_other_keys(values: Mapping[str, Any]) -> None:
    known = (*AdapterSettings.__struct_fields__, *_WITHOUT_EFFECT, *_UNSUPPORTED)
    for key, value in values.items():
        if value is False or value in ([], {}):  # each release of PEFT writes more options that are off
            continue
        if key in _UNSUPPORTED:
            raise EngineError(f"It uses {_UNSUPPORTED[key]} ({key}), which is not supported. {MERGE}")
        if key not in known:
            nearest = difflib.get_close_matches(key.strip().lower(), known, n=1, cutoff=0.8)
            advice = f"Remove it if it only affects training. Otherwise: {MERGE}"
            if nearest:
                advice = f"Did you mean {nearest[0]!r}?"
            raise EngineError(f"It sets {key!r}, an unknown option that may change its results. {advice}")


def check_base_name(trained_on: str | None, model: str) -> None:
    """Refuses an adapter that names another hub model than `model`. A folder's name proves nothing, and only warns."""
    if not trained_on or _plain_name(trained_on) == _plain_name(model):
        return
    if is_hub_name(trained_on) and is_hub_name(model):
        raise EngineError(
            f"It was trained on {trained_on}, and the model is {model}. Serve that one. If they are the same, give "
            f'the adapter the base_model_name "{model}", or correct base_model_name_or_path in its {CONFIG}.'
        )
    log.warning("An adapter that was trained on %s is applied to %s. Check that they are the same.", trained_on, model)


def _plain_name(model: str) -> str:
    return _COPY_MARKS.sub("", Path(model).name.lower())
