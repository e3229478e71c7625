"""The bundled quantization methods, as an ordinary plugin. Each refuses the settings that it does not know."""

import fnmatch
import re
from collections.abc import Callable

from engine.model.quantization.builtin_encodings import Awq, Fp8, Gptq, PackedInt4
from engine.model.quantization.encodings import UNQUANTIZED, Encoding, RowMajor
from engine.model.quantization.rules import Json, Rules, every_module, ignore_rules, module_names, require_setting
from engine.spec.hooks import hookimpl
from engine.spec.quantization import QuantizationMethod
from engine.spec.weights import WeightFormat
from engine.utils.errors import EngineError

api_version = 1


def _refuse_rotation(online: object, key: str) -> None:
    """Refuses weights that need rotated activations. They would load without complaint, and give nonsense."""
    if online:
        raise EngineError(
            f"config.json: the quantization's {key} rotates activations at run time, which is not supported. "
            "Use a checkpoint that was quantized without online rotations."
        )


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
    require_setting(values, "fmt", None, "e4m3", "float8_e4m3fn")
    require_setting(values, "weight_scale_semantics", None)  # GPTQModel's scales have the usual name, but divide
    encoding = _fp8_encoding(values.get("weight_block_size"), fp8_inputs=True)
    return [*ignore_rules(values, "modules_to_not_convert", "ignored_layers"), (every_module, encoding)]


def _with_overrides(values: Json, encoding: Callable[[Json], Encoding]) -> Rules:
    """Rules with GPTQModel's `dynamic`, which maps expressions to other settings, or after "-:" to no quantization."""
    _refuse_rotation(values.get("rotation"), "rotation")
    rules = ignore_rules(values, "modules_to_not_convert")
    for pattern, changes in (values.get("dynamic") or {}).items():
        own = UNQUANTIZED if pattern.startswith("-:") else encoding(values | changes)
        rules.append((re.compile(re.sub(r"^[-+]:", "", pattern)).match, own))
    return [*rules, (every_module, encoding(values))]


def _awq(values: Json) -> Encoding:
    require_setting(values, "bits", 4)
    require_setting(values, "zero_point", None, True)
    require_setting(values, "pack_method", None, "reorder")  # Quark can write the same shapes in plain order
    for key in ("version", "format", "checkpoint_format"):
        require_setting(values, key, None, "gemm", "GEMM")
    return Awq(WeightFormat("int4", _group(values, 128), zero_points=True))


def _gptq(values: Json) -> Encoding:
    require_setting(values, "bits", 4)
    require_setting(values, "pack_dtype", None, "int32")
    require_setting(values, "is_marlin_format", None, False)
    for key in ("format", "checkpoint_format"):
        require_setting(values, key, None, "gptq", "gptq_v2")
    versions = {values.get("format"), values.get("checkpoint_format")}
    if {"gptq", "gptq_v2"} <= versions:
        raise ValueError("format and checkpoint_format disagree")
    group = _group(values, 128)
    form = WeightFormat("int4", group, zero_points=True, scattered=bool(group and values.get("desc_act")))
    return Gptq(form, zero_offset=int("gptq_v2" not in versions))


def _compressed_scheme(scheme: Json, model_format: str | None) -> Encoding:
    if not (weights := scheme.get("weights")):
        return UNQUANTIZED
    weights = weights | {
        "format": scheme.get("format") or model_format,
        "bits": f"{weights['type']}{weights['num_bits']}",
    }
    require_setting(weights, "bits", "int4", "float8", "float4")
    if weights["bits"] == "int4":
        require_setting(weights, "format", "pack-quantized")
        require_setting(weights, "strategy", "group", "channel")
        act_order = weights.get("actorder") in ("group", "dynamic", True)
        group, zero_points = _group(weights), not weights.get("symmetric", True)
        return PackedInt4(WeightFormat("int4", group, zero_points=zero_points, scattered=bool(group and act_order)))
    require_setting(weights, "symmetric", None, True)
    fp8_inputs = (scheme.get("input_activations") or {}).get("type") == "float"
    if weights["bits"] == "float8":
        require_setting(weights, "format", "float-quantized", "naive-quantized")
        require_setting(weights, "strategy", "tensor", "channel", "block")
        return _fp8_encoding(weights.get("block_structure"), fp8_inputs)
    require_setting(weights, "format", "mxfp4-pack-quantized")
    require_setting(weights, "group_size", 32)
    return RowMajor(WeightFormat("mxfp4", 32, fp8_inputs=fp8_inputs), "weight_packed")


