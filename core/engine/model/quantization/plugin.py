"""The bundled quantization methods, as an ordinary plugin. Each refuses the settings that it does not know."""

import fnmatch
import re
from collections.abc import Callable

from engine.model.quantization.builtin_encodings import (
    Awq,
    ByteCodes,
    Fp8WhileLoading,
    Gptq,
    Nvfp4Tensors,
    PackQuantized,
)
from engine.model.quantization.encodings import UNQUANTIZED, Encoding, RowMajor
from engine.model.quantization.kinds import KINDS
from engine.model.quantization.rules import Json, Rules, every_module, ignore_rules, module_names, require_setting
from engine.spec.hooks import hookimpl
from engine.spec.quantization import QuantizationMethod
from engine.spec.weights import WeightFormat
from engine.utils.errors import EngineError

api_version = 1

_MXFP8 = WeightFormat("mxfp8", 32)
_NVFP4 = WeightFormat("nvfp4", 16)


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


def _fp8_encoding(block: list[int] | None, fp8_inputs: bool) -> Encoding:
    if block is not None and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise ValueError(f"the block size is {block!r}")
    rows, columns = block or (1, 0)
    return ByteCodes(WeightFormat("fp8", group=columns, block_rows=rows, fp8_inputs=fp8_inputs))


def _fp8(values: Json) -> Rules:
    if values.get("while_loading"):
        return [(every_module, Fp8WhileLoading())]
    require_setting(values, "fmt", None, "e4m3", "float8_e4m3fn")
    require_setting(values, "weight_scale_semantics", None)  # GPTQModel's scales have the usual name, but divide
    encoding = _fp8_encoding(values.get("weight_block_size"), fp8_inputs=True)
    return [*ignore_rules(values, "modules_to_not_convert", "ignored_layers"), (every_module, encoding)]


def _mxfp8(values: Json) -> Rules:
    require_setting(values, "weight_block_size", None, [1, 32])
    encoding = RowMajor(_MXFP8, scales="weight_scale_inv")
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
    require_setting(values, "bits", 4, 8)
    require_setting(values, "pack_dtype", None, "int32")
    require_setting(values, "is_marlin_format", None, False)
    for key in ("format", "checkpoint_format"):
        require_setting(values, key, None, "gptq", "gptq_v2")
    versions = {values.get("format"), values.get("checkpoint_format")}
    if {"gptq", "gptq_v2"} <= versions:
        raise ValueError("format and checkpoint_format disagree")
    group = _group(values, 128)
    act_order = bool(group and values.get("desc_act"))
    form = WeightFormat(f"int{values['bits']}", group, zero_points=True, scattered=act_order)
    return Gptq(form, zero_offset=int("gptq_v2" not in versions))


def _auto_round_layer(values: Json) -> Encoding:
    if values["bits"] >= 16:
        return UNQUANTIZED
    require_setting(values, "data_type", None, "int")
    packings = ("auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:auto_awq")
    require_setting(values, "packing_format", None, *packings)
    packing = values.get("packing_format") or "auto_round:auto_gptq"
    sizes = {"bits": values["bits"], "group_size": values["group_size"]}
    if packing == "auto_round:auto_awq":
        return _awq(sizes)
    return _gptq(sizes | {"format": "gptq" if packing == "auto_round:auto_gptq" else "gptq_v2"})


def _auto_round(values: Json) -> Rules:
    """`extra_config` has the settings that differ, by a module's name or an expression."""
    _refuse_rotation(values.get("rotation_config") or values.get("hadamard_config"), "rotation_config")
    own = {name: _auto_round_layer(values | changes) for name, changes in (values.get("extra_config") or {}).items()}
    rules = _by_name(own)
    rules += [(re.compile(name).search, encoding) for name, encoding in own.items() if re.search(r"[*+?^$(\[|]", name)]
    return [*rules, (every_module, _auto_round_layer(values))]


