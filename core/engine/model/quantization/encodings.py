"""Each way of storing a weight [N, K]: its tensors' names and shapes, and how they become a `Matrix`."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.checkpoint.stored import FLOATS, Reader, Stored
from engine.spec.weights import DENSE, Matrix, WeightFormat
from engine.utils.errors import EngineError

_WORDS = ("I32",)
_PLAIN_ORDER, _AWQ_ORDER = (0, 4, 8, 12, 16, 20, 24, 28), (0, 16, 4, 20, 8, 24, 12, 28)  # each code's bit offset


def _beside(weight: Stored, suffix: str) -> str:
    """The name of another tensor of the same module. Stacked experts have no `.weight`."""
    if weight.expert is not None:
        return f"{weight.name}_{suffix.removeprefix('weight_')}"
    return weight.name.removesuffix("weight") + suffix


def _units(span: range, size: int) -> range:
    """The units of `size` that cover a span."""
    return range(span.start // size, -(-span.stop // size))


def _codes(words: Tensor, span: range, order: tuple[int, ...] = _PLAIN_ORDER) -> Tensor:
    """Unpacks the last dimension of the words that cover `span`."""
    codes = (words[..., None] >> torch.tensor(order, dtype=torch.int32, device=words.device)) & 15
    return codes.to(torch.uint8).flatten(-2)[..., span.start % 8 :][..., : len(span)]


def _paired(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


@dataclass(frozen=True)
class Encoding(ABC):
    form: WeightFormat

    @abstractmethod
    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        """By role. `held` names the checkpoint's tensors, if they are known."""

    @abstractmethod
    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        """The wanted rows, with a row of scales for each. Only `values` is cut down to the wanted columns."""

    def _count_groups(self, weight: Stored) -> int:
        return -(-weight.shape[-1] // (self.form.group or weight.shape[-1]))


@dataclass(frozen=True)
class Dense(Encoding):
    form: WeightFormat = DENSE

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        return {"values": weight}

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        return Matrix(reader.fetch(weight, dtype))


class Fp8(Encoding):
    """Scales by block, by row or by tensor. They multiply, even under the name `weight_scale_inv`."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        *experts, rows, _ = weight.shape
        name = _beside(weight, "weight_scale")
        grids: list[tuple[int, ...]] = [(rows, 1), (rows,), (1, 1), (1,), ()]
        if self.form.group:
            grids = [(-(-rows // self.form.block_rows), self._count_groups(weight))]
        shapes = tuple((*experts, *grid) for grid in grids)
        return {
            "values": dataclasses.replace(weight, kinds=("F8_E4M3",)),
            "scales": Stored(name if name in held else f"{name}_inv", shapes[0], other_shapes=shapes),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        scales = reader.fetch(parts["scales"], torch.float32)
        scales = (scales if weight.expert is None else scales[weight.expert]).reshape(-1, self._count_groups(weight))
        rows = torch.arange(weight.ranges[0].start, weight.ranges[0].stop, device=scales.device)
        return Matrix(reader.fetch(parts["values"]), scales[(rows // self.form.block_rows).clamp(max=len(scales) - 1)])


@dataclass(frozen=True)
class Mxfp4(Encoding):
    values_name: str = "weight"

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (*outer, inputs) = weight.ranges, weight.shape
        name = weight.name if self.values_name == "weight" else _beside(weight, self.values_name)
        scales, groups = _beside(weight, "weight_scale"), self._count_groups(weight)
        return {
            "values": Stored(name, (*outer, inputs // 2), rows, _units(columns, 2), weight.expert, kinds=("U8",)),
            "scales": Stored(scales, (*outer, groups), rows, None, weight.expert, kinds=("U8", "F8_E8M0")),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        return Matrix(reader.fetch(parts["values"]), reader.fetch(parts["scales"]).view(torch.uint8))


class PackedInt4(Encoding):
    """compressed-tensors: eight columns a word. Zero points are packed along the rows."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self._count_groups(weight)
        packed = (outputs, -(-inputs // 8))
        parts = {
            "values": Stored(_beside(weight, "weight_packed"), packed, rows, _units(columns, 8), kinds=_WORDS),
            "scales": Stored(_beside(weight, "weight_scale"), (outputs, groups), rows),
            "shape": Stored(_beside(weight, "weight_shape"), (2,), optional=True, kinds=("I32", "I64")),
        }
        if self.form.zero_points:
            shape = (-(-outputs // 8), groups)
            parts["zeros"] = Stored(_beside(weight, "weight_zero_point"), shape, _units(rows, 8), kinds=_WORDS)
        if self.form.scattered:
            parts["groups"] = Stored(_beside(weight, "weight_g_idx"), (inputs,), kinds=("I32", "I64"))
        return parts

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        rows, columns = weight.ranges
        return Matrix(
            reader.fetch(parts["values"]).view(torch.uint8)[:, columns.start % 8 // 2 :][:, : len(columns) // 2],
            reader.fetch(parts["scales"], dtype),
            _codes(reader.fetch(parts["zeros"]).T, rows).T if "zeros" in parts else None,
            reader.fetch(parts["groups"], torch.int32) if "groups" in parts else None,
        )


class Awq(Encoding):
    """Transposed, with eight rows a word in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self._count_groups(weight)
        words = -(-outputs // 8)
        return {
            "values": Stored(_beside(weight, "qweight"), (inputs, words), columns, _units(rows, 8), kinds=_WORDS),
            "scales": Stored(_beside(weight, "scales"), (groups, outputs), None, rows),
            "zeros": Stored(_beside(weight, "qzeros"), (groups, words), None, _units(rows, 8), kinds=_WORDS),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        values, zeros = (
            _codes(reader.fetch(parts[role]), weight.ranges[0], _AWQ_ORDER).T for role in ("values", "zeros")
        )
        return Matrix(_paired(values), reader.fetch(parts["scales"], dtype).T, zeros)


@dataclass(frozen=True)
class Gptq(Awq):
    """Transposed, with eight columns a word."""

    zero_offset: int = 1
    """The first version of the format stores each zero point less one, by subtracting from the whole word."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs) = weight.ranges, weight.shape[-2:]
        name, order = _beside(weight, "qweight"), _beside(weight, "g_idx")
        return super().tensors(weight, held) | {
            "values": Stored(name, (-(-inputs // 8), outputs), _units(columns, 8), rows, kinds=_WORDS),
            "groups": Stored(order, (inputs,), optional=not self.form.scattered, kinds=("I32", "I64")),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        rows, columns = weight.ranges
        groups = reader.fetch(parts["groups"], torch.int32) if reader.holds(parts["groups"].name) else None
        if groups is not None and not self.form.scattered:
            plain = torch.arange(len(groups), device=groups.device) // (self.form.group or len(groups))
            if (groups != plain).any():
                raise EngineError(f"{parts['groups'].name} reorders columns. Set desc_act in config.json to true.")
        # A zero point of 0 has borrowed from its neighbour, and the carry pays that back.
        zeros = reader.fetch(parts["zeros"], torch.int64) + self.zero_offset * 0x11111111
        return Matrix(
            _paired(_codes(reader.fetch(parts["values"]).T, columns)),
            reader.fetch(parts["scales"], dtype).T,
            _codes(zeros, rows).T,
            groups if self.form.scattered else None,
        )


def padding_bias(weight: Stored) -> Stored:
    """GPTQ's tools write a bias of zeros for layers that have none."""
    return Stored(_beside(weight, "bias"), weight.shape[-2:-1], optional=True, kinds=FLOATS)
