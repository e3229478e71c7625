"""Keeps a number of streams open against a server, and measures TTFT, ITL, TPOT and throughput."""

import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.cli.client.endpoint import Endpoint
from engine.utils.errors import EngineError


@dataclass
class Trace:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    """The times of the events that carried tokens. One may carry several."""
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def decoding(self) -> float:
        return self.arrivals[-1] - self.arrivals[0]


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Level:
    concurrency: int
    completed: int
    failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    inter_token_latency_ms: Spread | None
    time_per_output_token_ms: Spread | None
    """Each request's average, after its first token."""
    client_cpu_share: float
    """The client's use of one core. Near 1, the client is the limit."""


def trace(endpoint: Endpoint, route: str, body: bytes) -> Trace:
    result = Trace(time.perf_counter())
    for event in endpoint.stream(route, body):
        if any(_has_tokens(choice, bool(result.arrivals)) for choice in event.get("choices") or ()):
            result.arrivals.append(time.perf_counter())
        result.usage = event.get("usage") or result.usage
    return result


def _has_tokens(choice: dict[str, Any], begun: bool) -> bool:
    """Whether an event carries a token, which may have no text, rather than only the role or the finish reason."""
    delta = choice.get("delta") or {}
    if choice.get("text") or choice.get("token_ids") or any(value for key, value in delta.items() if key != "role"):
        return True
    return not begun if choice.get("finish_reason") else not delta.get("role")


def measure(
    endpoint: Endpoint, route: str, bodies: Sequence[bytes], concurrency: int, arrivals: Sequence[float] = ()
) -> Level:
    """Sends each request when a stream is free, and no sooner than its time in `arrivals`, in seconds."""
    waiting = deque(zip(bodies, arrivals or [0.0] * len(bodies), strict=True))
    traces: list[Trace] = []
    errors: list[str] = []

    def work() -> None:
        while True:
            try:
                body, due = waiting.popleft()
            except IndexError:
                return
            time.sleep(max(began + due - time.perf_counter(), 0))
            try:
                traces.append(trace(endpoint, route, body))
            except EngineError as error:
                errors.append(str(error))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(concurrency)]
    began, used = time.perf_counter(), time.process_time()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seconds, used = time.perf_counter() - began, time.process_time() - used
    tokens, timed = sum(each.tokens for each in traces), [each for each in traces if each.arrivals]
    return Level(
        concurrency=concurrency,
        completed=len(traces),
        failed=len(bodies) - len(traces),
        first_error=errors[0] if errors else None,
        seconds=round(seconds, 4),
        prompt_tokens=sum(each.usage.get("prompt_tokens") or 0 for each in traces),
        cached_tokens=sum((each.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for each in traces),
        output_tokens=tokens,
        requests_per_second=round(len(traces) / seconds, 3),
        output_tokens_per_second=round(tokens / seconds, 1),
        time_to_first_token_ms=_spread([each.arrivals[0] - each.sent for each in timed]),
        inter_token_latency_ms=_spread([b - a for each in timed for a, b in itertools.pairwise(each.arrivals)]),
        time_per_output_token_ms=_spread([each.decoding / (each.tokens - 1) for each in timed if each.tokens > 1]),
        client_cpu_share=round(used / seconds, 2),
    )


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    return Spread(*(round(1000 * each, 3) for each in (statistics.fmean(seconds), cuts[49], cuts[89], cuts[98])))
