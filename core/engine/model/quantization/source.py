"""Joins the checkpoint's weights, or this rank's parts of them, into the one `Matrix` that a kernel reads."""

import math
from collections.abc import Sequence

import msgspec
import torch

from engine.model.checkpoint.readers import generator_for
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.quantization.encodings import Gptq, padding_bias
from engine.model.quantization.settings import Quantization
from engine.model.reference.weights import randomize
from engine.spec.weights import Matrix, WeightFormat
from engine.utils.errors import EngineError

_DUMMY_SPREAD = 0.017


class MatrixSource:
    """The parts are joined along their rows. With `experts`, they make that many equal matrices."""

    def __init__(
        self,
        quantization: Quantization,
        parts: Sequence[Stored],
        dtype: torch.dtype,
        *,
        experts: int = 0,
        usually_dense: bool = False,
        biased: bool = False,
    ) -> None:
        self.parts, self._dtype, self._held = parts, dtype, quantization.held
        self._encoding = quantization.encoding(parts[0], usually_dense=usually_dense)
        for part in parts[1:]:
            if quantization.encoding(part, usually_dense=usually_dense) != self._encoding:
                raise EngineError(
                    f"{parts[0].name} and {part.name} run as one product, but are not quantized alike. "
                    "Check that the download is whole, or use another checkpoint of this model."
                )
        self._zero_biases = [padding_bias(part) for part in parts if isinstance(self._encoding, Gptq) and not biased]
        rows, columns = sum(part.wanted_shape[0] for part in parts), parts[0].wanted_shape[1]
        self.shape: tuple[int, ...] = (experts, rows // experts, columns) if experts else (rows, columns)
        self.form = self._fit(self._encoding.form, experts)
        if self.form.kind in ("int4", "mxfp4") and (columns | parts[0].ranges[1].start) % 2:
            raise EngineError(f"{parts[0].name} has 4-bit weights in an odd number of columns. Use another checkpoint.")

    def _fit(self, form: WeightFormat, experts: int) -> WeightFormat:
        """Where a cut runs through a block of scales, the blocks get smaller. The weights stay what they were."""
        edges = [part.ranges[0].start for part in self.parts]
        edges += [part.wanted_shape[0] for part in (self.parts if experts else self.parts[:-1])]
        block_rows = 1 if any(edge % form.block_rows for edge in edges) else form.block_rows
        starts = {part.ranges[1].start for part in self.parts}
        group = form.group if form.scattered or not form.group else math.gcd(form.group, *starts)
        return msgspec.structs.replace(form, block_rows=block_rows, group=group)

    @property
    def stored(self) -> list[Stored]:
        """What the checkpoint must hold."""
        tensors = [tensor for part in self.parts for tensor in self._encoding.tensors(part, self._held).values()]
        return tensors + self._zero_biases

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._empty(torch.device("meta")).tensors if tensor is not None)

    def _empty(self, device: torch.device) -> Matrix:
        groups = -(-self.parts[0].shape[-1] // self.form.group) if self.form.scattered else 0
        return Matrix.empty(self.form, self.shape, self._dtype, device, groups)

    def read(self, reader: Reader) -> Matrix:
        matrix = self._empty(reader.device)
        if reader.invents:
            if matrix.values.is_meta:
                return matrix
            return randomize(matrix, self.form, _DUMMY_SPREAD, generator_for(self.parts[0], reader.device))
        for bias in self._zero_biases:
            if reader.holds(bias.name) and reader.fetch(bias).any():
                raise EngineError(f"{bias.name} is not zero, but config.json gives this layer no bias. Correct it.")
        tall, row = matrix.map(lambda tensor: tensor.view(-1, tensor.shape[-1])), 0
        for part in self.parts:
            piece = self._encoding.read(reader, part, self._encoding.tensors(part, self._held), self._dtype)
            self._place(tall, row, part, piece)
            row += len(piece.values)
        return matrix

    def _place(self, tall: Matrix, row: int, part: Stored, piece: Matrix) -> None:
        tall.values[row : row + len(piece.values)] = piece.values
        form, columns = self.form, part.ranges[1]
        for grid, own in ((tall.scales, piece.scales), (tall.zero_points, piece.zero_points)):
            if grid is not None and own is not None:
                own = own[:: form.block_rows]
                if form.group and not form.scattered and len(columns) < part.shape[-1]:
                    firsts = torch.arange(columns.start, columns.stop, form.group, device=own.device)
                    own = own[:, firsts // self._encoding.form.group]
                grid[row // form.block_rows :][: len(own)] = own
        if tall.groups is not None and piece.groups is not None and tall.scales is not None:
            expert, below = divmod(row, self.shape[-2])
            groups = piece.groups[columns.start : columns.stop]
            if groups.min() < 0 or groups.max() >= tall.scales.shape[1]:
                raise EngineError(f"The g_idx of {part.name} names a group that it lacks. Download it again.")
            if below and not torch.equal(tall.groups[expert], groups):
                raise EngineError(
                    f"{part.name} orders its columns unlike the weight that it runs with. "
                    "Use a checkpoint that was quantized without desc_act."
                )
            tall.groups[expert] = groups
