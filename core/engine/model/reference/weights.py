"""Dequantizing a matrix, and filling one with random weights for tests and dummy models."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.spec.weights import Matrix, WeightFormat, kind_owner, weight_kind
from engine.utils.errors import EngineError


def dequantize(matrix: Matrix, form: WeightFormat, dtype: torch.dtype) -> Tensor:
    """The weights of one matrix, as [rows, columns]."""
    if form.kind == "dense":
        return matrix.values.to(dtype)
    kind = weight_kind(form.kind)
    with _naming_the_plugin(form, "dequantize"):
        weights = kind.dequantize(matrix, form)
        shape = [len(matrix.values), matrix.values.shape[1] * kind.columns_per_value]
        if list(weights.shape) != shape:
            raise ValueError(f"it returned {list(weights.shape)}, not {shape}")
    return weights.to(dtype)


def randomize(matrix: Matrix, form: WeightFormat, std: float, generator: torch.Generator) -> Matrix:
    """Fills a matrix in place, so that its weights have about this standard deviation."""
    if matrix.scales is None:
        matrix.values.normal_(0, std, generator=generator)
        return matrix
    if matrix.zero_points is not None:
        matrix.zero_points.random_(5, 11, generator=generator)
    if matrix.groups is not None:
        matrix.groups.random_(0, matrix.scales.shape[-1], generator=generator)
    with _naming_the_plugin(form, "randomize"):
        weight_kind(form.kind).randomize(matrix, form, std, generator)
    return matrix


@contextmanager
def _naming_the_plugin(form: WeightFormat, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        plugin = kind_owner(form.kind)
        if plugin is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise EngineError(
            f"Plugin {plugin} cannot {action} {form.describe()} weights: {type(error).__name__}: {error}. "
            "Correct its WeightKind."
        ) from error
