"""Fuses a checkpoint's weights, or this rank's shards of them, into the one `Matrix` that a kernel reads."""

import math
from collections.abc import Sequence

import msgspec
import torch

from engine.model.checkpoint.readers import generator_for
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.quantization.encodings import UNQUANTIZED, sibling
from engine.model.quantization.settings import Quantization
from engine.model.reference.weights import randomize
from engine.spec.weights import Matrix, WeightFormat, weight_kind
from engine.utils.errors import EngineError

_DUMMY_STD = 0.017


class MatrixSource:
    """A matrix that may be quantized: declares its tensors, and reads them. `parts` are concatenated along their rows.

    With `experts`, they make that many matrices of one shape.
    """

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
        self.parts = parts
        self._dtype = dtype
        self._quantization = quantization
        self._encoding = quantization.encoding(parts[0], usually_dense=usually_dense)
        for part in parts[1:]:
            if quantization.encoding(part, usually_dense=usually_dense) != self._encoding:
                raise EngineError(
                    f"{parts[0].name} and {part.name} run as one GEMM, but are not quantized alike. "
                    "Check that the download is whole, or use another checkpoint of this model."
                )
        self._zero_biases = []
        if self._encoding.stores_zero_bias and not biased:
            self._zero_biases = [Stored(sibling(part, "bias"), part.shape[-2:-1], optional=True) for part in parts]
        rows = sum(part.wanted_shape[0] for part in parts)
        columns = parts[0].wanted_shape[1]
        self.shape: tuple[int, ...] = (experts, rows // experts, columns) if experts else (rows, columns)
        self.form = self._fit(self._encoding.form, experts)
        packed = 1 if self.form.kind == "dense" else weight_kind(self.form.kind).columns_per_value
        if columns % packed or parts[0].ranges[1].start % packed:
            raise EngineError(
                f"{parts[0].name} packs its columns in runs of {packed}, and this shard cuts through one. "
                "Use another checkpoint, or another --tensor-parallel-size."
            )

    def _fit(self, form: WeightFormat, experts: int) -> WeightFormat:
        """The shard's format. Blocks of scales get smaller where a cut runs through one, and no weight changes."""
        edges = [part.ranges[0].start for part in self.parts]
        edges += [part.wanted_shape[0] for part in (self.parts if experts else self.parts[:-1])]
        block_rows = 1 if any(edge % form.block_rows for edge in edges) else form.block_rows
        starts = {part.ranges[1].start for part in self.parts}
        group = form.group if form.scattered or not form.group else math.gcd(form.group, *starts)
        return msgspec.structs.replace(form, block_rows=block_rows, group=group)

    @property
    def stored(self) -> list[Stored]:
        """The tensors that the checkpoint must hold for it."""
        tensors = [
            tensor for part in self.parts for tensor in self._quantization.tensors(self._encoding, part).values()
        ]
        return tensors + self._zero_biases

    @property
    def nbytes(self) -> int:
        return self._empty(torch.device("meta")).nbytes

    def _empty(self, device: torch.device) -> Matrix:
        groups = -(-self.parts[0].shape[-1] // self.form.group) if self.form.scattered else 0
        return Matrix.empty(self.form, self.shape, self._dtype, device, groups)

    def read(self, reader: Reader) -> Matrix:
        matrix = self._empty(reader.device)
        if reader.invents:
            if matrix.values.is_meta:
                return matrix
            return randomize(matrix, self.form, _DUMMY_STD, generator_for(self.parts[0], reader.device))
        for bias in self._zero_biases:
            if reader.holds(bias.name) and reader.fetch(bias).any():
                raise EngineError(f"{bias.name} is not zero, but config.json gives this layer no bias. Correct it.")
        flat = matrix.map(lambda tensor: tensor.view(-1, tensor.shape[-1]))  # the experts, one below another
        row = 0
        for part in self.parts:
            tensors = self._quantization.tensors(self._encoding, part)
            try:
                self._place(flat, row, part, self._encoding.read(reader, part, tensors, self._dtype))
            except Exception as error:
                if self._encoding is UNQUANTIZED or isinstance(error, EngineError | torch.OutOfMemoryError):
                    raise
                raise EngineError(f"Plugin {self._quantization.plugin} cannot read {part.name}: {error!r}") from error
            row += part.wanted_shape[0]
        return matrix

    def _place(self, flat: Matrix, row: int, part: Stored, piece: Matrix) -> None:
        """Copies one part into the matrix, from this row on."""
        rows = slice(row, row + part.wanted_shape[0])
        flat.values[rows] = piece.values
        for name, extra in flat.extras.items():
            extra[rows] = piece.extras[name]
        form, columns = self.form, part.ranges[1]
        for grid, own in ((flat.scales, piece.scales), (flat.zero_points, piece.zero_points)):
            if grid is not None and own is not None:
                own = own[:: form.block_rows]
                if form.group and not form.scattered and len(columns) < part.shape[-1]:
                    firsts = torch.arange(columns.start, columns.stop, form.group, device=own.device)
                    own = own[:, firsts // self._encoding.form.group]
                grid[row // form.block_rows :][: len(own)] = own
        if flat.groups is not None and piece.groups is not None and flat.scales is not None:
            expert, below = divmod(row, self.shape[-2])
            groups = piece.groups[columns.start : columns.stop]
            if groups.min() < 0 or groups.max() >= flat.scales.shape[1]:
                raise EngineError(f"The g_idx of {part.name} names a group that it lacks. Download it again.")
            if below and not torch.equal(flat.groups[expert], groups):
                raise EngineError(
                    f"{part.name} orders its columns unlike the weight that it is fused with. "
                    "Use a checkpoint that was quantized without desc_act."
                )
            flat.groups[expert] = groups
