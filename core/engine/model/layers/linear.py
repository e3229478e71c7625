"""A matrix product whose weight may join several of the checkpoint's."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.quantization.source import MatrixSource
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.weights import Matrix


class Linear(Layer):
    spec: LinearSpec

    def __init__(
        self,
        context: Context,
        weights: Sequence[Stored],
        *,
        bias: bool = False,
        norm: RmsNorm | None = None,
        reads_stream: bool = True,
        gated: bool = False,
        residual: bool = False,
        output_dtype: torch.dtype | None = None,
        usually_dense: bool = False,
        spare: bool = False,
    ) -> None:
        """With a `norm`, its input is the residual stream, unless `reads_stream` says otherwise."""
        self._source = source = MatrixSource(
            context.quantization, weights, context.dtype, usually_dense=usually_dense, biased=bias
        )
        rows, in_features = source.shape
        self._parallel, self._norm, self._spare = context.parallel, norm, spare
        biases = [Stored(w.name.removesuffix("weight") + "bias", w.shape[:1], w.rows) for w in weights if bias]
        # Partial results are summed over the ranks, so only one of them may add the bias.
        self._biases = [] if residual and context.parallel.rank else biases
        spec = LinearSpec(
            in_features=in_features,
            out_features=rows // 2 if gated else rows,
            dtype=context.dtype,
            input_dtype=context.residual_dtype if norm and reads_stream else context.dtype,
            output_dtype=output_dtype or (context.residual_dtype if residual else context.dtype),
            weight_format=source.form,
            bias=bool(self._biases),
            norm=norm.spec if norm else None,
            gated=gated,
            residual=residual,
        )
        super().__init__(context, spec, [*biases, *([norm.stored(in_features)] if norm else [])], [source])

    def _read_matrix(self, reader: Reader) -> Matrix:
        return self._source.read(reader)

    def load(self, reader: Reader, kernel: LinearKernel) -> None:
        bias = reader.read(self._biases, self.spec.dtype) if self._biases else None
        norm = self._norm.read(reader, self.spec.in_features) if self._norm else None
        self._kernel = kernel
        self._packed = kernel.pack(LinearWeights(self._read_matrix(reader), bias, norm))

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(x.shape[0], self.spec.out_features, dtype=self.spec.output_dtype)
        self._kernel(x, self._packed, out)
        return out

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """For a `residual` layer: adds the product, summed over the ranks, to the residual stream."""
        if self._parallel.rank:
            stream.zero_()
        if not self._spare:
            self._kernel(x, self._packed, stream)
        self._parallel.all_reduce(stream)


def projection(
    context: Context, weights: Sequence[Stored], norm: RmsNorm, *, bias: bool = False
) -> Callable[[Tensor], Tensor]:
    """Projects the residual stream: in one product, unless the weights are not all quantized alike."""
    runs = groupby(weights, context.quantization.encoding)
    products = [Linear(context, list(run), bias=bias, norm=norm) for _, run in runs]
    if len(products) == 1:
        return products[0]
    return lambda stream: torch.cat([product(stream) for product in products], dim=1)


def scaled(span: range, size: int, start: int = 0) -> range:
    """The rows or columns of a span of heads."""
    return range(start + span.start * size, start + span.stop * size)
