"""A linear layer, whose weight may be several of the checkpoint's, concatenated."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.reduce import Reduce
from engine.model.lora.layer import Lora, TokenSlots
from engine.model.quantization.source import MatrixSource
from engine.spec.activation import SWIGLU, Activation
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.weights import Matrix


class Linear(Layer):
    """A GEMM on this rank's shard of `weights`, which are concatenated along their rows and may be quantized.

    With `norm`, the input is normalised first. It is then the residual, unless `reads_residual` is false.
    With `gated`, the first half of the rows are gates: out = silu(gate) × up, or another `activation`.
    With `residual`, it is row-parallel, and is called through `add_to`. A `spare` rank adds nothing.
    A `usually_dense` weight is quantized only if the checkpoint's tensors show it, whatever config.json says.
    """

    spec: LinearSpec
    spare_rows: Tensor
    """After `load`, the spec's spare rows of the weight, if it has any."""
    _lora: Lora | None = None

    def __init__(
        self,
        context: Context,
        weights: Sequence[Stored],
        *,
        bias: bool = False,
        norm: RmsNorm | None = None,
        reads_residual: bool = True,
        gated: bool = False,
        residual: bool = False,
        output_dtype: torch.dtype | None = None,
        usually_dense: bool = False,
        spare: bool = False,
        activation: Activation = SWIGLU,
    ) -> None:
        self._source = source = MatrixSource(
            context.quantization, weights, context.dtype, usually_dense=usually_dense, biased=bias
        )
        rows, in_features = source.shape
        self.weights = weights
        self.takes_adapters = bool(norm) or residual
        """Whether its input is known to have a row for each of a step's tokens."""
        self._norm = norm
        self._spare = spare
        biases = [Stored(w.name.removesuffix("weight") + "bias", w.shape[:1], w.rows) for w in weights if bias]
        # Partial results are summed over the ranks, so only one of them may add the bias.
        self._biases = [] if residual and context.parallel.rank else biases
        spec = LinearSpec(
            in_features=in_features,
            out_features=rows // 2 if gated else rows,
            dtype=context.dtype,
            input_dtype=context.residual_dtype if norm and reads_residual else context.dtype,
            output_dtype=output_dtype or (context.residual_dtype if residual else context.dtype),
            weight_format=source.form,
            bias=bool(self._biases),
            norm=norm.spec if norm else None,
            gated=gated,
            residual=residual,
            activation=activation,
        )
        super().__init__(context, spec, [*biases, *([norm.stored(in_features)] if norm else [])], [source])
        # A weight that is given twice is held twice, but the model has it once.
        self.parameters -= sum(w.count for w in weights) - sum(w.count for w in set(weights))
        if residual:
            self.reduce = Reduce(context, spec.out_features)

    def release_norm(self) -> RmsNorm | None:
        """Gives up its norm, and takes normalised input from now on. Only called before planning."""
        norm = self._norm
        if norm:
            self._norm = None
            self._redeclare(self._plain[:-1])
            self.spec = msgspec.structs.replace(self.spec, norm=None, input_dtype=self.spec.dtype)
        return norm

    def add_lora(self, context: Context, token_slots: TokenSlots) -> None:
        """Gives it slots for adapters, whose layer takes over the epilogue. Only called last before planning."""
        self._lora = lora = Lora(context, token_slots, self.weights, self.spec, self._norm, self)
        self.spec = msgspec.structs.replace(
            self.spec,
            out_features=lora.spec.base_features,
            spare_rows=lora.spec.base_features - lora.spec.rows,
            gated=False,
            activation=SWIGLU,
            residual=self.spec.residual and not lora.spec.residual,
        )

    def _read_matrix(self, reader: Reader) -> Matrix:
        return self._source.read(reader)

    def load(self, reader: Reader, kernel: LinearKernel) -> None:
        bias = reader.read(self._biases, self.spec.dtype) if self._biases else None
        norm = self._norm.read(reader, self.spec.in_features) if self._norm else None
        matrix = self._read_matrix(reader)
        if spare := self.spec.spare_rows:
            matrix = Matrix(functional.pad(matrix.values, (0, 0, 0, spare)))
            bias = None if bias is None else functional.pad(bias, (0, spare))
            self.spare_rows = matrix.values[-spare:]
        self._kernel = kernel
        self._packed = kernel.pack(LinearWeights(matrix, bias, norm))

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            spec = self._lora.spec if self._lora else self.spec
            out = x.new_empty(x.shape[0], spec.out_features, dtype=spec.output_dtype)
        self._multiply(x, out)
        return out

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        if not self._lora:
            self._kernel(x if self._kernel.takes_strided_input else x.contiguous(), self._packed, out)
            return
        x = x.contiguous()
        base = out if self._lora.spec.in_place else out.new_empty(x.shape[0], self.spec.out_features)
        self._kernel(x, self._packed, base)
        self._lora(x, base, out)

    def accumulate(self, x: Tensor, out: Tensor) -> None:
        """For a `residual` layer: adds this rank's partial result to `out`."""
        if not self._spare:
            self._multiply(x, out)

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """For a `residual` layer: adds the result, all-reduced, to the residual `stream`."""
        if self.reduce.folded:
            self.accumulate(x, stream)
            return
        update = torch.zeros_like(stream)
        self.accumulate(x, update)
        self.reduce(update, stream)


class Projection:
    """Several weights on one normalised input: one GEMM, or one for each run that is quantized alike.

    The keywords are `Linear`'s.
    """

    def __init__(
        self,
        context: Context,
        weights: Sequence[Stored],
        norm: RmsNorm,
        *,
        bias: bool = False,
        reads_residual: bool = True,
        usually_dense: bool = False,
    ) -> None:
        runs = groupby(weights, partial(context.quantization.encoding, usually_dense=usually_dense))
        self._linears = [
            Linear(context, list(run), bias=bias, norm=norm, reads_residual=reads_residual, usually_dense=usually_dense)
            for _, run in runs
        ]

    def release_norm(self) -> RmsNorm | None:
        norms = [linear.release_norm() for linear in self._linears]
        return norms[0]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if len(self._linears) == 1:
            return self._linears[0](hidden_states)
        return torch.cat([linear(hidden_states) for linear in self._linears], dim=1)


def head_rows(heads: range, head_size: int, start: int = 0) -> range:
    """The rows, or columns, that a range of heads takes up in a weight."""
    return range(start + heads.start * head_size, start + heads.stop * head_size)
