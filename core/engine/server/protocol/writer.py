"""The interface of a response writer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from engine.server.protocol.choice import Choice
from engine.server.protocol.errors import Json


class Writer(ABC):
    """Writes a response in one route's format. All but `whole` return server-sent events, possibly none."""

    choices: Sequence[Choice]
    keep_alive = b": keep-alive\n\n"
    """What a stream sends when it has been silent."""
    keep_alive_seconds: float = 0
    """The silence before `keep_alive` is sent, unless --sse-keep-alive-interval is set. 0 sends none."""

    @abstractmethod
    def whole(self) -> Json: ...

    def read_prompt(self, choice: Choice) -> None:  # noqa: B027 (most formats say nothing of the prompt)
        """Does the slow part of a choice's first chunk ahead. Safe in a thread, while the reply grows."""

    @abstractmethod
    def chunk(self, choice: Choice) -> bytes:
        """The events for what a choice has gained. It runs for every token."""

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: Json) -> bytes: ...
