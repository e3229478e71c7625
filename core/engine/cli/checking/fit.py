"""Estimates, from a plan alone, how a GPU's memory is spent and how fast one request can be decoded."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from engine.cli.checking.setup import Setup
from engine.config.options import Options
from engine.config.parallel import count_ranks, ranks_per_replica, resolve_hosts
from engine.planner.plan import Plan
from engine.platform.registry import Registry
from engine.spec.cache_group import STATE
from engine.spec.kernel import Spec
from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.worker import cache_sizes, image_encoder, memory
from engine.worker.drafting.device import aux_bytes

_LIVE_LOGITS = 8  # copies of the logits, with penalties and logprobs
_HIGHEST_UTILIZATION = 0.95
_GPUS_IN_A_HOST = 8
_MAX_HOSTS = 16
_QUANTIZED = {
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "INT4": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}


class Change(NamedTuple):
    """Flags that make a model fit."""

    flags: str
    gpus: int
    """In all replicas together."""


class Room(NamedTuple):
    """How one GPU's memory is spent, in bytes."""

    weights: int
    states: int
    working: int
    """Activations, logits, workspace, graphs, a reserve, and for images the encoder cache and the tower's peak."""
    spare: int
    """What is left for the KV cache. It may be negative."""


class CacheEstimate(NamedTuple):
    """The KV cache that start-up would allocate."""

    blocks: cache_sizes.Blocks
    tokens: int
    nbytes: int
    """On the rank with the most weights."""
    host_tokens: int


def estimate_room(plan: Plan, options: Options) -> Room:
    """Estimates the working memory, which start-up measures."""
    # The head runs on only a few tokens, and its logits are counted apart.
    heads = plan.head_specs
    widest = widest_dense = 0
    for layer in plan.layers:
        if layer.spec and layer.spec not in heads:
            widest = max(widest, layer.token_bytes)
            if not layer.cache_group and _share_read(plan, layer.spec) == 1:
                widest_dense = max(widest_dense, layer.token_bytes)
    # At a step's peak, the widest activation is live beside the input and the output of a dense layer.
    working = plan.token_budget * (widest + 2 * widest_dense)
    working += _LIVE_LOGITS * plan.max_logits * plan.logits_size * torch.float32.itemsize + memory.set_aside(plan)
    working += image_encoder.cache_bytes(plan) + aux_bytes(plan)
    states = (plan.max_num_seqs + plan.snapshots) * plan.block_bytes.get(STATE, 0)
    return Room(plan.weight_bytes, states, working, _allowed(plan, options) - plan.weight_bytes - states - working)


def _allowed(plan: Plan, options: Options) -> int:
    card = plan.placement.target
    most = (1 - memory.HOST_SHARE * card.shares_host_memory) * card.memory_bytes
    most -= plan.host_bytes * card.shares_host_memory
    return min(memory.allowed_bytes(card.memory_bytes, options), int(most))


def estimate_cache(plans: Sequence[Plan], options: Options) -> CacheEstimate:
    """Sizes the cache as start-up does, and raises the error that start-up would if the model does not fit."""
    blocks = _divide(plans, options)
    fullest = max(plans, key=lambda plan: plan.weight_bytes)
    nbytes = cache_sizes.RankMemory(0, fullest.block_bytes).bytes_of(blocks)
    ranks = [cache_sizes.RankMemory(0, plan.block_bytes) for plan in plans]
    host_tokens = cache_sizes.count_host_tokens(cache_sizes.divide_host(blocks, ranks, fullest, options), fullest)
    return CacheEstimate(blocks, cache_sizes.count_tokens(blocks, fullest), nbytes, host_tokens)


def _divide(plans: Sequence[Plan], options: Options) -> cache_sizes.Blocks:
    ranks = []
    for plan in plans:
        room = estimate_room(plan, options)
        rank = cache_sizes.RankMemory(room.spare, plan.block_bytes)
        if room.spare < rank.bytes_of(dict.fromkeys(rank.block_bytes, 1)):
            raise EngineError(
                f"{size(room.weights)} of weights and {size(room.states + room.working)} of working memory leave no "
                f"room for a KV cache in the {size(_allowed(plan, options))} to be used."
            )
        ranks.append(rank)
    return cache_sizes.divide(ranks, plans[0], options)


def with_tower_if_it_fits(setup: Setup, registry: Registry) -> Setup:
    """Gives up the vision tower where start-up would."""
    plans = _fullest_ranks(setup, registry)
    ranks = [
        cache_sizes.RankMemory(estimate_room(plan, setup.options).spare, plan.block_bytes, memory.vision_bytes(plan))
        for plan in plans
    ]
    has_room = all(rank.room > 0 for rank in ranks)
    if not plans[0].vision or (has_room and cache_sizes.tower_fits_cache(ranks, plans[0], setup.options)):
        return setup
    return setup.without_images(memory.TOWER_TOO_LARGE)


