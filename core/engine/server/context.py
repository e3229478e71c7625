"""What the middleware knows about the HTTP request that the current task serves."""

import re
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class RequestContext:
    arrival: float = field(default_factory=time.monotonic)
    """When the headers came, so that latency includes reading and tokenizing the body."""
    body_bytes: int = 0
    client_id: str = ""
    """From the header X-Request-Id, or the field `request_id`."""
    _own_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def id(self) -> str:
        """What the log and the response call the request."""
        return self.client_id or self._own_id


def clean_id(given: str | None) -> str:
    """A client's id, made safe for a header and for the log."""
    return re.sub(r"[^!-~]", "_", (given or "")[:128])


def response_id() -> str:
    return current_request.get(RequestContext()).id


current_request = ContextVar[RequestContext]("current_request")
