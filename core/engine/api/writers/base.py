"""What the server asks of a route's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from engine.api.choice import Choice
from engine.api.errors import Json


class Writer(ABC):
    """One route's format. All but `whole` return server-sent events, possibly none."""

    choices: Sequence[Choice]

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def chunk(self, choice: Choice) -> bytes:
        """Runs for every token."""

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: Json) -> bytes: ...
