"""What a quantized matrix means, and random ones for tests and dummy models."""

import torch
from torch import Tensor

from engine.spec.weights import Matrix, WeightFormat

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CODE_SPREAD = {"fp8": 64.0, "int4": 5.0, "mxfp4": 3.0}  # of the codes that `randomize` draws


def dequantize(matrix: Matrix, form: WeightFormat, dtype: torch.dtype) -> Tensor:
    """Of one [rows, columns] matrix."""
    values, scales, zero_points, groups = matrix.tensors
    if scales is None:
        return values.to(dtype)
    if form.kind != "fp8":
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)
    rows, columns = values.shape
    if groups is None:
        groups = torch.arange(columns, device=values.device) // (form.group or columns)

    def spread(grid: Tensor) -> Tensor:
        return grid.float().index_select(1, groups).repeat_interleave(form.block_rows, dim=0)[:rows]

    if form.kind == "mxfp4":
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=values.device)
        return (table[values.int()] * spread((scales.float() - 127).exp2())).to(dtype)
    offset = 0 if form.kind == "fp8" else 8 if zero_points is None else spread(zero_points)
    return ((values.float() - offset) * spread(scales)).to(dtype)


def randomize(matrix: Matrix, form: WeightFormat, spread: float, generator: torch.Generator) -> Matrix:
    """Fills it in place, so that the weights have about this standard deviation."""
    values, scales, zero_points, groups = matrix.tensors
    if scales is None:
        values.normal_(0, spread, generator=generator)
        return matrix
    codes = values.view(torch.uint8).random_(generator=generator)
    if form.kind == "fp8":
        codes &= 0xF7  # no NaN
    sizes = torch.empty_like(scales, dtype=torch.float32).uniform_(0.5, 1.5, generator=generator)
    sizes *= spread / _CODE_SPREAD[form.kind]
    scales.copy_(sizes.log2().round() + 127 if form.kind == "mxfp4" else sizes)
    if zero_points is not None:
        zero_points.random_(5, 11, generator=generator)
    if groups is not None:
        groups.random_(0, scales.shape[-1], generator=generator)
    return matrix
