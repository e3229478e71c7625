"""Reads `quantization_config`, and says how each weight is stored. What it does not know, it refuses."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from engine.checkpoint.stored import Stored
from engine.errors import EngineError
from engine.ops.weights import WeightFormat
from engine.quantization.encodings import Awq, Dense, Encoding, Fp8, Gptq, Mxfp4, PackedInt4

Json = dict[str, Any]
Rules = list[tuple[list[str], Encoding]]
"""Patterns for module names, and how those modules are stored. The first that matches counts."""

# Calibration for activations. They are either left in 16 bits or scaled as they come.
UNUSED = ("*input_scale", "*activation_scale", "*input_zero_point", "*.q_scale", "*.prob_scale", "*q_proj.output_scale")
_EVERYTHING = ["*"]
_DENSE = Dense()


def _require(values: Json, key: str, *allowed: object) -> None:
    if values.get(key) not in allowed:
        supported = " or ".join(repr(each) for each in allowed if each is not None) or "leaving it out"
        raise EngineError(
            f"config.json: quantization with {key}={values.get(key)!r} is not supported, only {supported}. "
            "Use another checkpoint of this model."
        )


def _group(values: Json) -> int:
    size = values.get("group_size")
    if size is not None and (not isinstance(size, int) or size == 0 or size < -1):
        raise ValueError(f"group_size is {size!r}")
    return max(size or 0, 0)


def _fp8_encoding(block: list[int] | None, fp8_inputs: bool) -> Fp8:
    rows, columns = block or (1, 0)
    if block and min(rows, columns) < 1:
        raise ValueError(f"the block size is {block}")
    return Fp8(WeightFormat("fp8", group=columns, block_rows=rows, fp8_inputs=fp8_inputs))


def _fp8(values: Json) -> Rules:
    _require(values, "fmt", None, "e4m3")
    kept = [name for key in ("modules_to_not_convert", "ignored_layers") for name in values.get(key) or []]
    return [(kept, _DENSE), (_EVERYTHING, _fp8_encoding(values.get("weight_block_size"), fp8_inputs=True))]


def _awq(values: Json) -> Rules:
    _require(values, "bits", 4)
    _require(values, "version", None, "gemm", "GEMM")
    _require(values, "zero_point", None, True)
    form = WeightFormat("int4", _group({"group_size": 128} | values), zero_points=True)
    return [(values.get("modules_to_not_convert") or [], _DENSE), (_EVERYTHING, Awq(form))]


def _gptq(values: Json) -> Rules:
    _require(values, "bits", 4)
    _require(values, "pack_dtype", None, "int32")
    values = {"checkpoint_format": values.get("format"), "group_size": 128} | values
    _require(values, "checkpoint_format", None, "gptq", "gptq_v2")
    dynamic = values.get("dynamic") or {}
    _require({"dynamic": [key for key in dynamic if not key.startswith("-:")] or None}, "dynamic", None)
    group = _group(values)
    form = WeightFormat("int4", group, zero_points=True, scattered=bool(group and values.get("desc_act")))
    encoding = Gptq(form, zero_offset=int(values["checkpoint_format"] != "gptq_v2"))
    return [([f"re:{key[2:]}" for key in dynamic], _DENSE), (_EVERYTHING, encoding)]


def _compressed_tensors(values: Json) -> Rules:
    # Rotations and sparse storage would load without complaint, and give nonsense.
    _require(values, "transform_config", None, {})
    _require(values.get("sparsity_config") or {}, "format", None, "dense")
    _require(values, "quantization_status", None, "compressed", "frozen")
    rules: Rules = []
    for scheme in values.get("config_groups", {}).values():
        if not (weights := scheme.get("weights")):
            continue
        weights = weights | {
            "format": scheme.get("format") or values.get("format"),
            "bits": f"{weights['type']}{weights['num_bits']}",
        }
        _require(weights, "bits", "int4", "float8", "float4")
        encoding: Encoding
        if weights["bits"] == "int4":
            _require(weights, "format", "pack-quantized")
            _require(weights, "strategy", "group", "channel")
            scattered = weights.get("actorder") in ("group", "dynamic", True)
            zero_points = not weights.get("symmetric", True)
            encoding = PackedInt4(WeightFormat("int4", _group(weights), zero_points=zero_points, scattered=scattered))
        elif weights["bits"] == "float8":
            _require(weights, "format", "float-quantized", "naive-quantized")
            _require(weights, "strategy", "tensor", "channel", "block")
            encoding = _fp8_encoding(weights.get("block_structure"), bool(scheme.get("input_activations")))
        else:
            _require(weights, "format", "mxfp4-pack-quantized")
            encoding = Mxfp4(WeightFormat("mxfp4", 32), "weight_packed")
        rules.append((_EVERYTHING if "Linear" in scheme["targets"] else scheme["targets"], encoding))
    return [(values.get("ignore") or [], _DENSE), *sorted(rules, key=lambda rule: rule[0] is _EVERYTHING)]


def _quark(values: Json) -> Rules:
    def encoding(scheme: Json) -> Encoding:
        if not (weights := scheme.get("weight")):
            return _DENSE
        _require(weights, "dtype", "fp4", "fp8_e4m3")
        if weights["dtype"] == "fp8_e4m3":
            _require(weights, "qscheme", "per_tensor", "per_channel")
            _require(weights, "ch_axis", None, 0)
            return _fp8_encoding(None, bool(scheme.get("input_tensors")))
        _require(weights, "group_size", 32)
        _require(weights, "scale_format", "e8m0")
        return Mxfp4(WeightFormat("mxfp4", 32))

    _require(values.get("export") or {}, "weight_format", None, "real_quantized")
    _require(values, "layer_type_quant_config", None, {})
    online = [step for step in values.get("algo_config") or [] if step.get("online_r1_rotation") or step.get("r4")]
    _require({"algo_config": "online rotation" if online else None}, "algo_config", None)
    special = [([pattern], encoding(scheme)) for pattern, scheme in (values.get("layer_quant_config") or {}).items()]
    return [(values.get("exclude") or [], _DENSE), *special, (_EVERYTHING, encoding(values["global_quant_config"]))]


_METHODS: dict[str, Callable[[Json], Rules]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A plain pattern names a module, a parent of it, or a run of the parts of its name."""
    plain = {pattern for pattern in patterns if not pattern.startswith("re:") and "*" not in pattern}
    others = [p[3:] if p.startswith("re:") else fnmatch.translate(p) for p in patterns if p not in plain]
    expression = re.compile("|".join(f"(?:{each})" for each in others) or "(?!)")
    lengths = {pattern.count(".") + 1 for pattern in plain}

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start : start + length]) for length in lengths for start in range(len(parts)))
        return bool(expression.match(module)) or not plain.isdisjoint(runs)

    return matches


class Quantization:
    """With `held`, the checkpoint's tensor names, those decide. Lists of exceptions are spelled too many ways."""

    def __init__(self, values: Json | None = None, held: Collection[str] = ()) -> None:
        self.held = held
        try:
            if values:
                _require(values, "quant_method", *_METHODS)
            rules = _METHODS[values["quant_method"]](values) if values else []
            self._rules = [(_matcher(patterns), encoding) for patterns, encoding in rules]
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise EngineError(f"config.json: quantization_config is malformed ({error!r}). Correct it.") from None

    def encoding(self, weight: Stored, *, usually_dense: bool = False) -> Encoding:
        module = weight.name.removesuffix(".weight")
        matching = (encoding for matches, encoding in self._rules if matches(module))
        if not self.held:
            return _DENSE if usually_dense else next(matching, _DENSE)
        for encoding in matching:
            if encoding is not _DENSE and encoding.tensors(weight, self.held)["scales"].name in self.held:
                return encoding
        return _DENSE
