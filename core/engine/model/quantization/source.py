"""Fuses a checkpoint's weights, or this rank's shards of them, into the one `Matrix` that a kernel reads."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from engine.model.checkpoint.readers import generator_for
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.quantization.encodings import UNQUANTIZED, sibling
from engine.model.quantization.settings import Quantization
from engine.model.reference.weights import randomize
from engine.spec.weights import Matrix, WeightFormat, weight_kind
from engine.utils.console import log
from engine.utils.errors import EngineError

_DUMMY_STD = 0.017
_WEIGHTS_AT_ONCE = 1 << 28  # in a run of experts; unpacking them can take 9 bytes a weight of the device's memory


class _Fetched(Reader):
    """Hands an encoding tensors that `reader` has already fetched."""

    def __init__(self, reader: Reader, tensors: Mapping[Stored, Tensor]) -> None:
        super().__init__(reader.device, reader.positions)
        self._reader = reader
        self._tensors = tensors

    def holds(self, name: str) -> bool:
        return self._reader.holds(name)

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        return self._tensors[part].to(dtype or self._tensors[part].dtype)


def _fit(form: WeightFormat, shards: Sequence[tuple[range, ...]], experts: int) -> WeightFormat:
    """The shards' format. Blocks of scales get smaller where a cut runs through one, and no weight changes."""
    edges = {shard[0].start for shard in shards} | {len(shard[0]) for shard in (shards if experts else shards[:-1])}
    block_rows = 1 if any(edge % form.block_rows for edge in edges) else form.block_rows
    starts = {shard[1].start for shard in shards}
    group = form.group if form.scattered or not form.group else math.gcd(form.group, *starts)
    return msgspec.structs.replace(form, block_rows=block_rows, group=group)