def _by_name(encodings: dict[str, Encoding]) -> Rules:
    """One rule for each encoding, however many modules are named."""
    names: dict[Encoding, set[str]] = {}
    for name, encoding in encodings.items():
        names.setdefault(encoding, set()).add(name)
    return [(own.__contains__, encoding) for encoding, own in names.items()]


def _modelopt_layer(values: Json) -> Encoding:
    algorithms = {
        "FP8": _fp8_encoding(None, fp8_inputs=True),
        "FP8_PER_CHANNEL_PER_TOKEN": _fp8_encoding(None, fp8_inputs=True),
        "FP8_PB_WO": _fp8_encoding([_group(values) or 128] * 2, fp8_inputs=False),
        "MXFP8": RowMajor(_MXFP8),
        "NVFP4": Nvfp4Tensors(_NVFP4),
        "W4A16_NVFP4": Nvfp4Tensors(_NVFP4),
        "W8A16": ByteCodes(WeightFormat("int8")),
    }
    require_setting(values, "quant_algo", *algorithms)
    return algorithms[values["quant_algo"]]


def _modelopt(values: Json) -> Rules:
    values = values.get("quantization") or values  # hf_quant_config.json nests its settings
    rules = ignore_rules(values, "ignore", "exclude_modules")
    if values.get("quant_algo") == "MIXED_PRECISION":
        layers = {name: _modelopt_layer(own) for name, own in values["quantized_layers"].items()}
        # All experts of a layer may be named by their parent.
        parents = _by_name({name: encoding for name, encoding in layers.items() if name.endswith(".experts")})
        return [*rules, *_by_name(layers), *((_of_an_expert(matches), encoding) for matches, encoding in parents)]
    return [*rules, (every_module, _modelopt_layer(values))]


def _of_an_expert(matches: Callable[[str], object]) -> Callable[[str], object]:
    return lambda module: matches("".join(module.partition(".experts")[:2]))


def _compressed_scheme(scheme: Json, model_format: str | None) -> Encoding:
    if not (weights := scheme.get("weights")):
        return UNQUANTIZED
    weights = weights | {
        "format": scheme.get("format") or model_format,
        "bits": f"{weights['type']}{weights['num_bits']}",
    }
    require_setting(weights, "bits", "int4", "int8", "float8", "float4")
    if weights["type"] == "int" and (weights["bits"] == "int4" or weights["format"] == "pack-quantized"):
        require_setting(weights, "format", "pack-quantized")
        require_setting(weights, "strategy", "group", "channel")
        group, zero_points = _group(weights), not weights.get("symmetric", True)
        act_order = bool(group) and weights.get("actorder") in ("group", "dynamic", True)
        return PackQuantized(WeightFormat(weights["bits"], group, zero_points=zero_points, scattered=act_order))
    require_setting(weights, "symmetric", None, True)
    if weights["bits"] == "int8":
        require_setting(weights, "format", "int-quantized", "naive-quantized")
        require_setting(weights, "strategy", "tensor", "channel")
        return ByteCodes(WeightFormat("int8"))
    fp8_inputs = (scheme.get("input_activations") or {}).get("type") == "float"
    if weights["bits"] == "float8":
        require_setting(weights, "format", "float-quantized", "naive-quantized", "mxfp8-quantized")
        if weights["format"] == "mxfp8-quantized":
            require_setting(weights, "group_size", 32)
            return RowMajor(_MXFP8)
        require_setting(weights, "strategy", "tensor", "channel", "block")
        return _fp8_encoding(weights.get("block_structure"), fp8_inputs)
    require_setting(weights, "format", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
    if weights["format"] == "nvfp4-pack-quantized":
        require_setting(weights, "group_size", 16)
        return Nvfp4Tensors(_NVFP4, "weight_packed", global_scale="weight_global_scale", divides=True)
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
    rules = ignore_rules(values, "ignore") + _by_name(targets)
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
        QuantizationMethod("auto-round", _auto_round),
        QuantizationMethod("compressed-tensors", _compressed_tensors, KINDS),
        QuantizationMethod("modelopt", _modelopt),
        QuantizationMethod("mxfp8", _mxfp8),
        QuantizationMethod("quark", _quark),
    ]
