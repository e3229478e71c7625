"""The formats in which a weight matrix reaches a kernel, whatever the checkpoint called them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, cast

import msgspec
import torch
from torch import Tensor

from engine.utils.errors import EngineError

_BASE_KINDS = ("dense", "fp8", "int4", "mxfp4")
E8M0_BIAS = 127


class WeightFormat(msgspec.Struct, frozen=True):
    """How a weight is quantized: its code's value × its scale. Plugins add more kinds: see `WeightKind`.

    | kind | `values` | a code's value | `scales` |
    |---|---|---|---|
    | dense | the model's dtype | itself | none |
    | fp8 | float8_e4m3fn | itself | fp32 |
    | int4 | uint8, the even column in the low half | code - zero point | the model's dtype |
    | mxfp4 | uint8, likewise | as e2m1 | uint8: 2 ** (scale - 127) |
    """

    last_base_field: ClassVar[str] = "fp8_inputs"
    kind: str
    group: int = 0
    """The group size: how many columns share a scale. The last group may be short. 0: the whole row."""
    block_rows: int = 1
    """How many rows share a scale."""
    zero_points: bool = False
    """Whether it is asymmetric. Otherwise int4's zero point is 8."""
    scattered: bool = False
    """Act-order: a group's columns are not neighbours, and `Matrix.groups` (g_idx) says which they are."""
    fp8_inputs: bool = False
    """The checkpoint was made for activations in FP8 or narrower, so a kernel may round them to FP8."""
    new_kind: str = ""
    """A feature, which is set for you: `kind`, if that is not in the table. So only kernels that ask for it get it."""

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "new_kind", "" if self.kind in _BASE_KINDS else self.kind)

    def describe(self) -> str:
        return self.kind + (f"/{self.group}" if self.group else "")