def _center_codes(nibbles: Tensor) -> None:
    """Turns each code of -8 into 0. Weights with a mean add one direction to all tokens, which then route alike."""
    for bits in (0x0F, 0xF0):
        nibbles.bitwise_or_((nibbles & bits).eq_(0).mul_(bits & 0x88))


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
        shards = [part.ranges for part in parts]
        rows = sum(len(shard[0]) for shard in shards)
        columns = parts[0].wanted_shape[1]
        self.shape: tuple[int, ...] = (experts, rows // experts, columns) if experts else (rows, columns)
        self.form = _fit(self._encoding.form, shards, experts)
        packed = 1 if self.form.kind == "dense" else weight_kind(self.form.kind).columns_per_value
        if columns % packed or parts[0].ranges[1].start % packed:
            raise EngineError(
                f"{parts[0].name} packs its columns in runs of {packed}, and this shard cuts through one. "
                "Use another checkpoint, or another --tensor-parallel-size."
            )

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
            randomize(matrix, self.form, _DUMMY_STD, generator_for(self.parts[0], reader.device))
            if self.form.kind == "int4" and not self.form.zero_points:
                _center_codes(matrix.values)
            return matrix
        for bias in self._zero_biases:
            if reader.holds(bias.name) and reader.fetch(bias).any():
                raise EngineError(f"{bias.name} is not zero, but config.json gives this layer no bias. Correct it.")
        flat = matrix.map(lambda tensor: tensor.view(-1, tensor.shape[-1]))  # the experts, one below another
        rows = [0, *itertools.accumulate(part.wanted_shape[0] for part in self.parts)]
        for run in self._runs():
            if len(run) == 1 or not self._read_together(reader, matrix, rows[run[0]], [self.parts[i] for i in run]):
                for index in run:
                    self._read_one(reader, flat, rows[index], self.parts[index])
        return matrix

    def _runs(self) -> Iterator[list[int]]:
        """The indices of the parts, in runs that can be read together: one projection of neighbouring experts."""
        if len(self.shape) == 2 or self.form.scattered or len(self.parts) % self.shape[0]:
            yield from ([index] for index in range(len(self.parts)))
            return

        def layout(index: int) -> tuple[object, ...]:
            part = self.parts[index]
            # An encoding is told which expert of a stacked tensor it reads, so those differ.
            return part.shape, part.rows, part.columns, None if self._encoding is UNQUANTIZED else part.expert

        projections = len(self.parts) // self.shape[0]
        window = projections * max(_WEIGHTS_AT_ONCE // max(self.parts[0].count, 1), 1)
        for first in range(0, len(self.parts), window):  # a window's projections are neighbours in the files
            for projection in range(projections):
                indices = range(len(self.parts))[first + projection : first + window : projections]
                yield from (list(run) for _, run in itertools.groupby(indices, layout))

    def _read_together(self, reader: Reader, matrix: Matrix, row: int, parts: Sequence[Stored]) -> bool:
        """Reads a run of experts as one: a large model has 50,000 parts, too many for a dozen launches each.

        `torch.vmap` runs the encoding's `read` on all of them at once. False if they must be read one by one, as when
        the encoding branches on a tensor's values. Any real fault then shows there, with its tensor's name.
        """
        encoding, quantization = self._encoding, self._quantization
        if type(encoding) in quantization.unbatched:
            return False
        tensors = quantization.tensors(encoding, parts[0])
        roles = {role: tensor for role, tensor in tensors.items() if not tensor.optional}
        try:
            stacks = [reader.fetch_stacked(self._of_each(parts, role, tensor)) for role, tensor in roles.items()]
        except (KeyError, ValueError, torch.OutOfMemoryError):
            return False

        def read(*fetched: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            given = _Fetched(reader, dict(zip(roles.values(), fetched, strict=True)))
            piece = encoding.read(given, parts[0], tensors, self._dtype)
            named = zip(("values", "scales", "zero_points", "groups"), piece.tensors, strict=True)
            return {name: own for name, own in named if own is not None}, dict(piece.extras)

        expert, row = divmod(row, self.shape[1])
        try:
            fields, extras = torch.vmap(read)(*stacks)
            experts = matrix.map(lambda tensor: tensor[expert : expert + len(parts)])
            self._place(experts, row, parts[0], Matrix(**fields, extras=extras))
        except Exception as error:
            log.debug("%s reads experts one by one: %r", type(encoding).__name__, error)
            quantization.unbatched.add(type(encoding))
            return False
        return not any(own.dtype == torch.float16 and own.isinf().any() for own in fields.values())

    def _of_each(self, parts: Sequence[Stored], role: str, first: Stored) -> list[Stored]:
        """Each expert's tensor of one role, such as its scales. Renaming `first` is faster than asking the encoding."""
        module = sibling(parts[0], "")
        if parts[0].expert is not None or not first.name.startswith(module):
            return [self._quantization.tensors(self._encoding, part)[role] for part in parts]
        suffix = first.name.removeprefix(module)
        rest = dataclasses.astuple(first)[1:]
        return [Stored(sibling(part, suffix), *rest) for part in parts]

    def _read_one(self, reader: Reader, flat: Matrix, row: int, part: Stored) -> None:
        tensors = self._quantization.tensors(self._encoding, part)
        try:
            self._place(flat, row, part, self._encoding.read(reader, part, tensors, self._dtype))
        except Exception as error:
            if self._encoding is UNQUANTIZED or isinstance(error, EngineError | torch.OutOfMemoryError):
                raise
            raise EngineError(f"Plugin {self._quantization.plugin} cannot read {part.name}: {error!r}") from error

    def _place(self, flat: Matrix, row: int, part: Stored, piece: Matrix) -> None:
        """Copies one part into the matrix, from this row on. Both may have a first dimension of experts."""
        rows = slice(row, row + part.wanted_shape[0])
        flat.values[..., rows, :] = piece.values
        for name, extra in flat.extras.items():
            extra[..., rows, :] = piece.extras[name]
        form, columns = self.form, part.ranges[1]
        for grid, own in ((flat.scales, piece.scales), (flat.zero_points, piece.zero_points)):
            if grid is not None and own is not None:
                own = own[..., :: form.block_rows, :]
                if form.group and not form.scattered and len(columns) < part.shape[-1]:
                    firsts = torch.arange(columns.start, columns.stop, form.group, device=own.device)
                    own = own[..., firsts // self._encoding.form.group]
                grid.narrow(-2, row // form.block_rows, own.shape[-2]).copy_(own)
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
