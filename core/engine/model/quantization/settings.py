"""Reads `quantization_config`, and says how each weight is stored. What it does not know, it refuses."""

import fnmatch
import re
from collections.abc import Callable, Collection
from typing import Any

from engine.model.checkpoint.stored import Stored
from engine.model.quantization.encodings import Awq, Dense, Encoding, Fp8, Gptq, Mxfp4, PackedInt4
from engine.spec.weights import WeightFormat
from engine.utils.errors import EngineError

Json = dict[str, Any]
Rules = list[tuple[Callable[[str], object], Encoding]]
"""A test of a module's name, and how such modules are stored. The first that matches counts."""

# Calibration for activations. They are either left in 16 bits or scaled as they come.
UNUSED = (
    *("*input_scale", "*output_scale", "*activation_scale", "*.q_scale", "*.prob_scale"),
    *("*input_zero_point", "*output_zero_point", "*.[qkv]_zero_point"),
)
_EVERYTHING = re.compile("").match
_DENSE = Dense()


def _require(values: Json, key: str, *allowed: object) -> None:
    if values.get(key) not in allowed:
        supported = " or ".join(repr(each) for each in allowed if each not in (None, {})) or "leaving it out"
        raise EngineError(
            f"config.json: quantization with {key}={values.get(key)!r} is not supported, only {supported}. "
            "Use another checkpoint of this model."
        )


def _refuse_rotation(online: object, key: str) -> None:
    """Such weights would load without complaint, and give nonsense."""
    if online:
        raise EngineError(
            f"config.json: the quantization's {key} rotates activations at run time, which is not supported. "
            "Use a checkpoint that was quantized without online rotations."
        )


def _names(values: Json, key: str) -> list[str]:
    names = values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} is not a list of names")
    return names


def _exceptions(values: Json, *keys: str) -> Rules:
    """Read loosely: a plain name is a module's, a parent's, or a run of the parts of either."""
    patterns = [name for key in keys for name in _names(values, key)]
    plain = {pattern for pattern in patterns if not pattern.startswith("re:") and "*" not in pattern}
    others = [re.compile(p[3:] if p.startswith("re:") else fnmatch.translate(p)) for p in patterns if p not in plain]
    lengths = {pattern.count(".") + 1 for pattern in plain}

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start : start + length]) for length in lengths for start in range(len(parts)))
        return any(each.match(module) for each in others) or not plain.isdisjoint(runs)

    return [(matches, _DENSE)]


def _group(values: Json, default: int | None = None) -> int:
    size = values.get("group_size", default)
    if size is not None and (type(size) is not int or size == 0 or size < -1):
        raise ValueError(f"group_size is {size!r}")
    return max(size or 0, 0)


def _fp8_encoding(block: list[int] | None, fp8_inputs: bool) -> Fp8:
    if block is not None and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise ValueError(f"the block size is {block!r}")
    rows, columns = block or (1, 0)
    return Fp8(WeightFormat("fp8", group=columns, block_rows=rows, fp8_inputs=fp8_inputs))


def _fp8(values: Json) -> Rules:
    _require(values, "fmt", None, "e4m3")
    _require(values, "weight_scale_semantics", None)  # GPTQModel's scales have the usual name, but divide
    encoding = _fp8_encoding(values.get("weight_block_size"), fp8_inputs=True)
    return [*_exceptions(values, "modules_to_not_convert", "ignored_layers"), (_EVERYTHING, encoding)]


def _with_overrides(values: Json, encoding: Callable[[Json], Encoding]) -> Rules:
    """GPTQModel's `dynamic` maps expressions to changed settings, or with "-:" to none at all."""
    _refuse_rotation(values.get("rotation"), "rotation")
    rules = _exceptions(values, "modules_to_not_convert")
    for pattern, changes in (values.get("dynamic") or {}).items():
        own = _DENSE if pattern.startswith("-:") else encoding(values | changes)
        rules.append((re.compile(re.sub(r"^[-+]:", "", pattern)).match, own))
    return [*rules, (_EVERYTHING, encoding(values))]


