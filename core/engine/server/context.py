"""What the middleware knows about the HTTP request that the current task serves."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class RequestContext:
    arrival: float = field(default_factory=time.monotonic)
    """When the headers came, so that latency includes reading and tokenizing the body."""
    body_bytes: int = 0


current_request = ContextVar[RequestContext]("current_request")
