"""Qwen3.8-Flash-Next's multi-token-prediction layer, which has residual streams like its other blocks."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.layers import Batch, Context, DecoderConfig, Layer, Linear, Model, Predictor, Reader, RmsNorm, Stored
from engine_models.gated_streams import GatedStreams
from engine_models.streams import MakeSublayer, StreamBlocks

_BLOCK = "mtp.layers.0"


class StreamPredictor(Predictor):
    """A state is all the streams from before a read-out: the target model's, or for a further token this layer's own.

    One norm spans them all. Each then becomes fc_hidden(its part) + fc_embedding(norm(embedding)).
    """

    def __init__(
        self,
        context: Context,
        config: DecoderConfig,
        model: Model,
        connections: GatedStreams,
        attention: MakeSublayer,
        feed_forward: MakeSublayer,
    ) -> None:
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self._embedding, self._head = model.embedding, model.head
        self._width = connections.count * size
        self._state_norm = RmsNorm("mtp.pre_fc_norm_hidden", epsilon, 1)
        self.projection = Stored("mtp.fc_hidden.weight", (size, size))
        self._fc_hidden = Linear(context, [self.projection], usually_dense=True)
        token_norm = RmsNorm("mtp.pre_fc_norm_embedding", epsilon, 1)
        weight = Stored("mtp.fc_embedding.weight", (size, size))
        self._fc_embedding = Linear(context, [weight], norm=token_norm, usually_dense=True)
        self._block = StreamBlocks(connections, size)
        dropped_norm = RmsNorm("", epsilon, 1)
        for part, make in enumerate((attention, feed_forward)):
            self._block.append(make(config.num_hidden_layers, _BLOCK, dropped_norm), _BLOCK, part)
        self._read_out = connections.read_out("mtp.hyper_connection_mixer", adds_update=True)
        Layer.__init__(self, context, None, [self._state_norm.stored(self._width)])

    def load(self, reader: Reader, kernel: None) -> None:
        self._norm_weight = self._state_norm.read(reader, self._width)

    def model_state(self, stream: Tensor) -> Tensor:
        return stream.float()

    def _streams(self, states: Tensor, tokens: Tensor) -> Tensor:
        normed = functional.rms_norm(states, (self._width,), self._norm_weight, self._state_norm.epsilon)
        dtype = self._fc_hidden.spec.dtype
        # A stream at a time: as rows of one call they would reach kernels that start-up has not compiled.
        parts = [
            self._fc_hidden(part.to(dtype, copy=True, memory_format=torch.contiguous_format))
            for part in normed.split(self._embedding.hidden_size, dim=1)
        ]
        streams = torch.stack(parts, dim=1).to(self._embedding.dtype)
        return streams.add_(self._fc_embedding(self._embedding(tokens))[:, None]).flatten(1)

    def remember(self, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        streams = self._streams(states, tokens)
        self._block(streams, batch, count=1)
        return streams

    def predict(self, states: Tensor, tokens: Tensor, batch: Batch, logits: Tensor) -> Tensor:
        streams = self._streams(states, tokens)
        hidden_states, _ = self._read_out(streams, *self._block(streams, batch))
        self._head.logits(hidden_states, logits)
        return streams.float()