def _awq(values: Json) -> Encoding:
    _require(values, "bits", 4)
    _require(values, "zero_point", None, True)
    _require(values, "pack_method", None, "reorder")  # Quark can write the same shapes in plain order
    for key in ("version", "format", "checkpoint_format"):
        _require(values, key, None, "gemm", "GEMM")
    return Awq(WeightFormat("int4", _group(values, 128), zero_points=True))


def _gptq(values: Json) -> Encoding:
    _require(values, "bits", 4)
    _require(values, "pack_dtype", None, "int32")
    _require(values, "is_marlin_format", None, False)
    for key in ("format", "checkpoint_format"):
        _require(values, key, None, "gptq", "gptq_v2")
    versions = {values.get("format"), values.get("checkpoint_format")}
    if {"gptq", "gptq_v2"} <= versions:
        raise ValueError("format and checkpoint_format disagree")
    group = _group(values, 128)
    form = WeightFormat("int4", group, zero_points=True, scattered=bool(group and values.get("desc_act")))
    return Gptq(form, zero_offset=int("gptq_v2" not in versions))


def _compressed_scheme(scheme: Json, model_format: str | None) -> Encoding:
    if not (weights := scheme.get("weights")):
        return _DENSE
    weights = weights | {
        "format": scheme.get("format") or model_format,
        "bits": f"{weights['type']}{weights['num_bits']}",
    }
    _require(weights, "bits", "int4", "float8", "float4")
    if weights["bits"] == "int4":
        _require(weights, "format", "pack-quantized")
        _require(weights, "strategy", "group", "channel")
        scattered = weights.get("actorder") in ("group", "dynamic", True)
        group, zero_points = _group(weights), not weights.get("symmetric", True)
        return PackedInt4(WeightFormat("int4", group, zero_points=zero_points, scattered=bool(group and scattered)))
    _require(weights, "symmetric", None, True)
    fp8_inputs = (scheme.get("input_activations") or {}).get("type") == "float"
    if weights["bits"] == "float8":
        _require(weights, "format", "float-quantized", "naive-quantized")
        _require(weights, "strategy", "tensor", "channel", "block")
        return _fp8_encoding(weights.get("block_structure"), fp8_inputs)
    _require(weights, "format", "mxfp4-pack-quantized")
    _require(weights, "group_size", 32)
    return Mxfp4(WeightFormat("mxfp4", 32, fp8_inputs=fp8_inputs), "weight_packed")


def _compressed_tensors(values: Json) -> Rules:
    transforms = (values.get("transform_config") or {}).get("config_groups") or {}
    places = {step["location"] for scheme in transforms.values() for step in scheme["apply"]}
    _refuse_rotation(places - {"weight_input", "weight_output"}, "transform_config")  # those two are in the weights
    _require(values.get("sparsity_config") or {}, "format", None, "dense")
    _require(values, "quantization_status", None, "compressed", "frozen")
    if cache := values.get("kv_cache_scheme"):
        kind = f"{cache['type']}{cache['num_bits']} by {cache.get('strategy') or 'tensor'}"
        _require({"kv_cache_scheme": kind}, "kv_cache_scheme", "float8 by tensor")
        _require(cache, "symmetric", None, True)
    targets: dict[str, Encoding] = {}
    for scheme in (values.get("config_groups") or {}).values():
        targets |= dict.fromkeys(_names(scheme, "targets"), _compressed_scheme(scheme, values.get("format")))
    # The library's precedence, whatever the groups' order: whole names, expressions alphabetically, the class.
    rules = _exceptions(values, "ignore")
    for encoding in dict.fromkeys(targets.values()):
        rules.append(({name for name, own in targets.items() if own == encoding}.__contains__, encoding))
    rules += [(re.compile(name[3:]).match, targets[name]) for name in sorted(targets) if name.startswith("re:")]
    return [*rules, (_EVERYTHING, targets.get("Linear", _DENSE))]


