"""The base writer of /v1/responses and /v1/messages: a reply as content blocks that open, grow and close."""

from abc import abstractmethod
from dataclasses import dataclass, field

import msgspec

from engine.server.protocol.choice import Call, Choice, new_id
from engine.server.protocol.errors import Json
from engine.server.protocol.writer import Writer
from engine.spec.formats import Kind


@dataclass
class Block:
    index: int
    kind: Kind
    call: Call | None
    id: str = field(default_factory=new_id)
    parts: list[str] = field(default_factory=list)
    cut: bool = False
    """Whether the token limit cut it short."""

    @property
    def text(self) -> str:
        """The block's text, or a call's arguments."""
        return "".join(self.parts)


class BlockWriter(Writer):
    def __init__(self, choice: Choice) -> None:
        self.choices, self._choice = [choice], choice
        self._blocks: list[Block] = []

    def whole(self) -> Json:
        self._advance()
        self._finish()
        return self._summary()

    def chunk(self, choice: Choice) -> bytes:
        return self._encode(self._advance() if choice.tokens else self._begin() + self._advance())

    def ending(self) -> bytes:
        return self._encode(self._finish() + self._close(self._blocks[-1]) + self._end())

    def _advance(self) -> list[Json]:
        choice, blocks = self._choice, self._blocks
        known, events = len(choice.calls), []
        for kind, text in choice.read():
            if kind == "call":
                events += self._next(kind, choice.calls[known])
                known += 1
                continue
            if kind != "arguments" and not (blocks and blocks[-1].kind == kind):
                events += self._next(kind)
            blocks[-1].parts.append(text)
            events += self._grow(blocks[-1], text)
        return events

    def _next(self, kind: Kind, call: Call | None = None) -> list[Json]:
        closing = self._close(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(len(self._blocks), kind, call))
        return closing + self._open(self._blocks[-1])

    def _finish(self) -> list[Json]:
        events = [] if self._blocks else self._next("content")  # clients expect at least one block
        self._blocks[-1].cut = self._choice.output.finish_reason == "length"
        return events

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %b\ndata: %b\n\n" % (one["type"].encode(), msgspec.json.encode(one)) for one in events)

    @abstractmethod
    def _summary(self) -> Json: ...

    @abstractmethod
    def _begin(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self) -> list[Json]: ...
