"""Per-request Prometheus metrics: latencies, lengths and finish reasons, with vLLM's names and buckets."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from engine.frontend.reply import Reply

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_FIRST_TOKEN_BUCKETS = (*_FIRST_TOKEN, 640, 2560)
_PER_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)


class RequestMetrics:
    """Observes each reply as it grows. `registry` is what /metrics serves."""

    def __init__(self, model_name: str, max_model_len: int) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.labels = {"model_name": model_name, "engine": "0"}
        self._last_token_at: dict[Reply, float] = {}
        lengths = [step * 10**power for power in range(9) for step in (1, 2, 5) if step * 10**power <= max_model_len]

        def histogram(name: str, text: str, buckets: Sequence[float] = _REQUEST_BUCKETS) -> Histogram:
            metric = Histogram(f"vllm:{name}", text, list(self.labels), registry=self.registry, buckets=buckets)
            return metric.labels(**self.labels)

        self._ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_BUCKETS)
        self._itl = histogram("inter_token_latency_seconds", "Between two tokens of a reply.", _PER_TOKEN_BUCKETS)
        self._tpot = histogram(
            "request_time_per_output_token_seconds", "A reply's average, after its first token.", _PER_TOKEN_BUCKETS
        )
        self._e2e = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "Waiting to be scheduled.")
        self._prefill = histogram("request_prefill_time_seconds", "From being scheduled to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompt_tokens = histogram("request_prompt_tokens", "Prompt tokens of a finished request.", lengths)
        self._output_tokens = histogram("request_generation_tokens", "Output tokens of a finished request.", lengths)
        finished = Counter(
            "vllm:request_success", "Replies that ended.", [*self.labels, "finished_reason"], registry=self.registry
        )
        self._finished = {
            reason: finished.labels(**self.labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }

    def on_tokens(self, reply: Reply, arrived: float, now: float) -> None:
        if (before := self._last_token_at.get(reply)) is not None:
            self._itl.observe(now - before)
        elif reply.scheduled_at is not None:
            self._ttft.observe(now - arrived)
            self._queue.observe(reply.scheduled_at - reply.submitted_at)
            self._prefill.observe(now - reply.scheduled_at)
        self._last_token_at[reply] = now
        if reason := reply.output.finish_reason:
            tokens = len(reply.output.token_ids)
            decoding = now - (reply.first_token_at or now)
            self._finished[reason].inc()
            self._e2e.observe(now - arrived)
            self._decode.observe(decoding)
            self._prompt_tokens.observe(len(reply.request.prompt))
            self._output_tokens.observe(tokens)
            if tokens > 1:
                self._tpot.observe(decoding / (tokens - 1))

    def on_close(self, reply: Reply) -> None:
        self._last_token_at.pop(reply, None)
        if not reply.output.finish_reason:
            self._finished["abort"].inc()
