"""The token embedding and the LM head. Each tensor-parallel rank holds a shard of the vocabulary."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.linear import Linear
from engine.spec.weights import DENSE, Matrix

# Gives dummy embeddings a variance of 1. Smaller ones drown in what attention adds to all of a sequence's tokens alike,
# and those tokens then go to the same few experts.
_DUMMY_GAIN = 58


class Embedding(Layer):
    """Token ids to hidden states in the residual's dtype, multiplied by `scale`."""

    def __init__(self, context: Context, name: str, *, vocab_size: int, hidden_size: int, scale: float = 1) -> None:
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.dtype = context.residual_dtype
        self._parallel = context.parallel
        self._table_dtype = context.dtype
        self.scale = scale
        self.rows = context.parallel.shares(vocab_size)[context.parallel.rank]
        super().__init__(context, None, [Stored(f"{name}.weight", (vocab_size, hidden_size), self.rows)])

    def load(self, reader: Reader, kernel: None) -> None:
        self.table = reader.read(self.stored, self._table_dtype)
        if reader.invents:
            self.table.mul_(_DUMMY_GAIN / self.scale)

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._parallel.size == 1:
            embeddings = self.table.index_select(0, tokens)
        else:
            wanted = tokens - self.rows.start
            held = wanted.clamp(0, len(self.rows) - 1)
            embeddings = torch.where((held == wanted)[:, None], self.table.index_select(0, held), 0)
            self._parallel.all_reduce(embeddings)  # exact in 16 bits: all ranks but one add zeros
        hidden_states = embeddings.to(self.dtype)
        if self.scale != 1:
            hidden_states.mul_(self.scale)
        return hidden_states


class Head(Linear):
    """The final norm and the LM head: fp32 logits, multiplied by `scale`.

    A `tied` one shares the embedding's table. With `cap`, the logits then become cap × tanh(logits / cap).
    """

    def __init__(
        self,
        context: Context,
        name: str,
        embedding: Embedding,
        *,
        norm: RmsNorm,
        tied: bool,
        scale: float = 1,
        cap: float | None = None,
    ) -> None:
        scaled_norm = dataclasses.replace(norm, scale=norm.scale * scale / (cap or 1))
        weight = Stored(f"{name}.weight", embedding.stored[0].shape, embedding.rows, optional=tied)
        super().__init__(context, [weight], norm=scaled_norm, output_dtype=torch.float32, usually_dense=True)
        self.tied_to = embedding if tied and self.spec.weight_format == DENSE else None
        self._widths = [len(share) for share in context.parallel.shares(embedding.vocab_size)]
        self.final_norm = norm
        self._parallel = context.parallel
        self._name = name
        self._embedding = embedding
        self._scale = scale
        self._cap = cap
        self._shared: list[Matrix] | None = None
        """Hands the weight on to a head that `after` made."""

    def after(self, context: Context, norm: RmsNorm) -> "Head":
        """The same head after another norm. Only a dense weight is shared, because packing may overwrite others."""
        dense = self.spec.weight_format == DENSE
        other = Head(context, self._name, self._embedding, norm=norm, tied=dense, scale=self._scale, cap=self._cap)
        if dense:
            self._shared = other._shared = []
            other._matrices = ()  # declaring it as tied would make it optional in the checkpoint
        return other

    def _read_matrix(self, reader: Reader) -> Matrix:
        if self._shared:
            return self._shared.pop()
        matrix = self._read_own(reader)
        if self._shared is not None:
            self._shared.append(matrix)
        return matrix

    def _read_own(self, reader: Reader) -> Matrix:
        if self.tied_to is None:
            return super()._read_matrix(reader)
        shared = Matrix(self.tied_to.table)
        if not reader.holds(self._source.parts[0].name):
            return shared
        # Some tied checkpoints store the head as well. As in transformers, one that differs wins.
        own = super()._read_matrix(reader)
        return shared if torch.equal(own.values, shared.values) else own

    def logits(self, stream: Tensor, out: Tensor) -> Tensor:
        """Fills `out` with the logits of the hidden states `stream`, over the whole vocabulary.

        Where the ranks divide a step's sampling, each fills only the rows that it samples.
        """
        parallel = self._parallel
        if parallel.size == 1:
            return self._capped(self(stream, out))
        shard = self._capped(self(stream))
        more_columns = max(self._widths) - self.spec.out_features
        if rows := parallel.logit_rows_per_rank:
            padded = functional.pad(shard, (0, more_columns, 0, parallel.size * rows - len(shard)))
            filled = out[parallel.rank * rows :][:rows]
            received = torch.empty_like(padded)
            parallel.all_to_all(received, padded)
            parts = list(received.split(rows))
        else:
            filled = out
            parts = parallel.all_gather(functional.pad(shard, (0, more_columns)))
        torch.cat([part[: len(filled), :width] for part, width in zip(parts, self._widths, strict=True)], 1, out=filled)
        return out

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.tanh_().mul_(self._cap) if self._cap else logits  # the norm's weight has divided them
