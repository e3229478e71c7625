"""DeepSeek-V4's multi-token-prediction layer, which has residual streams like its other blocks."""

import torch
from torch import Tensor

from engine.layers import Batch, Context, DecoderConfig, Layer, Linear, Model, Predictor, Reader, RmsNorm, Stored
from engine_models.streams import Connections, MakeSublayer, StreamBlocks

BLOCK = "mtp.0"


class V4Predictor(Predictor):
    """A state is all the streams from before a read-out: the target model's, or for a further token this layer's own.

    Each stream becomes h_proj(hnorm(stream)) + e_proj(enorm(embedding)). `connections` has the layer's own read-out.
    """

    def __init__(
        self,
        context: Context,
        config: DecoderConfig,
        model: Model,
        connections: Connections,
        attention: MakeSublayer,
        feed_forward: MakeSublayer,
    ) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(f"{BLOCK}.{name}", config.rms_norm_eps)

        size = config.hidden_size
        self._embedding = model.embedding
        self.projection = Stored(f"{BLOCK}.h_proj.weight", (size, size))
        self._h_proj = Linear(context, [self.projection], norm=norm("hnorm"))
        self._e_proj = Linear(context, [Stored(f"{BLOCK}.e_proj.weight", (size, size))], norm=norm("enorm"))
        self._block = StreamBlocks(connections, size)
        self._block.append(attention(config.num_hidden_layers, BLOCK, norm("attn_norm")), BLOCK, 0)
        self._block.append(feed_forward(config.num_hidden_layers, BLOCK, norm("ffn_norm")), BLOCK, 1)
        self._head = model.head.after(context, norm("norm"))
        self._read_out = connections.before_head(self._head, adds_update=True)
        Layer.__init__(self, context, None, [])

    def load(self, reader: Reader, kernel: None) -> None:
        """Its parts load their own weights."""

    def model_state(self, stream: Tensor) -> Tensor:
        return stream.float()

    def _streams(self, states: Tensor, tokens: Tensor) -> Tensor:
        dtype = self._embedding.dtype
        # A stream at a time: as rows of one call they would reach kernels that start-up has not compiled.
        parts = [
            self._h_proj(part.to(dtype, copy=True, memory_format=torch.contiguous_format))
            for part in states.split(self._embedding.hidden_size, dim=1)
        ]
        return torch.stack(parts, dim=1).to(dtype).add_(self._e_proj(self._embedding(tokens))[:, None]).flatten(1)

    def remember(self, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        streams = self._streams(states, tokens)
        self._block(streams, batch, count=1)
        return streams

    def predict(self, states: Tensor, tokens: Tensor, batch: Batch, logits: Tensor) -> Tensor:
        streams = self._streams(states, tokens)
        hidden_states, _ = self._read_out(streams, *self._block(streams, batch))
        self._head.logits(hidden_states, logits)
        return streams.float()
