"""How long replies take and how they end. A token costs one bisection: no lock, as all runs on the event loop."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from engine.frontend.reply import Reply

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]


class Histogram:
    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self.name, self.text, self.bounds = name, text, bounds
        self.counts, self.sum = [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    def __init__(self) -> None:
        self.endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.histograms: list[Histogram] = []
        self._latest: dict[Reply, float] = {}

        def histogram(name: str, text: str) -> Histogram:
            self.histograms.append(Histogram(name, text, _SECONDS if name.endswith("seconds") else _TOKENS))
            return self.histograms[-1]

        self._first = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._between = histogram("inter_token_latency_seconds", "Between two tokens of a reply.")
        self._whole = histogram("e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self._queue = histogram("request_queue_time_seconds", "Waiting to be scheduled.")
        self._prefill = histogram("request_prefill_time_seconds", "From being scheduled to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._pace = histogram("request_time_per_output_token_seconds", "A reply's average, after its first token.")
        self._prompt = histogram("request_prompt_tokens", "Of a request that finished.")
        self._reply = histogram("request_generation_tokens", "Of a request that finished.")

    def grown(self, reply: Reply, arrived: float, now: float) -> None:
        if (before := self._latest.get(reply)) is not None:
            self._between.add(now - before)
        elif reply.scheduled_at is not None:
            self._first.add(now - arrived)
            self._queue.add(reply.scheduled_at - reply.submitted_at)
            self._prefill.add(now - reply.scheduled_at)
        self._latest[reply] = now
        if reason := reply.output.finish_reason:
            tokens, decoding = len(reply.output.token_ids), now - (reply.first_token_at or now)
            self.endings[reason] += 1
            self._whole.add(now - arrived)
            self._decode.add(decoding)
            self._prompt.add(len(reply.request.prompt))
            self._reply.add(tokens)
            if tokens > 1:
                self._pace.add(decoding / (tokens - 1))

    def closed(self, reply: Reply) -> None:
        self._latest.pop(reply, None)
        self.endings["abort"] += not reply.output.finish_reason
