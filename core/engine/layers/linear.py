"""A matrix product whose weight may join several of the checkpoint's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.layers.base import Context, Layer, Reader, Stored
from engine.ops.base import Norm
from engine.ops.linear import LinearKernel, LinearSpec, LinearWeights
from engine.ops.weights import Matrix


class Linear(Layer):
    spec: LinearSpec

    def __init__(
        self,
        context: Context,
        weights: Sequence[Stored],
        *,
        bias: bool = False,
        norm: tuple[str, float] | None = None,
        gated: bool = False,
        residual: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        """`norm` gives the name and epsilon of the RMS norm through which it reads the residual stream."""
        in_features = weights[0].wanted_shape[1]
        rows = sum(weight.wanted_shape[0] for weight in weights)
        self._parallel = context.parallel
        self._weights = weights
        self._norm = [Stored(f"{norm[0]}.weight", (in_features,))] if norm else []
        biases = [Stored(w.name.removesuffix("weight") + "bias", w.shape[:1], w.rows) for w in weights if bias]
        # Partial results are summed over the ranks, so only one of them may add the bias.
        self._biases = [] if residual and context.parallel.rank else biases
        spec = LinearSpec(
            in_features=in_features,
            out_features=rows // 2 if gated else rows,
            dtype=context.dtype,
            input_dtype=context.residual_dtype if norm else context.dtype,
            output_dtype=output_dtype or (context.residual_dtype if residual else context.dtype),
            bias=bool(self._biases),
            norm=Norm(norm[1]) if norm else None,
            gated=gated,
            residual=residual,
        )
        super().__init__(context, spec, [*weights, *biases, *self._norm])

    def _read_matrix(self, reader: Reader) -> Tensor:
        return reader.read(self._weights, self.spec.dtype)

    def load(self, reader: Reader, kernel: LinearKernel) -> None:
        bias = reader.read(self._biases, self.spec.dtype) if self._biases else None
        norm = reader.read(self._norm, torch.float32) if self._norm else None
        self._kernel = kernel
        self._packed = kernel.pack(LinearWeights(Matrix(self._read_matrix(reader)), bias, norm))

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(x.shape[0], self.spec.out_features, dtype=self.spec.output_dtype)
        self._kernel(x, self._packed, out)
        return out

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """For a `residual` layer: adds the product, summed over the ranks, to the residual stream."""
        if self._parallel.rank:
            stream.zero_()
        self._kernel(x, self._packed, stream)
        self._parallel.sum(stream)
