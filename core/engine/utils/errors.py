"""Errors that are meant for people: each message names the cause and the fix."""


class EngineError(RuntimeError):
    """The engine cannot start, or cannot go on. Shown without a traceback."""


class RequestError(ValueError):
    """One request is invalid. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
