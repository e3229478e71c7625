"""A weight format: symmetric int8 in groups. With no kernel of its own, it runs on the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.plugin import (
    Encoding,
    Matrix,
    QuantizationMethod,
    RowMajor,
    WeightFormat,
    WeightKind,
    every_module,
    ignore_rules,
    require_setting,
)


class GroupedInt8(WeightKind):
    """A weight is its int8 code times its group's fp32 scale."""

    name = "grouped_int8"
    values_dtype = torch.int8
    scales_dtype = torch.float32

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        return matrix.values.float() * matrix.expand(matrix.scales, form)


def _rules(config: dict[str, Any]) -> list[tuple[Callable[[str], object], Encoding]]:
    """From config.json's quantization_config, how each module is stored. The first rule that matches counts."""
    require_setting(config, "bits", 8)
    stored = RowMajor(WeightFormat(GroupedInt8.name, config["group_size"]), values="weight", scales="weight_scale")
    return [*ignore_rules(config, "ignore"), (every_module, stored)]


GROUPED_INT8 = QuantizationMethod(
    "grouped-int8", _rules, kinds=[GroupedInt8()], examples=[WeightFormat(GroupedInt8.name, 32)]
)
