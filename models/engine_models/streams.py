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
    def before_head(self, head: Head, *, adds_update: bool) -> Junction:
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


class StreamBlocks:
    """A run of sublayers, each with the junction before it."""

    def __init__(self, connections: Connections, hidden_size: int) -> None:
        self._connections = connections
        self._hidden_size = hidden_size
        self._steps: list[_Step] = []

    def append(self, sublayer: Sublayer, block: str, part: int, addition: Addition | None = None) -> None:
        """`part` is 0 for a block's attention, and 1 for its feed-forward network. `addition` comes before it."""
        connections = self._connections
        before_addition = connections.only_adding() if addition and self._steps else None
        junction = connections.before(sublayer, block, part, adds_update=bool(self._steps) and not addition)
        name = f"layers.{block.rpartition('.')[2]}.{('attention', 'feed_forward')[part]}"
        self._steps.append(_Step(name, sublayer, junction, addition, before_addition))

    def __call__(self, streams: Tensor, batch: Batch, count: int | None = None) -> tuple[Tensor, Tensor | None]:
        """Runs the first `count` sublayers, or all. Returns the last one's update and gates, for one more junction."""
        update = streams.new_zeros(len(streams), self._hidden_size)
        own_update = None
        gates = None
        profiling = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        for name, sublayer, junction, addition, before_addition in self._steps[:count]:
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
                sublayer.reduce(own_update, update)  # adds the ranks' sum to `update`, which is zero
        return update, gates


class StreamDecoder(Model):
    """A `Decoder` whose sublayers are joined by `connections`. Each stream starts as a copy of the embedding.

    `additions` makes what is added to the streams before a block, if anything, from its index and its name.
    `options` are the other arguments of `Decoder`, whose predictor has a plain residual.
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
        returns_streams: bool = False,
        **options: Any,
    ) -> None:
        self._blocks = StreamBlocks(connections, config.hidden_size)

        def make(part: int, index: int, block: str, norm: RmsNorm) -> Sublayer:
            sublayer = (attention, feed_forward)[part](index, block, norm)
            if index < config.num_hidden_layers:
                self._blocks.append(sublayer, block, part, additions(index, block) if additions and not part else None)
            return sublayer

        # The junctions have taken every norm that can be released, so `Decoder` moves none to a reduce.
        frame = Decoder(context, config, partial(make, 0), partial(make, 1), **options)
        self.embedding, self.head, self.predictor = frame.embedding, frame.head, frame.predictor
        self.max_length, self.skipped, self.captures_prefill = frame.max_length, frame.skipped, frame.captures_prefill
        self.streams = connections.count
        self.returns_streams = returns_streams
        self._first_stage = context.parallel.first_stage
        self._read_out = None
        if context.parallel.last_stage and not returns_streams:
            self._last = connections.before_head(self.head, adds_update=True)
            return
        self._last = connections.only_adding()
        if context.parallel.last_stage:
            self._read_out = connections.before_head(self.head, adds_update=False)

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        streams = residual.repeat(1, self.streams) if self._first_stage else residual
        return self._last(streams, *self._blocks(streams, batch))[0]

    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        if self._read_out:
            unread = hidden_states.new_empty(len(hidden_states), self.embedding.hidden_size)
            hidden_states, _ = self._read_out(hidden_states, unread, None)
        return self.head.logits(hidden_states, out)
