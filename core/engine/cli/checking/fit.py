"""Estimates, from a plan alone, how a GPU's memory is spent and how fast one request can be decoded."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from engine.cli.checking.setup import Setup
from engine.config.options import Options
from engine.config.parallel import ranks_per_replica
from engine.model.layers.cached import CachedLayer
from engine.model.layers.embedding import Head
from engine.planner.plan import Plan, state_bytes
from engine.platform.registry import Registry
from engine.spec.linear import LinearSpec
from engine.spec.moe import MoeSpec
from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.worker import memory

_LIVE_LOGITS = 8  # with penalties and logprobs
_FULLEST = 0.95
_GPUS_IN_A_HOST, _MOST_HOSTS = 8, 16


class Room(NamedTuple):
    """Bytes on one GPU."""

    weights: int
    states: int
    working: int
    """Activations, logits, workspace, graphs and a reserve."""
    page: int
    spare: int
    """What is left for pages. It may be negative."""


def estimate_room(plan: Plan, options: Options) -> Room:
    """Start-up measures the working memory instead."""
    specs = [layer.spec for layer in plan.layers if layer.spec and not isinstance(layer, Head)]
    # At a step's peak: the widest activation, beside a product's input and output.
    products = max((spec.token_bytes for spec in specs if isinstance(spec, LinearSpec)), default=0)
    working = plan.token_budget * (max(spec.token_bytes for spec in specs) + 2 * products)
    working += _LIVE_LOGITS * plan.lines * plan.sampling.vocab_size * torch.float32.itemsize + memory.set_aside(plan)
    states = (plan.max_num_seqs + plan.snapshots) * state_bytes(plan.layers, plan.operations)
    kernels = [
        cast(Any, plan.kernel(layer.spec)) for layer in plan.layers if isinstance(layer, CachedLayer) and layer.spec
    ]
    page = max(sum(kernel.layout.page_bytes for kernel in kernels), 1)
    allowed = memory.allowed_bytes(plan.placement.target.memory_bytes, options)
    return Room(plan.weight_bytes, states, working, page, allowed - plan.weight_bytes - states - working)


def cache_tokens(plans: Sequence[Plan], options: Options) -> int:
    """Raises the error that start-up would, if the model does not fit."""
    pages = []
    for plan in plans:
        room, card = estimate_room(plan, options), plan.placement.target
        if room.spare < room.page:
            raise EngineError(
                f"{size(room.weights)} of weights and {size(room.states + room.working)} of working memory leave no "
                f"room for a KV cache in the {size(memory.allowed_bytes(card.memory_bytes, options))} to be used."
            )
        pages.append(memory.pages_in(room.spare, plan, options, room.page))
    return min(pages) * plans[0].page_size


def speed_ceiling(plans: Sequence[Plan]) -> float | None:
    """Tokens a second for one short request, if only reading the weights took time. Stages take turns."""
    stages: dict[int, float] = {}
    for plan in plans:
        read = 0.0
        for layer in plan.layers:
            spec = layer.spec
            if isinstance(spec, MoeSpec):
                read += layer.nbytes * (spec.routing.top_k + spec.shared) / (spec.experts + spec.shared)
            elif spec or (plan.model.head.tied_to and plan.parallel.last_stage):
                read += layer.nbytes
        stages[plan.parallel.stage] = max(stages.get(plan.parallel.stage, 0), read)
    return plans[0].placement.target.bandwidth / sum(stages.values()) or None


def nearest_that_fit(setup: Setup, registry: Registry, weights: int) -> list[str]:
    """Flags that make it fit: each small change that is enough by itself, or else the fewest GPUs."""
    options = setup.options
    small: list[dict[str, Any]] = [
        {"gpu_memory_utilization": max(_FULLEST, options.gpu_memory_utilization)},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": None},
    ]
    found, card = [], setup.plan(registry).placement.target
    if weights < card.memory_bytes:
        found = [changes for changes in small if _differs(options, changes) and _fits(setup, registry, changes)]
        if tokens := _capacity(setup, registry):
            found.append({"max_model_len": tokens // 1024 * 1024 or tokens})
    larger = _layouts(options, weights * ranks_per_replica(options) // card.memory_bytes)
    found += [changes for changes in [next((each for each in larger if _fits(setup, registry, each)), None)] if changes]
    return [_as_flags(changes) for changes in found]


def _differs(options: Options, changes: dict[str, Any]) -> bool:
    return any(getattr(options, name) != value for name, value in changes.items())


def _capacity(setup: Setup, registry: Registry) -> int:
    """The first rank holds as much as any in its stage, and the stages with the two ends are the fullest."""
    options = setup.options
    try:
        ranks = {0, ranks_per_replica(options) - options.tensor_parallel_size}
        return cache_tokens([setup.plan(registry, rank) for rank in ranks], options)
    except EngineError:
        return 0


def _fits(setup: Setup, registry: Registry, changes: dict[str, Any]) -> bool:
    return _capacity(setup.with_options(**changes), registry) >= (setup.options.max_model_len or 1)


def _layouts(options: Options, fewest: int) -> Iterator[dict[str, Any]]:
    for group, hosts in [(2, 1), (4, 1), *((_GPUS_IN_A_HOST, hosts) for hosts in range(1, _MOST_HOSTS + 1))]:
        if group * hosts > max(ranks_per_replica(options), fewest):
            staged = hosts > 1 or options.pipeline_parallel_size > 1
            yield {"tensor_parallel_size": group} | ({"pipeline_parallel_size": hosts} if staged else {})


def _as_flags(changes: dict[str, Any]) -> str:
    flags = {f"--{name.replace('_', '-')}": value for name, value in changes.items()}
    if None in flags.values():
        return f"no {' or '.join(flags)}"
    return " ".join(f"{flag} {value}" for flag, value in flags.items())
