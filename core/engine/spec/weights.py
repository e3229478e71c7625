"""The forms in which a weight matrix reaches a plugin, whatever the checkpoint called them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec
import torch
from torch import Tensor


class WeightFormat(msgspec.Struct, frozen=True):
    """A quantized weight is its code's value × its scale. More kinds will come: refuse those you don't know.

    | kind | `values` | a code's value | `scales` |
    |---|---|---|---|
    | fp8 | float8_e4m3fn | itself | fp32 |
    | int4 | uint8, the even column in the low half | code - zero point | the model's dtype |
    | mxfp4 | uint8, likewise | as e2m1 | uint8: 2 ** (scale - 127) |
    """

    last_base_field: ClassVar[str] = "fp8_inputs"
    kind: Literal["dense", "fp8", "int4", "mxfp4"]
    group: int = 0
    """Columns that share a scale; the last group may be short. 0: the whole row."""
    block_rows: int = 1
    """Rows that share a scale."""
    zero_points: bool = False
    """Without them, the zero point is 8."""
    scattered: bool = False
    """A group's columns are not neighbours: `Matrix.groups` says which they are."""
    fp8_inputs: bool = False
    """The checkpoint was made for activations in FP8 or narrower, so a kernel may round them to FP8."""

    def describe(self) -> str:
        return self.kind + (f"/{self.group}" if self.group else "")


DENSE = WeightFormat("dense")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of [rows, columns]. Experts add a first dimension to every tensor."""

    values: Tensor
    scales: Tensor | None = None
    """[rows / block_rows, groups]"""
    zero_points: Tensor | None = None
    """uint8, shaped as `scales`."""
    groups: Tensor | None = None
    """[columns], int32: each column's group."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.zero_points, self.groups

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(change(self.values), *(None if part is None else change(part) for part in self.tensors[1:]))

    @classmethod
    def empty(
        cls, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, groups: int = 0
    ) -> "Matrix":
        """`groups` is for a scattered shard, whose columns can belong to any group of the whole."""
        *experts, rows, columns = shape

        def empty(*size: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((*experts, *size), dtype=dtype, device=device)

        if form.kind == "dense":
            return cls(empty(rows, columns, dtype=dtype))
        grid = -(-rows // form.block_rows), groups or -(-columns // (form.group or columns))
        if form.kind == "fp8":
            return cls(empty(rows, columns, dtype=torch.float8_e4m3fn), empty(*grid, dtype=torch.float32))
        return cls(
            empty(rows, columns // 2, dtype=torch.uint8),
            empty(*grid, dtype=dtype if form.kind == "int4" else torch.uint8),
            empty(*grid, dtype=torch.uint8) if form.zero_points else None,
            empty(columns, dtype=torch.int32) if form.scattered else None,
        )
