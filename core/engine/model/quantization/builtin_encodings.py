"""The encodings of the bundled quantization methods."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.checkpoint.stored import FLOATS, Reader, Stored
from engine.model.quantization.encodings import Encoding, RowMajor, covering, sibling
from engine.model.quantization.kinds import INT8_OFFSET
from engine.spec.weights import Matrix, WeightFormat
from engine.utils.errors import EngineError

_WORDS = ("I32",)
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


class ByteCodes(Encoding):
    """FP8 or INT8 with scales by block, by row or by tensor. They multiply, even under the name `weight_scale_inv`."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        *experts, rows, _ = weight.shape
        names = [sibling(weight, suffix) for suffix in ("weight_scale", "scale", "weight_scale_inv")]
        name = next((each for each in names if each in held), names[-1])
        grids: list[tuple[int, ...]] = [(rows, 1), (rows,), (1, 1), (1,), ()]
        if self.form.group:
            blocks, groups = -(-rows // self.form.block_rows), self.count_groups(weight)
            grids = [(blocks, groups), (blocks, 1, groups, 1)]  # the second is ModelOpt's
        shapes = tuple((*experts, *grid) for grid in grids)
        return {
            "values": dataclasses.replace(weight, kinds=("I8",) if self.form.kind == "int8" else ("F8_E4M3",)),
            "scales": Stored(name, shapes[0], kinds=(*FLOATS, "F8_E8M0"), other_shapes=shapes),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        scales = reader.fetch(parts["scales"], torch.float32)
        scales = (scales if weight.expert is None else scales[weight.expert]).reshape(-1, self.count_groups(weight))
        rows = torch.arange(weight.ranges[0].start, weight.ranges[0].stop, device=scales.device)
        return Matrix(reader.fetch(parts["values"]), scales[(rows // self.form.block_rows).clamp(max=len(scales) - 1)])


@dataclass(frozen=True)
class Fp8WhileLoading(Encoding):
    """A 16-bit weight that becomes block FP8. A rank reads whole blocks, so the result is the same on any number."""

    form: WeightFormat = WeightFormat("fp8", group=128, block_rows=128, fp8_inputs=True)  # noqa: RUF009 (it is frozen)
    quantizes = True

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        size = self.form.group
        rows, columns = (
            range(span.start // size * size, min(covering(span, size).stop * size, whole))
            for span, whole in zip(weight.ranges, weight.shape[-2:], strict=True)
        )
        return {"values": dataclasses.replace(weight, rows=rows, columns=columns)}

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        size, (rows, columns) = self.form.group, weight.ranges
        whole = reader.fetch(parts["values"], torch.float32)
        padded = functional.pad(whole, (0, -whole.shape[1] % size, 0, -whole.shape[0] % size))
        blocks = padded.view(len(padded) // size, size, -1, size)
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-20) / _FP8_MAX
        values = (blocks / scales).to(torch.float8_e4m3fn).view(padded.shape)
        own = slice(rows.start % size, rows.start % size + len(rows))
        by_row = scales.flatten(1).repeat_interleave(size, dim=0)[own]
        by_row = functional.pad(by_row, (columns.start // size, 0))  # for the groups before this shard
        return Matrix(values[own, columns.start % size :][:, : len(columns)], by_row)


@dataclass(frozen=True)
class Nvfp4Tensors(RowMajor):
    """NVFP4. ModelOpt's global scale multiplies, and compressed-tensors' divides."""

    global_scale: str = "weight_scale_2"
    divides: bool = False

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        parts = super().tensors(weight, held)
        parts["global_scale"] = dataclasses.replace(parts["global_scale"], name=sibling(weight, self.global_scale))
        return parts

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        matrix = super().read(reader, weight, parts, dtype)
        if self.divides:
            return dataclasses.replace(matrix, extras={"global_scale": 1 / matrix.extras["global_scale"]})
        return matrix


class _PackedIntegers(Encoding):
    """Unsigned codes of 4 or 8 bits, packed into int32 words."""

    @property
    def per_word(self) -> int:
        return 4 if self.form.kind == "int8" else 8

    def _unpack(self, words: Tensor, span: range, order: tuple[int, ...] = ()) -> Tensor:
        """The codes in `span`, from the words that cover it along the last dimension. `order` is their places."""
        bits = 32 // self.per_word
        shifts = bits * torch.tensor(order or range(self.per_word), dtype=torch.int32, device=words.device)
        codes = (words[..., None] >> shifts) & (1 << bits) - 1
        return codes.to(torch.uint8).flatten(-2)[..., span.start % self.per_word :][..., : len(span)]

    def _values(self, codes: Tensor) -> Tensor:
        if self.form.kind == "int8":
            return (codes ^ INT8_OFFSET).to(torch.int8)
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def _scales(self, reader: Reader, part: Stored, dtype: torch.dtype) -> Tensor:
        return reader.fetch(part, torch.float32 if self.form.kind == "int8" else dtype)


class PackQuantized(_PackedIntegers):
    """compressed-tensors' INT4 and INT8, with neighbouring columns in a word. Zero points are packed along the rows."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self.count_groups(weight)
        count = self.per_word
        packed = (outputs, -(-inputs // count))
        parts = {
            "values": Stored(sibling(weight, "weight_packed"), packed, rows, covering(columns, count), kinds=_WORDS),
            "scales": Stored(sibling(weight, "weight_scale"), (outputs, groups), rows),
            "shape": Stored(sibling(weight, "weight_shape"), (2,), optional=True, kinds=("I32", "I64")),
        }
        if self.form.zero_points:
            shape = (-(-outputs // count), groups)
            parts["zeros"] = Stored(sibling(weight, "weight_zero_point"), shape, covering(rows, count), kinds=_WORDS)
        if self.form.scattered:
            parts["groups"] = Stored(sibling(weight, "weight_g_idx"), (inputs,), kinds=("I32", "I64"))
        return parts

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        rows, columns = weight.ranges
        per_byte = self.per_word // 4
        # Not a view as bytes, which PyTorch 2.11 cannot take of many experts at once.
        words = reader.fetch(parts["values"])
        values = torch.stack([(words >> shift).to(torch.uint8) for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
        values = values[:, columns.start % self.per_word // per_byte :][:, : len(columns) // per_byte]
        return Matrix(
            self._values(values) if per_byte == 1 else values,
            self._scales(reader, parts["scales"], dtype),
            self._unpack(reader.fetch(parts["zeros"]).T, rows).T if "zeros" in parts else None,
            reader.fetch(parts["groups"], torch.int32) if "groups" in parts else None,
        )


class Awq(_PackedIntegers):
    """AWQ's INT4: transposed, with eight rows in each word, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs), groups = weight.ranges, weight.shape[-2:], self.count_groups(weight)
        words, own = -(-outputs // self.per_word), covering(rows, self.per_word)
        return {
            "values": Stored(sibling(weight, "qweight"), (inputs, words), columns, own, kinds=_WORDS),
            "scales": Stored(sibling(weight, "scales"), (groups, outputs), None, rows),
            "zeros": Stored(sibling(weight, "qzeros"), (groups, words), None, own, kinds=_WORDS),
        }

    def read(self, reader: Reader, weight: Stored, parts: dict[str, Stored], dtype: torch.dtype) -> Matrix:
        values, zeros = (
            self._unpack(reader.fetch(parts[role]), weight.ranges[0], (0, 4, 1, 5, 2, 6, 3, 7)).T
            for role in ("values", "zeros")
        )
        return Matrix(self._values(values), self._scales(reader, parts["scales"], dtype).T, zeros)


@dataclass(frozen=True)
class Gptq(Awq):
    """GPTQ's INT4 and INT8: transposed, with neighbouring columns in a word."""

    stores_zero_bias = True
    zero_offset: int = 1
    """The first version of the format stores each zero point less one, by subtracting from the whole word."""

    def tensors(self, weight: Stored, held: Collection[str]) -> dict[str, Stored]:
        (rows, columns), (outputs, inputs) = weight.ranges, weight.shape[-2:]
        name, order, count = sibling(weight, "qweight"), sibling(weight, "g_idx"), self.per_word
        return super().tensors(weight, held) | {
            "values": Stored(name, (-(-inputs // count), outputs), covering(columns, count), rows, kinds=_WORDS),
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
        ones = 0x01010101 if self.form.kind == "int8" else 0x11111111
        zeros = reader.fetch(parts["zeros"], torch.int64) + self.zero_offset * ones
        return Matrix(
            self._values(self._unpack(reader.fetch(parts["values"]).T, columns)),
            self._scales(reader, parts["scales"], dtype).T,
            self._unpack(zeros, rows).T,
            groups if self.form.scattered else None,
        )
