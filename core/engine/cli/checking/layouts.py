"""Compares the ways to lay a model out on the same GPUs, by the room for its cache and by estimated speed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.cli.checking import fit
from engine.cli.checking.setup import Setup
from engine.config.options import Options
from engine.config.parallel import count_ranks
from engine.platform.registry import Registry
from engine.utils.errors import EngineError
from engine.worker import cache_sizes

FEW_CONTEXTS = 32
"""A model fits poorly if its replicas' caches hold fewer requests of the longest context."""

_PLAIN: dict[str, Any] = {
    "tensor_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_expert_parallel": False,
}


class Layout(NamedTuple):
    """What a layout would give. Speeds are ceilings in tokens a second, from the bytes that a step reads."""

    flags: str
    kv_tokens: int
    """Of all replicas together."""
    max_model_len: int
    one_request: float
    full_cache: float
    """With as many requests of `max_model_len` as the cache holds."""


def compare(setup: Setup, registry: Registry) -> list[Layout]:
    """The layouts that fit, with the largest cache first."""

    def attempt(changes: dict[str, Any]) -> Layout | None:
        try:
            return _estimate(setup.with_options(**_PLAIN | changes), registry, fit.as_flags(changes))
        except EngineError:
            return None  # it does not fit, or cannot work for this model

    widest, *others = _candidates(setup.options)
    group = widest["tensor_parallel_size"]
    sharded = (widest | {"decode_context_parallel_size": size} for size in range(group, 1, -1) if group % size == 0)
    most_sharded = next(filter(None, map(attempt, sharded)), None)
    layouts = filter(None, [attempt(widest), most_sharded, *map(attempt, others)])
    return sorted(layouts, key=lambda layout: -layout.kv_tokens)


def _candidates(options: Options) -> Iterator[dict[str, Any]]:
    gpus = count_ranks(options)
    group = gpus // options.nnodes
    stages = {"pipeline_parallel_size": options.nnodes} if options.nnodes > 1 else {}
    yield {"tensor_parallel_size": group, **stages}
    yield {"data_parallel_size": gpus, "enable_expert_parallel": True}
    if group % 2 == 0:
        half = {"tensor_parallel_size": group // 2}
        yield half | {"pipeline_parallel_size": 2 * options.nnodes}
        yield half | {"data_parallel_size": 2 * options.nnodes}
        if group > 2:
            yield half | {"data_parallel_size": 2 * options.nnodes, "enable_expert_parallel": True}


def _estimate(setup: Setup, registry: Registry, flags: str) -> Layout | None:
    options = setup.options
    group, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    plans = [setup.plan(registry, stage * group) for stage in range(stages)]
    first = plans[0]
    if options.enable_expert_parallel and not first.spread_layers:
        return None
    cache = fit.estimate_cache(plans, options)
    context = cache_sizes.longest_request(cache.blocks, first)
    requests = min(max(cache.tokens // context, 1), first.max_num_seqs)
    cache_read = cache.nbytes * min(requests * context / cache.tokens, 1)
    # Stages read their weights once for each of their micro-batches. A full batch hits nearly every expert.
    step_bytes = min(stages, requests) * max(plan.weight_bytes for plan in plans) + cache_read
    replicas = options.data_parallel_size
    full_cache = replicas * requests * first.placement.target.bandwidth / step_bytes
    one_request = fit.speed_ceiling(plans) or 0
    return Layout(flags, replicas * cache.tokens, context, round(one_request, 1), round(full_cache, 1))
