"""The bundled kinds of weight that a kernel must ask for, through the feature `new_kind`."""

from typing import ClassVar, cast

import torch
from torch import Tensor

from engine.spec.weights import E8M0_BIAS, Matrix, WeightFormat, WeightKind, weight_kind

INT8_OFFSET = 128


class Int8(WeightKind):
    """(code - zero point) × an fp32 scale. Zero points are kept 128 too large, as `Matrix` holds them unsigned."""

    name = "int8"
    values_dtype = torch.int8
    scales_dtype = torch.float32

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        zero_points = 0 if matrix.zero_points is None else matrix.expand(matrix.zero_points, form) - INT8_OFFSET
        return (matrix.values.float() - zero_points) * matrix.expand(matrix.scales, form)

    def randomize(self, matrix: Matrix, form: WeightFormat, std: float, generator: torch.Generator) -> None:
        if matrix.zero_points is not None:
            matrix.zero_points.random_(INT8_OFFSET - 40, INT8_OFFSET + 40, generator=generator)
        super().randomize(matrix, form, std, generator)


class Mxfp8(WeightKind):
    """An e4m3 code × 2 ** (scale - 127)."""

    name = "mxfp8"
    values_dtype = torch.float8_e4m3fn
    scales_dtype = torch.uint8

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        return matrix.values.float() * (matrix.expand(matrix.scales, form) - E8M0_BIAS).exp2()

    def randomize(self, matrix: Matrix, form: WeightFormat, std: float, generator: torch.Generator) -> None:
        scales = torch.empty_like(cast(Tensor, matrix.scales), dtype=torch.float32)
        weight_kind("fp8").randomize(Matrix(matrix.values, scales), form, std, generator)
        cast(Tensor, matrix.scales).copy_(scales.log2().round() + E8M0_BIAS)


class Nvfp4(WeightKind):
    """An e2m1 code × an e4m3 scale × an fp32 global scale, which is the same for all rows of one stored weight."""

    name = "nvfp4"
    columns_per_value = 2
    scales_dtype = torch.float8_e4m3fn
    extras: ClassVar[dict[str, int]] = {"global_scale": 1}

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        ones = torch.full_like(matrix.values[:, :1], E8M0_BIAS)
        codes = weight_kind("mxfp4").dequantize(Matrix(matrix.values, ones), WeightFormat("mxfp4"))
        return codes * (matrix.expand(matrix.scales, form) * matrix.extras["global_scale"])


KINDS = (Int8(), Mxfp8(), Nvfp4())
