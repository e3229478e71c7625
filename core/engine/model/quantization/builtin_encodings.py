"""The encodings of FP8, compressed-tensors' INT4, AWQ and GPTQ checkpoints."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.quantization.encodings import Encoding, covering, sibling
from engine.spec.weights import Matrix
from engine.utils.errors import EngineError

_WORDS = ("I32",)
_PLAIN_ORDER, _AWQ_ORDER = (0, 4, 8, 12, 16, 20, 24, 28), (0, 16, 4, 20, 8, 24, 12, 28)  # each code's bit offset


def _unpack(words: Tensor, span: range, order: tuple[int, ...] = _PLAIN_ORDER) -> Tensor:
    """The 4-bit codes in `span`, from the int32 words that cover it along the last dimension."""
    codes = (words[..., None] >> torch.tensor(order, dtype=torch.int32, device=words.device)) & 15
    return codes.to(torch.uint8).flatten(-2)[..., span.start % 8 :][..., : len(span)]


def _pack_pairs(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


class Fp8(Encoding):
    """FP8 with scales by block, by row or by tensor. They multiply, even under the name `weight_scale_inv`."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        *experts, rows, _ = weight.shape
        name = sibling(weight, "weight_scale")
        grids: list[tuple[int, ...]] = [(rows, 1), (rows,), (1, 1), (1,), ()]
        if self.form.group:
            grids = [(-(-rows // self.form.block_rows), self.count_groups(weight))]
        shapes = tuple((*experts, *grid) for grid in grids)
        return {
            "values": dataclasses.replace(weight, kinds=("F8_E4M3",)),
            "scales": Stored(name if name in held else f"{name}_inv", shapes[0], other_shapes=shapes),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        scales = reader.fetch(parts["scales"], torch.float32)
        scales = (scales if weight.expert is None else scales[weight.expert]).reshape(-1, self.count_groups(weight))
        rows = torch.arange(weight.ranges[0].start, weight.ranges[0].stop, device=scales.device)
        return Matrix(reader.fetch(parts["values"]), scales[(rows // self.form.block_rows).clamp(max=len(scales) - 1)])


class PackedInt4(Encoding):
    """compressed-tensors' INT4, with eight columns in each int32. Zero points are packed along the rows."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self.count_groups(weight)
        packed = (outputs, -(-inputs // 8))
        parts = {
            "values": Stored(sibling(weight, "weight_packed"), packed, rows, covering(columns, 8), kinds=_WORDS),
            "scales": Stored(sibling(weight, "weight_scale"), (outputs, groups), rows),
            "shape": Stored(sibling(weight, "weight_shape"), (2,), optional=True, kinds=("I32", "I64")),
        }
        if self.form.zero_points:
            shape = (-(-outputs // 8), groups)
            parts["zeros"] = Stored(sibling(weight, "weight_zero_point"), shape, covering(rows, 8), kinds=_WORDS)
        if self.form.scattered:
            parts["groups"] = Stored(sibling(weight, "weight_g_idx"), (inputs,), kinds=("I32", "I64"))
        return parts

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        rows, columns = weight.ranges
        return Matrix(
            reader.fetch(parts["values"]).view(torch.uint8)[:, columns.start % 8 // 2 :][:, : len(columns) // 2],
            reader.fetch(parts["scales"], dtype),
            _unpack(reader.fetch(parts["zeros"]).T, rows).T if "zeros" in parts else None,
            reader.fetch(parts["groups"], torch.int32) if "groups" in parts else None,
        )


class Awq(Encoding):
    """AWQ's INT4: transposed, with eight rows in each int32, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self.count_groups(weight)
        words = -(-outputs // 8)
        return {
            "values": Stored(sibling(weight, "qweight"), (inputs, words), columns, covering(rows, 8), kinds=_WORDS),
            "scales": Stored(sibling(weight, "scales"), (groups, outputs), None, rows),
            "zeros": Stored(sibling(weight, "qzeros"), (groups, words), None, covering(rows, 8), kinds=_WORDS),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        values, zeros = (
            _unpack(reader.fetch(parts[role]), weight.ranges[0], _AWQ_ORDER).T for role in ("values", "zeros")
        )
        return Matrix(_pack_pairs(values), reader.fetch(parts["scales"], dtype).T, zeros)


@dataclass(frozen=True)
class Gptq(Awq):
    """GPTQ's INT4: transposed, with eight columns in each int32."""

    stores_zero_bias = True
    zero_offset: int = 1
    """The first version of the format stores each zero point less one, by subtracting from the whole word."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs) = weight.ranges, weight.shape[-2:]
        name, order = sibling(weight, "qweight"), sibling(weight, "g_idx")
        return super().tensors(weight, held) | {
            "values": Stored(name, (-(-inputs // 8), outputs), covering(columns, 8), rows, kinds=_WORDS),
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
            _pack_pairs(_unpack(reader.fetch(parts["values"]).T, columns)),
            reader.fetch(parts["scales"], dtype).T,
            _unpack(zeros, rows).T,
            groups if self.form.scattered else None,
        )