def _compressed_tensors(values: Json) -> Rules:
    transforms = (values.get("transform_config") or {}).get("config_groups") or {}
    places = {step["location"] for scheme in transforms.values() for step in scheme["apply"]}
    _refuse_rotation(places - {"weight_input", "weight_output"}, "transform_config")  # those two are in the weights
    require_setting(values.get("sparsity_config") or {}, "format", None, "dense")
    require_setting(values, "quantization_status", None, "compressed", "frozen")
    if cache := values.get("kv_cache_scheme"):
        kind = f"{cache['type']}{cache['num_bits']} by {cache.get('strategy') or 'tensor'}"
        require_setting({"kv_cache_scheme": kind}, "kv_cache_scheme", "float8 by tensor")
        require_setting(cache, "symmetric", None, True)
    targets: dict[str, Encoding] = {}
    for scheme in (values.get("config_groups") or {}).values():
        targets |= dict.fromkeys(module_names(scheme, "targets"), _compressed_scheme(scheme, values.get("format")))
    # The library's precedence, whatever the groups' order: whole names, expressions alphabetically, the class.
    rules = ignore_rules(values, "ignore")
    for encoding in dict.fromkeys(targets.values()):
        rules.append(({name for name, own in targets.items() if own == encoding}.__contains__, encoding))
    rules += [(re.compile(name[3:]).match, targets[name]) for name in sorted(targets) if name.startswith("re:")]
    return [*rules, (every_module, targets.get("Linear", UNQUANTIZED))]


def _quark_scheme(scheme: Json) -> Encoding:
    require_setting(scheme, "bias", None)
    if not (weights := scheme.get("weight")):
        return UNQUANTIZED
    if isinstance(weights, list):  # quantized twice over, or with quantized scales
        weights = {"dtype": " then ".join(stage["dtype"] for stage in weights)}
    require_setting(weights, "dtype", "fp4", "fp8_e4m3")
    inputs = scheme.get("input_tensors")
    fp8_inputs = isinstance(inputs, dict) and inputs.get("dtype") in ("fp8_e4m3", "fp4")
    if weights["dtype"] == "fp4":
        require_setting(weights, "group_size", 32)
        require_setting(weights, "scale_format", "e8m0")
        require_setting(weights, "ch_axis", None, -1, 1)
        return RowMajor(WeightFormat("mxfp4", 32, fp8_inputs=fp8_inputs))
    require_setting(weights, "qscheme", "per_tensor", "per_channel", "per_block")
    require_setting(weights, "scale_format", None, "float32")
    if weights["qscheme"] == "per_channel":
        require_setting(weights, "ch_axis", 0)
    return _fp8_encoding(list(weights["block_size"]) if weights["qscheme"] == "per_block" else None, fp8_inputs)


def _quark(values: Json) -> Rules:
    require_setting(values.get("export") or {}, "weight_format", None, "real_quantized")
    steps = values.get("algo_config") or []
    for step in [steps] if isinstance(steps, dict) else steps:
        _refuse_rotation(any(step.get(key) for key in ("online_r1_rotation", "r3", "r4")), "algo_config")
    rules = ignore_rules(values, "exclude")
    for pattern, scheme in (values.get("layer_quant_config") or {}).items():
        rules.append((re.compile(fnmatch.translate(pattern)).match, _quark_scheme(scheme)))
    usual = (values.get("layer_type_quant_config") or {}).get("Linear") or values["global_quant_config"]
    return [*rules, (every_module, _quark_scheme(usual))]


@hookimpl
def engine_weight_formats() -> list[QuantizationMethod]:
    return [
        QuantizationMethod("fp8", _fp8),
        QuantizationMethod("awq", lambda values: _with_overrides(values, _awq)),
        QuantizationMethod("gptq", lambda values: _with_overrides(values, _gptq)),
        QuantizationMethod("compressed-tensors", _compressed_tensors),
        QuantizationMethod("quark", _quark),
    ]
