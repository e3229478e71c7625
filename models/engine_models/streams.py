"""The frame of a decoder whose residual has several streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine.layers import Batch, Context, Decoder, DecoderConfig, Head, Model, RmsNorm, Sublayer

MakeSublayer = Callable[[int, str, RmsNorm], Sublayer]
Addition = Callable[[Tensor, Batch], None]
"""Adds something to the streams, in place."""


class Junction(Protocol):
    """The step between two sublayers: it adds the first one's update to the streams, and reads the next one's input."""

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`gates` come from the junction before. Returns the input and its own gates, and leaves `update` zeroed."""


class Connections(ABC):
    """A way to connect sublayers to `count` streams. It makes the junctions."""

    count: int

    @abstractmethod
    def before(self, sublayer: Sublayer, block: str, part: int, *, adds_update: bool) -> Junction:
        """The one before a block's attention, which is `part` 0, or its feed-forward network."""

    @abstractmethod
    def before_head(self, head: Head) -> Junction:
        """The one after the last block."""

    @abstractmethod
    def only_adding(self) -> Junction:
        """One that reads nothing, for where the streams themselves are needed."""


class _Step(NamedTuple):
    name: str
    """In profiles."""
    sublayer: Sublayer
    junction: Junction
    addition: Addition | None
    before_addition: Junction | None


class StreamDecoder(Model):
    """A `Decoder` whose sublayers are joined by `connections`. Each stream starts as a copy of the embedding.

    `additions` makes what is added to the streams before a block, if anything, from its index and its name.
    `options` are the other arguments of `Decoder`. A predictor's block has a plain residual.
    Every sublayer gets the whole batch.
    """

    def __init__(
        self,
        context: Context,
        config: DecoderConfig,
        connections: Connections,
        attention: MakeSublayer,
        feed_forward: MakeSublayer,
        *,
        additions: Callable[[int, str], Addition | None] | None = None,
        **options: Any,
    ) -> None:
        self._steps: list[_Step] = []

        def make(part: int, index: int, block: str, norm: RmsNorm) -> Sublayer:
            sublayer = (attention, feed_forward)[part](index, block, norm)
            if index < config.num_hidden_layers:
                addition = additions(index, block) if additions and not part else None
                before_addition = connections.only_adding() if addition and self._steps else None
                junction = connections.before(sublayer, block, part, adds_update=bool(self._steps) and not addition)
                name = f"layers.{index}.{('attention', 'feed_forward')[part]}"
                self._steps.append(_Step(name, sublayer, junction, addition, before_addition))
            return sublayer

        # The junctions have taken every norm that can be released, so `Decoder` moves none to a reduce.
        frame = Decoder(context, config, partial(make, 0), partial(make, 1), **options)
        self.embedding, self.head, self.predictor = frame.embedding, frame.head, frame.predictor
        self.max_length, self.skipped, self.captures_prefill = frame.max_length, frame.skipped, frame.captures_prefill
        self.streams = connections.count
        self._first_stage = context.parallel.first_stage
        self._last = connections.before_head(self.head) if context.parallel.last_stage else connections.only_adding()

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        streams = residual.repeat(1, self.streams) if self._first_stage else residual
        update = streams.new_zeros(len(streams), self.embedding.hidden_size)
        own_update = None
        gates = None
        profiling = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        for name, sublayer, junction, addition, before_addition in self._steps:
            with torch.profiler.record_function(name) if profiling else nullcontext():
                if before_addition:
                    before_addition(streams, update, gates)
                if addition:
                    addition(streams, batch)
                hidden_states, gates = junction(streams, update, gates)
                if sublayer.reduce.folded:
                    sublayer.add_update(hidden_states, batch, update)
                    continue
                if own_update is None:
                    own_update = torch.zeros_like(update)
                sublayer.add_update(hidden_states, batch, own_update)
                sublayer.reduce(own_update, update)  # its residual is the zeroed `update`, which so becomes the sum
        return self._last(streams, update, gates)[0]