def _fullest_ranks(setup: Setup, registry: Registry) -> list[Plan]:
    """The plans of the first rank of each of the two end stages."""
    last_stage = ranks_per_replica(setup.options) - setup.options.tensor_parallel_size
    return [setup.plan(registry, rank) for rank in sorted({0, last_stage})]


def speed_ceiling(plans: Sequence[Plan]) -> float | None:
    """Tokens a second for one short request, if only reading the weights took time. Stages take turns."""
    if plans[0].pooling:
        return None
    stages: dict[int, float] = {}
    for plan in plans:
        read = 0.0
        for layer in plan.layers:
            if layer.spec:
                read += layer.nbytes * _share_read(plan, layer.spec)
            elif plan.model.head.tied_to and plan.parallel.last_stage:
                read += layer.nbytes  # the embedding, which the head reads whole
        stages[plan.parallel.stage] = max(stages.get(plan.parallel.stage, 0), read)
    return plans[0].placement.target.bandwidth / sum(stages.values()) or None


def _share_read(plan: Plan, spec: Spec) -> float:
    return plan.operations[spec].op.share_read(spec)


def nearest_that_fit(setup: Setup, registry: Registry, weights: int) -> list[Change]:
    """Flags that make it fit: each small change that is enough by itself, or else the fewest GPUs."""
    options = setup.options
    small: list[dict[str, Any]] = [
        {"gpu_memory_utilization": max(_HIGHEST_UTILIZATION, options.gpu_memory_utilization)},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": None},
    ]
    card = setup.plan(registry).placement.target
    found: list[dict[str, Any]] = []
    if weights < card.memory_bytes:
        found = [changes for changes in small if _differs(options, changes) and _fits(setup, registry, changes)]
        tokens = _max_length(setup, registry)
        if tokens:
            found.append({"max_model_len": tokens // 1024 * 1024 or tokens})
    quantize = {"quantization": "fp8"}
    if _differs(options, quantize) and _fits(setup, registry, quantize):
        found.append(quantize)
    larger = _layouts(options, weights * ranks_per_replica(options) // card.memory_bytes)
    if layout := next((each for each in larger if _fits(setup, registry, each)), None):
        found.append(layout)
    return [Change(as_flags(each), count_ranks(setup.with_options(**each).options)) for each in found]


def format_that_fits(setup: Setup, registry: Registry) -> str | None:
    """The widest weight format in which the model would fit with the same flags."""
    for name, settings in _QUANTIZED.items():
        config = setup.config | {"quantization_config": settings}
        if _fits(msgspec.structs.replace(setup, config=config, tensors=[]), registry, {"quantization": None}):
            return name
    return None


def _differs(options: Options, changes: dict[str, Any]) -> bool:
    return any(getattr(options, name) != value for name, value in changes.items())


def _max_length(setup: Setup, registry: Registry) -> int:
    """The longest request that would fit, or 0."""
    options = setup.options
    try:
        resolve_hosts(options)
        plans = _fullest_ranks(setup, registry)
        return cache_sizes.longest_request(_divide(plans, options), plans[0])
    except EngineError:
        return 0


def _fits(setup: Setup, registry: Registry, changes: dict[str, Any]) -> bool:
    return _max_length(setup.with_options(**changes), registry) >= (setup.options.max_model_len or 1)


def _layouts(options: Options, fewest: int) -> Iterator[dict[str, Any]]:
    """Layouts with larger replicas than now, and than `fewest` GPUs. They give up replicas before they add GPUs."""
    for group, hosts in [(2, 1), (4, 1), *((_GPUS_IN_A_HOST, hosts) for hosts in range(1, _MAX_HOSTS + 1))]:
        if group * hosts > max(ranks_per_replica(options), fewest):
            staged = hosts > 1 or options.pipeline_parallel_size > 1
            layout = {"tensor_parallel_size": group} | ({"pipeline_parallel_size": hosts} if staged else {})
            if options.data_parallel_size > 1:
                layout["data_parallel_size"] = max(count_ranks(options) // (group * hosts), 1)
            yield layout


def as_flags(changes: dict[str, Any]) -> str:
    flags = {f"--{name.replace('_', '-')}": value for name, value in changes.items()}
    if None in flags.values():
        return f"no {' or '.join(flags)}"
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags.items())