DENSE = WeightFormat("dense")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of [rows, columns] in memory. Experts add a first dimension to every tensor."""

    values: Tensor
    scales: Tensor | None = None
    """[rows / block_rows, groups]"""
    zero_points: Tensor | None = None
    """uint8, shaped as `scales`."""
    groups: Tensor | None = None
    """[columns], int32: each column's group (g_idx)."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """The further tensors that its kind declares in `WeightKind.extras`. Each is [rows, width], in fp32."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.zero_points, self.groups

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.tensors, *self.extras.values()) if tensor is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """A matrix of its tensors, each changed by this function."""
        scales, zero_points, groups = (None if tensor is None else change(tensor) for tensor in self.tensors[1:])
        extras = {name: change(tensor) for name, tensor in self.extras.items()}
        return Matrix(change(self.values), scales, zero_points, groups, extras)

    def expand(self, grid: Tensor | None, form: WeightFormat) -> Tensor:
        """Its `scales` or `zero_points` as [rows, columns] in fp32, with an entry for every weight."""
        rows = len(self.values)
        columns = self.values.shape[1] * weight_kind(form.kind).columns_per_value
        groups = self.groups
        if groups is None:
            groups = torch.arange(columns, device=self.values.device) // (form.group or columns)
        return cast(Tensor, grid).float().index_select(1, groups).repeat_interleave(form.block_rows, dim=0)[:rows]

    @classmethod
    def empty(
        cls, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, groups: int = 0
    ) -> "Matrix":
        """`groups` is for an act-order shard, whose columns can belong to any group of the whole weight."""
        *experts, rows, columns = shape

        def empty(*size: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((*experts, *size), dtype=dtype, device=device)

        if form.kind == "dense":
            return cls(empty(rows, columns, dtype=dtype))
        kind = weight_kind(form.kind)
        grid = -(-rows // form.block_rows), groups or -(-columns // (form.group or columns))
        return cls(
            empty(rows, columns // kind.columns_per_value, dtype=kind.values_dtype),
            empty(*grid, dtype=kind.scales_dtype or dtype),
            empty(*grid, dtype=torch.uint8) if form.zero_points else None,
            empty(columns, dtype=torch.int32) if form.scattered else None,
            {name: empty(rows, width, dtype=torch.float32) for name, width in kind.extras.items()},
        )


class WeightKind(ABC):
    """A kind of quantized `Matrix`: the dtypes of its tensors, and its dequantizer."""

    name: ClassVar[str]
    """Its `WeightFormat.kind`."""
    values_dtype: ClassVar[torch.dtype] = torch.uint8
    columns_per_value: ClassVar[int] = 1
    """How many neighbouring columns are packed into one element of `values`."""
    scales_dtype: ClassVar[torch.dtype | None] = None
    """None: the model's dtype."""
    extras: ClassVar[Mapping[str, int]] = {}
    """Further tensors with their widths, such as a global scale or a codebook. Each row gets its own copy."""

    @abstractmethod
    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        """The weights of one matrix, as [rows, columns] in fp32.

        Use `matrix.expand` for the scales. A shard's `form` can have smaller groups than the checkpoint's.
        """

    def randomize(self, matrix: Matrix, form: WeightFormat, std: float, generator: torch.Generator) -> None:
        """Fills `values`, `scales` and `extras` so that the weights have about this standard deviation.

        This default draws any codes, and takes the weights to be proportional to the scales, and integer scales
        to be E8M0 exponents. With 8-bit float scales, it takes them to be proportional to the first extra too.
        """
        values, scales = matrix.values, cast(Tensor, matrix.scales)
        if values.is_floating_point():
            values.copy_(torch.empty_like(values, dtype=torch.float32).normal_(generator=generator))
        else:
            values.view(torch.uint8).random_(generator=generator)
        for extra in matrix.extras.values():
            extra.uniform_(0.5, 1.5, generator=generator)
        _draw_scales(scales, 1.0, generator)
        first = matrix if values.ndim == 2 else matrix.map(lambda tensor: tensor[0])
        factor = std / self.dequantize(first, form).square().mean().sqrt()
        if matrix.extras and scales.is_floating_point() and scales.itemsize == 1:
            next(iter(matrix.extras.values())).mul_(factor)
        else:
            _draw_scales(scales, factor, generator)


def _draw_scales(scales: Tensor, size: float | Tensor, generator: torch.Generator) -> None:
    drawn = torch.empty_like(scales, dtype=torch.float32).uniform_(0.5, 1.5, generator=generator) * size
    scales.copy_(drawn if scales.is_floating_point() else drawn.log2().round() + E8M0_BIAS)


def _nibbles(values: Tensor) -> Tensor:
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(1)


class _BaseKind(WeightKind):
    """A kind that every kernel knows. Its dummy weights need no dequantizing, which large models could not afford."""

    code_std: ClassVar[float]
    code_mask: ClassVar[int] = 0xFF

    def randomize(self, matrix: Matrix, form: WeightFormat, std: float, generator: torch.Generator) -> None:
        matrix.values.view(torch.uint8).random_(generator=generator).bitwise_and_(self.code_mask)
        _draw_scales(cast(Tensor, matrix.scales), std / self.code_std, generator)


class _Fp8(_BaseKind):
    name = "fp8"
    values_dtype = torch.float8_e4m3fn
    scales_dtype = torch.float32
    code_std = 64.0
    code_mask = 0xF7  # no NaN

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        return matrix.values.float() * matrix.expand(matrix.scales, form)


class _Int4(_BaseKind):
    name = "int4"
    columns_per_value = 2
    code_std = 5.0

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        zero_points = 8 if matrix.zero_points is None else matrix.expand(matrix.zero_points, form)
        return (_nibbles(matrix.values).float() - zero_points) * matrix.expand(matrix.scales, form)


class _Mxfp4(_BaseKind):
    name = "mxfp4"
    columns_per_value = 2
    scales_dtype = torch.uint8
    code_std = 3.0

    def dequantize(self, matrix: Matrix, form: WeightFormat) -> Tensor:
        # Computed on the device, because a graph cannot capture a copy from the host.
        halves = torch.arange(8, device=matrix.values.device) / 2
        sizes = halves.maximum(2 * halves - 2).maximum(4 * halves - 8)  # e2m1: 0, 0.5, 1, 1.5, 2, 3, 4, 6
        table = torch.cat([sizes, -sizes])
        return table[_nibbles(matrix.values).int()] * (matrix.expand(matrix.scales, form) - E8M0_BIAS).exp2()


# A spec is plain data that names its kind, so each process keeps a table of them. Loading the plugins fills it.
_KINDS: dict[str, WeightKind] = {kind.name: kind for kind in (_Fp8(), _Int4(), _Mxfp4())}
_OWNERS: dict[str, str] = {}


def register_kind(kind: WeightKind, plugin: str) -> None:
    if not isinstance(kind, WeightKind) or not hasattr(kind, "name"):
        raise EngineError(f"its weight kind {kind!r} is not an instance of WeightKind with a `name`")
    if kind.name in _BASE_KINDS or _OWNERS.setdefault(kind.name, plugin) != plugin:
        owner = f"plugin {_OWNERS[kind.name]}" if kind.name in _OWNERS else "the engine"
        raise EngineError(f"{owner} already has a weight kind named {kind.name}")
    _KINDS[kind.name] = kind


def weight_kind(name: str) -> WeightKind:
    if name not in _KINDS:
        raise EngineError(f"No plugin has the weight kind {name!r}. List it in its QuantizationMethod's `kinds`.")
    return _KINDS[name]


def kind_owner(name: str) -> str | None:
    """The plugin that added a weight kind. None for the engine's own."""
    return _OWNERS.get(name)
