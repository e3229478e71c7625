"""Encodings: how a checkpoint stores one weight [N, K], and how its tensors become a `Matrix`."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from engine.model.checkpoint.stored import FLOATS, Reader, Stored
from engine.spec.weights import DENSE, Matrix, WeightFormat, weight_kind

_SAFETENSORS_DTYPES = {
    torch.uint8: ("U8",),
    torch.int8: ("I8",),
    torch.int16: ("I16",),
    torch.int32: ("I32",),
    torch.float8_e4m3fn: ("F8_E4M3",),
    torch.float8_e5m2: ("F8_E5M2",),
}


def sibling(weight: Stored, suffix: str) -> str:
    """The name of another tensor of the same module. Stacked experts have no `.weight`."""
    if suffix == "weight":
        return weight.name
    if weight.expert is not None:
        return f"{weight.name}_{suffix.removeprefix('weight_')}"
    return weight.name.removesuffix("weight") + suffix


def covering(span: range, size: int) -> range:
    """The units of `size` that cover a span."""
    return range(span.start // size, -(-span.stop // size))


@dataclass(frozen=True)
class Encoding(ABC):
    """The tensors that a checkpoint stores for one weight. Weights that are fused must have equal encodings."""

    form: WeightFormat
    stores_zero_bias: ClassVar[bool] = False
    """Whether its tools may write a bias of zeros for a layer that has none."""
    quantizes: ClassVar[bool] = False
    """Whether it quantizes a dense weight while loading, and so needs no stored scales."""

    @abstractmethod
    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        """The tensors that stand for `weight`, by role. The weight counts as quantized if "scales" is stored.

        `held` names the checkpoint's tensors, if they are known.
        """

    @abstractmethod
    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        """The wanted rows of `weight`, with a row of scales for each. Only `values` is cut to the wanted columns.

        One call under `torch.vmap` may stand for the same projection of many experts.
        """

    def count_groups(self, weight: Stored) -> int:
        """The number of groups in a whole row."""
        return -(-weight.shape[-1] // (self.form.group or weight.shape[-1]))


@dataclass(frozen=True)
class Dense(Encoding):
    """An unquantized weight."""

    form: WeightFormat = DENSE

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        return {"values": weight}

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        return Matrix(reader.fetch(weight, dtype))


UNQUANTIZED = Dense()


@dataclass(frozen=True)
class RowMajor(Encoding):
    """A weight that is stored as its `Matrix` lies in memory. The fields are its tensors' names in the module.

    Each of its kind's `extras` is stored under its own name, once for the weight or once for each row.
    """

    values: str = "weight"
    scales: str = "weight_scale"
    zero_points: str = "weight_zero_point"

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        form = self.form
        kind = weight_kind(form.kind)
        rows, columns = weight.ranges
        *experts, outputs, inputs = weight.shape

        def grid(suffix: str, dtypes: tuple[str, ...]) -> Stored:
            shape = (*experts, -(-outputs // form.block_rows), self.count_groups(weight))
            return Stored(
                sibling(weight, suffix), shape, covering(rows, form.block_rows), None, weight.expert, kinds=dtypes
            )

        parts = {
            "values": Stored(
                sibling(weight, self.values),
                (*experts, outputs, inputs // kind.columns_per_value),
                rows,
                covering(columns, kind.columns_per_value),
                weight.expert,
                kinds=_SAFETENSORS_DTYPES.get(kind.values_dtype, FLOATS),
            )
        }
        if kind.scales_dtype == torch.uint8:
            parts["scales"] = grid(self.scales, ("U8", "F8_E8M0"))
        else:
            parts["scales"] = grid(self.scales, _SAFETENSORS_DTYPES.get(kind.scales_dtype or torch.float32, FLOATS))
        if form.zero_points:
            parts["zeros"] = grid(self.zero_points, ("U8",))
        for name, width in kind.extras.items():
            shapes = [(*experts, width), (*experts, outputs, width)]
            if width == 1:
                shapes.append(tuple(experts))
            parts[name] = Stored(sibling(weight, name), shapes[0], other_shapes=tuple(shapes))
        return parts

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        kind = weight_kind(self.form.kind)
        rows = weight.ranges[0]

        def by_row(grid: Tensor) -> Tensor:
            return grid.repeat_interleave(self.form.block_rows, dim=0)[rows.start % self.form.block_rows :][: len(rows)]

        scales = reader.fetch(parts["scales"])
        if kind.scales_dtype != torch.uint8:
            scales = scales.float()
        elif scales.dtype != torch.uint8:
            scales = scales.view(torch.uint8)
        zero_points = by_row(reader.fetch(parts["zeros"])) if self.form.zero_points else None
        extras = {}
        for name, width in kind.extras.items():
            whole = reader.fetch(parts[name], torch.float32)
            if weight.expert is not None:
                whole = whole[weight.expert]
            extras[name] = whole.reshape(-1, width).expand(weight.shape[-2], width)[rows.start : rows.stop]
        return Matrix(reader.fetch(parts["values"]), by_row(scales), zero_points, extras=extras)
