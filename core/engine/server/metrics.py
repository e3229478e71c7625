"""What an operator watches: Prometheus metrics under vLLM's names, and a line in the log now and then."""

import time
from collections.abc import Iterator

from fastapi import FastAPI, Response
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.config.options import Options
from engine.scheduler.stats import Stats
from engine.server.dispatch import Dispatcher
from engine.server.middleware import Guards
from engine.utils.console import log

_SECONDS_BETWEEN_LINES = 10
_GAUGES = {
    "num_requests_running": ("running", "Requests that the model is working on."),
    "num_requests_waiting": ("waiting", "Requests in the queue."),
    "kv_cache_usage_perc": ("cache_usage", "The share of the KV cache that requests hold, from 0 to 1."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Times that a request gave up its KV cache blocks."),
    "prefix_cache_queries": ("prefix_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_hits", "Prompt tokens found there."),
    "encoded_images": ("encoded_images", "Pictures that went through the vision tower, because no cache had them."),
}
_SPECULATION = {
    "spec_decode_num_drafts": ("drafts", "Times that a request had drafts verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Drafted tokens that were verified."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Those of them that were accepted."),
}
_OFFLOADING = {
    "external_prefix_cache_hits": ("host_hits", "The prefix cache's hits that came back from host memory, in tokens."),
    "kv_offload_store_bytes": ("offloaded_bytes", "Bytes of cache that were copied to host memory."),
    "kv_offload_load_bytes": ("restored_bytes", "Bytes of cache that were copied back."),
}


class _SchedulerMetrics(Collector):
    """The scheduler's gauges and counters. They are read at each scrape, and cost nothing in between."""

    def __init__(self, dispatcher: Dispatcher, options: Options) -> None:
        self._dispatcher, self._options = dispatcher, options
        self._labels = dispatcher.metrics.labels
        self._counters = _COUNTERS | (_SPECULATION if options.speculation else {})
        self._counters |= _OFFLOADING if options.kv_offloading_bytes else {}

    def collect(self) -> Iterator[Metric]:
        stats = self._dispatcher.frontend.stats
        options = self._options
        names, labels = list(self._labels), list(self._labels.values())
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, self._counters)):
            for name, (field, text) in table.items():
                metric = kind(f"vllm:{name}", text, labels=names)
                metric.add_metric(labels, getattr(stats, field))
                yield metric
        settings = self._labels | {
            "block_size": stats.block_size,
            "num_gpu_blocks": stats.blocks,
            "cache_dtype": options.kv_cache_dtype,
            "enable_prefix_caching": options.enable_prefix_caching,
            "gpu_memory_utilization": options.gpu_memory_utilization,
        }
        cache = GaugeMetricFamily("vllm:cache_config_info", "The KV cache, in its labels.", labels=list(settings))
        cache.add_metric(list(map(str, settings.values())), 1)
        yield cache


def add_metrics(app: FastAPI, dispatcher: Dispatcher, guards: Guards, options: Options) -> None:
    registry = dispatcher.metrics.registry
    registry.register(_SchedulerMetrics(dispatcher, options))
    ProcessCollector(registry=registry)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/load")
    async def load() -> dict[str, int]:
        return {"server_load": guards.open_requests}


class StatsLogger:
    """Logs throughput, queue and cache use every few seconds, unless the server is idle."""

    def __init__(self) -> None:
        self._before, self._since = Stats(), time.monotonic()

    def tick(self, stats: Stats, now: float) -> None:
        if (seconds := now - self._since) < _SECONDS_BETWEEN_LINES:
            return
        before, self._before, self._since = self._before, stats, now
        if stats.generated_tokens == before.generated_tokens and not stats.running and not stats.waiting:
            return
        parts = [
            f"Prompt {(stats.prompt_tokens - before.prompt_tokens) / seconds:,.1f} tokens/s",
            f"generation {(stats.generated_tokens - before.generated_tokens) / seconds:,.1f} tokens/s",
            f"{stats.running} running",
            f"{stats.waiting} waiting",
            f"KV cache {stats.cache_usage:.1%}",
        ]
        if queries := stats.prefix_queries - before.prefix_queries:
            parts.append(f"prefix hits {(stats.prefix_hits - before.prefix_hits) / queries:.1%}")
        if drafted := stats.draft_tokens - before.draft_tokens:
            parts.append(f"drafts accepted {(stats.accepted_tokens - before.accepted_tokens) / drafted:.1%}")
        if preemptions := stats.preemptions - before.preemptions:
            parts.append(f"{preemptions} preempted")
        log.info("%s", ", ".join(parts))