def _quark_scheme(scheme: Json) -> Encoding:
    _require(scheme, "bias", None)
    if not (weights := scheme.get("weight")):
        return _DENSE
    if isinstance(weights, list):  # quantized twice over, or with quantized scales
        weights = {"dtype": " then ".join(stage["dtype"] for stage in weights)}
    _require(weights, "dtype", "fp4", "fp8_e4m3")
    inputs = scheme.get("input_tensors")
    fp8_inputs = isinstance(inputs, dict) and inputs.get("dtype") in ("fp8_e4m3", "fp4")
    if weights["dtype"] == "fp4":
        _require(weights, "group_size", 32)
        _require(weights, "scale_format", "e8m0")
        _require(weights, "ch_axis", None, -1, 1)
        return Mxfp4(WeightFormat("mxfp4", 32, fp8_inputs=fp8_inputs))
    _require(weights, "qscheme", "per_tensor", "per_channel", "per_block")
    _require(weights, "scale_format", None, "float32")
    if weights["qscheme"] == "per_channel":
        _require(weights, "ch_axis", 0)
    return _fp8_encoding(list(weights["block_size"]) if weights["qscheme"] == "per_block" else None, fp8_inputs)


def _quark(values: Json) -> Rules:
    _require(values.get("export") or {}, "weight_format", None, "real_quantized")
    steps = values.get("algo_config") or []
    for step in [steps] if isinstance(steps, dict) else steps:
        _refuse_rotation(any(step.get(key) for key in ("online_r1_rotation", "r3", "r4")), "algo_config")
    rules = _exceptions(values, "exclude")
    for pattern, scheme in (values.get("layer_quant_config") or {}).items():
        rules.append((re.compile(fnmatch.translate(pattern)).match, _quark_scheme(scheme)))
    usual = (values.get("layer_type_quant_config") or {}).get("Linear") or values["global_quant_config"]
    return [*rules, (_EVERYTHING, _quark_scheme(usual))]


_METHODS: dict[str, Callable[[Json], Rules]] = {
    "fp8": _fp8,
    "awq": lambda values: _with_overrides(values, _awq),
    "gptq": lambda values: _with_overrides(values, _gptq),
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}


def check_named_method(named: str | None, values: Any) -> None:
    """`--quantization` chooses nothing. vLLM's names for it may also say which kernel to use, as awq_marlin does."""
    own = str(values.get("quant_method")) if isinstance(values, dict) and values else None
    method = re.sub(r"^auto_|_marlin$", "", (named or "").lower()).replace("_", "-")
    if named and own not in (("awq", "gptq") if method == "moe-wna16" else (method,)):
        found = f"is {own}" if own else "is not quantized, and weights are not quantized while they load"
        raise EngineError(f"--quantization says {named}, but the checkpoint {found}. Leave it out, or use another.")


class Quantization:
    """With `held`, the checkpoint's tensor names, those decide. Lists of exceptions are spelled too many ways."""

    def __init__(self, values: Json | None = None, held: Collection[str] = ()) -> None:
        self.held = held
        try:
            if values:
                _require(values, "quant_method", *_METHODS)
            self._rules = _METHODS[values["quant_method"]](values) if values else []
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise EngineError(f"config.json: quantization_config is malformed ({error!r}). Correct it.") from None

    def encoding(self, weight: Stored, *, usually_dense: bool = False) -> Encoding:
        module = weight.name.removesuffix(".weight")
        matching = (encoding for matches, encoding in self._rules if matches(module))
        if not self.held:
            return _DENSE if usually_dense else next(matching, _DENSE)
        own = next((encoding for encoding in matching if encoding is not _DENSE), _DENSE)
        return own if own is _DENSE or own.tensors(weight, self.held)["scales"].name in self.held else _DENSE
