"""From tokens to the residual stream, and from there to logits."""

import torch
from torch import Tensor

from engine.checkpoint.stored import Reader, Stored
from engine.layers.base import Context, Layer, RmsNorm
from engine.layers.linear import Linear
from engine.ops.weights import DENSE, Matrix


class Embedding(Layer):
    def __init__(self, context: Context, name: str, *, vocab_size: int, hidden_size: int) -> None:
        super().__init__(context, None, [Stored(f"{name}.weight", (vocab_size, hidden_size))])
        self._dtype, self._residual_dtype = context.dtype, context.residual_dtype

    def load(self, reader: Reader, kernel: None) -> None:
        self.table = reader.read(self.stored, self._dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.table.index_select(0, tokens).to(self._residual_dtype)


class Head(Linear):
    """The final norm and the fp32 logits. A `tied` head shares the embedding's table."""

    def __init__(self, context: Context, name: str, embedding: Embedding, *, norm: RmsNorm, tied: bool) -> None:
        weight = Stored(f"{name}.weight", embedding.stored[0].shape, optional=tied)
        super().__init__(context, [weight], norm=norm, output_dtype=torch.float32, usually_dense=True)
        self._tied_to = embedding if tied and self.spec.weight_format == DENSE else None

    def _read_matrix(self, reader: Reader) -> Matrix:
        if self._tied_to is None:
            return super()._read_matrix(reader)
        shared = Matrix(self._tied_to.table)
        if not reader.holds(self._source.parts[0].name):
            return shared
        # Some tied checkpoints store the head as well. As in transformers, one that differs wins.
        own = super()._read_matrix(reader)
        return shared if torch.equal(own.values, shared.values) else own
