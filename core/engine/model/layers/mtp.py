"""A multi-token-prediction (MTP) layer: from a token's hidden state and the next token, the one after that."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.linear import Linear
from engine.model.layers.sublayer import Sublayer
from engine.model.reference.linear import rms_norm
from engine.spec.batch import Batch


class Predictor(Layer):
    """An MTP layer: projection([token_norm(embedding), state_norm(state)]), one block, `final_norm` and the head.

    A state is a hidden state after its final norm, in fp32: the target model's, or for a further token this
    layer's own. `mixer` is the block's attention.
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
        self._embedding = embedding
        self._attention = mixer
        self._feed_forward = feed_forward
        self._columns = context.parallel.share_columns(2 * size)
        self.projection = Stored(f"{projection}.weight", (size, 2 * size), columns=self._columns)
        self._project = Linear(context, [self.projection], residual=True, usually_dense=True)
        self._head = head.after(context, final_norm)
        self._norms = {"token": token_norm, "state": state_norm, "final": final_norm, "model": head.final_norm}
        super().__init__(context, None, [token_norm.stored(size), state_norm.stored(size)])

    def load(self, reader: Reader, kernel: None) -> None:
        self._norm_weights = {
            name: norm.read(reader, self._embedding.hidden_size) for name, norm in self._norms.items()
        }

    def _normed(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self._norms[name].spec, self._norm_weights[name])

    def model_state(self, stream: Tensor) -> Tensor:
        """The state for the target model's last hidden states, `stream`."""
        return self._normed("model", stream)

    def remember(self, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        """Runs as far as the attention, which writes the KV cache, and returns the residual."""
        joined = torch.cat([self._normed("token", self._embedding(tokens)), self._normed("state", states)], dim=1)
        own = joined[:, self._columns.start : self._columns.stop]
        residual = torch.zeros_like(states, dtype=self._embedding.dtype)
        self._project.add_to(
            residual, own.to(self._project.spec.dtype, copy=True, memory_format=torch.contiguous_format)
        )
        self._attention(residual, batch)
        return residual

    def predict(self, states: Tensor, tokens: Tensor, batch: Batch, logits: Tensor) -> Tensor:
        """Fills `logits`, and returns its own states."""
        residual = self.remember(states, tokens, batch)
        if isinstance(self._feed_forward, Sublayer):
            self._feed_forward(residual, batch)
        else:
            self._feed_forward(residual)
        self._head.logits(residual, logits)
        return self._normed("final", residual)
