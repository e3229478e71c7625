"""A multi-token-prediction (MTP) layer: from the model's state at one token and the next token, the one after that."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.linear import Linear
from engine.model.reference.linear import rms_norm
from engine.spec.batch import Batch


class Predictor(Layer):
    """stream = projection([token_norm(embedding), state_norm(state)]), then one block, `final_norm` and the head.

    A state is a stream after its final norm, in fp32: the model's, or for a further token this layer's own.
    """

    def __init__(
        self,
        context: Context,
        projection: str,
        embedding: Embedding,
        head: Head,
        *,
        token_norm: RmsNorm,
        state_norm: RmsNorm,
        final_norm: RmsNorm,
        mixer: Callable[[Tensor, Batch], None],
        feed_forward: Callable[[Tensor], None],
    ) -> None:
        size = embedding.hidden_size
        self._embedding, self._mixer, self._feed_forward = embedding, mixer, feed_forward
        self._columns = context.parallel.share_columns(2 * size)
        self.projection = Stored(f"{projection}.weight", (size, 2 * size), columns=self._columns)
        self._project = Linear(context, [self.projection], residual=True, usually_dense=True)
        self._head = head.after(context, final_norm)
        self._norms = {"token": token_norm, "state": state_norm, "final": final_norm, "model": head.final_norm}
        super().__init__(context, None, [token_norm.stored(size), state_norm.stored(size)])

    def load(self, reader: Reader, kernel: None) -> None:
        self._gains = {name: norm.read(reader, self._embedding.hidden_size) for name, norm in self._norms.items()}

    def _normed(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self._norms[name].spec, self._gains[name])

    def model_state(self, stream: Tensor) -> Tensor:
        return self._normed("model", stream)

    def remember(self, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        """Goes as far as writing the cache, and returns the stream."""
        joined = torch.cat([self._normed("token", self._embedding(tokens)), self._normed("state", states)], dim=1)
        own = joined[:, self._columns.start : self._columns.stop]
        stream = torch.zeros_like(states, dtype=self._embedding.dtype)
        self._project.add_to(stream, own.to(self._project.spec.dtype, copy=True, memory_format=torch.contiguous_format))
        self._mixer(stream, batch)
        return stream

    def predict(self, states: Tensor, tokens: Tensor, batch: Batch, logits: Tensor) -> Tensor:
        """Fills `logits`, and returns its own states."""
        stream = self.remember(states, tokens, batch)
        self._feed_forward(stream)
        self._head.logits(stream, logits)
        return self._normed("final", stream)
