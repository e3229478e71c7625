"""Starts a rank: plan, join the process group, self-test, download, load, warm up, size the cache, capture graphs."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engine.config.options import Options
from engine.config.parallel import RankInfo
from engine.model.checkpoint.source import Source
from engine.model.layers.config import Config
from engine.model.layers.pooling import PoolingModel
from engine.planner import report
from engine.planner.plan import Plan, make_plan, parallel_for
from engine.planner.pooling import with_pooling
from engine.planner.selftest.agreement import agree_on_kernels
from engine.planner.selftest.trials import self_test
from engine.planner.vision import only_text, processor_settings_if_wanted
from engine.platform.machine import detect
from engine.platform.placement import Demand, bind_to_numa_node, limit_threads, place, ready_toolchain
from engine.platform.registry import Registry
from engine.scheduler.encoder import EncoderScheduler
from engine.scheduler.encoder_cache import EncoderCache
from engine.scheduler.host_tier import HostSize
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import PrefillDraftCosts, SpeculationPolicy, estimate_costs, estimate_prefill_costs
from engine.spec.cache_group import STATE, CacheGroup
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.worker import cache_sizes, capture, host_cache, memory, warmup
from engine.worker.adapters import agree_on_base
from engine.worker.buckets import Buckets
from engine.worker.channel import WorkerChannel
from engine.worker.distributed.process_group import ProcessGroup, init_process_group
from engine.worker.drafting.costs import time_in_prefill, time_verifying
from engine.worker.drafting.host import HostDrafting
from engine.worker.loading import check_checkpoint, fetches, load_checkpoint, tower_problem
from engine.worker.messages import Pooled, Ready
from engine.worker.model_runner import ModelRunner
from engine.worker.residency import Residency

_SECONDS_TO_WARM_UP = 900  # kernels are compiled by now, but a cold disk or library can still be slow


@dataclass(frozen=True)
class Rank:
    """A rank that is ready to serve."""

    scheduler: Scheduler
    runner: ModelRunner
    process_group: ProcessGroup
    ready: Ready
    residency: Residency


class _Abilities(NamedTuple):
    """What one rank can run. Steps hold collectives, so every rank must run the same ones."""

    variants: list[int]
    graphs: bool
    prefill_graphs: bool
    sampler_in_graphs: bool


def start(options: Options, rank_info: RankInfo | None = None, channel: WorkerChannel | None = None) -> Rank:
    rank_info = rank_info or RankInfo()
    channel = channel or WorkerChannel()
    source = Source(options.model, options.revision)
    plan = _plan(options, source, rank_info)
    _agree_on_limits(plan, channel)
    _agree_on_vision(plan, channel)
    process_group = init_process_group(plan, rank_info, channel)
    announced = report.describe(plan)
    self_test(plan)
    agree_on_kernels(plan, channel.all_gather_object)
    if plan.offloads:
        host_cache.check_layouts(plan)
    capture.check_before_loading(plan, options, channel)
    if report.describe(plan) != announced:
        log.info("%s", report.describe(plan))
    bind_to_numa_node(plan.placement)  # after the self-test, whose children compile on every CPU
    loaded = load_checkpoint(options, plan, source, rank_info, channel)

    runner = ModelRunner(plan, plan.placement.device)
    abilities = _agree_on_abilities(plan, channel)
    runner.sampler.in_graphs = abilities.sampler_in_graphs
    if runner.device.type == "cuda":
        torch.cuda.empty_cache()
        with channel.time_limit("the warm-up", _SECONDS_TO_WARM_UP):
            warmup.warm_up(runner, abilities.variants)
    ranks = memory.measure_ranks(plan, options, channel.all_gather_object)
    if plan.vision and not cache_sizes.tower_fits_cache(ranks, plan, options):
        _serve_only_text(plan, memory.TOWER_TOO_LARGE)
        runner.encoder = None
        gc.collect()
        ranks = cache_sizes.without_tower(ranks)
    blocks, max_length = cache_sizes.size_cache(plan, options, ranks)
    torch.cuda.empty_cache()
    runner.allocate(blocks)
    if host_sizes := cache_sizes.divide_host(blocks, ranks, plan, options):
        slots = {group: each.slots for group, each in host_sizes.items()}
        runner.host_cache = host_cache.HostCache(plan, blocks, slots, runner.device)
        log.info("Host tier of the prefix cache: %d tokens", cache_sizes.count_host_tokens(host_sizes, plan))
    if abilities.graphs:
        capture.capture_and_check(runner, Buckets.for_plan(plan, prefill=abilities.prefill_graphs), blocks, channel)
    scheduler = _make_scheduler(runner, options, blocks, host_sizes, channel)
    features = plan.vision.max_features if plan.vision else 0
    ready = Ready(max_length, plan.vocab_size, scheduler.stats, loaded, plan.why_no_images, features)
    ready.adapter_base = agree_on_base(plan, options, channel)
    if plan.pooling and isinstance(plan.model, PoolingModel):
        ready.pooled = Pooled(plan.pooling, plan.logits_size, plan.model.pair_template)
    return Rank(scheduler, runner, process_group, ready, Residency(runner, blocks, options, rank_info, source, channel))


def _plan(options: Options, source: Source, rank_info: RankInfo) -> Plan:
    registry = Registry.load()
    values = source.read_config(options.hf_overrides)
    may_share = options.distributed_backend == "gloo"
    demand = Demand(rank_info.local_rank, rank_info.local_ranks, options.tensor_parallel_size, may_share=may_share)
    placement = place(detect(), registry, plugin=options.plugin, on_cpu=options.device == "cpu", demand=demand)
    ready_toolchain(placement)
    parallel = parallel_for(options, rank_info.rank)
    dummy = options.load_format == "dummy"
    tensors = frozenset() if dummy else source.tensor_names(options.download_dir)
    config = Config(with_pooling(values, options, registry, source, tensors))
    settings = processor_settings_if_wanted(options, registry.architecture(config.architectures), source)
    plan = make_plan(options, config, registry, placement, tensors, parallel, settings)
    log.info("%s", report.describe(plan))
    if rank_info.local_rank == 0:
        for note in plan.notes:
            log.warning("%s", note)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    limit_threads(placement)
    if plan.vision and not memory.tower_fits_weights(plan, options):
        _serve_only_text(plan, memory.TOWER_TOO_LARGE)
    memory.check_room(plan, options)
    memory.check_host_room(plan, options, rank_info)
    if fetches(options, rank_info):
        check_checkpoint(options, config, registry, plan, source)
        if problem := tower_problem(options, plan, source):
            _serve_only_text(plan, problem)
    return plan


def _serve_only_text(plan: Plan, reason: str) -> None:
    plan.serve_only_text(reason)
    log.warning("%s", only_text(reason))


def _agree_on_vision(plan: Plan, channel: WorkerChannel) -> None:
    reason = next(filter(None, channel.all_gather_object(plan.why_no_images)), None)
    if reason and plan.vision:
        _serve_only_text(plan, reason)


def _make_scheduler(
    runner: ModelRunner,
    options: Options,
    blocks: Mapping[CacheGroup, int],
    host_sizes: Mapping[CacheGroup, HostSize] | None,
    channel: WorkerChannel,
) -> Scheduler:
    plan = runner.plan
    if plan.is_encoder:
        return EncoderScheduler(max_num_seqs=plan.max_num_seqs, token_budget=plan.token_budget)
    return Scheduler(
        blocks,
        block_size=plan.page_size,
        max_num_seqs=plan.max_num_seqs,
        token_budget=plan.token_budget,
        prefix_caching=options.enable_prefix_caching,
        stages=plan.parallel.stages,
        speculation=_speculation_policy(runner, blocks, channel),
        encoder_cache=_encoder_cache(plan),
        adapter_slots=options.max_loras,
        host_sizes=host_sizes,
    )


def _encoder_cache(plan: Plan) -> EncoderCache | None:
    if not plan.vision:
        return None
    slots = plan.vision.cache_slots(plan.token_budget)
    return EncoderCache(slots, plan.token_budget, splits_images=plan.model.splits_images)


def _agree_on_abilities(plan: Plan, channel: WorkerChannel) -> _Abilities:
    samples_in_graphs = not plan.pooling and plan.sampler.capturable
    own = (warmup.variants(plan), not plan.why_eager, not plan.why_eager_prefill, samples_in_graphs)
    variants, *flags = zip(*channel.all_gather_object(own), strict=True)
    return _Abilities(sorted({count for counts in variants for count in counts}), *map(all, flags))


def _agree_on_limits(plan: Plan, channel: WorkerChannel) -> None:
    limits_by_rank = channel.all_gather_object(
        (plan.placement.target.arch, plan.max_num_seqs, plan.token_budget, plan.snapshots)
    )
    archs, *limits, snapshots = zip(*limits_by_rank, strict=True)
    if len(set(archs)) > 1:
        found = ", ".join(sorted(set(archs)))
        raise EngineError(f"The ranks of one model have different GPUs: {found}. Use hosts with the same kind.")
    plan.max_num_seqs, plan.token_budget = map(min, limits)
    plan.snapshots = min(filter(None, snapshots), default=0)  # a stage without recurrent layers has none


def _speculation_policy(
    runner: ModelRunner, blocks: Mapping[CacheGroup, int], channel: WorkerChannel
) -> SpeculationPolicy | None:
    plan = runner.plan
    if not plan.speculation:
        return None
    costs = estimate_costs(plan.verified_rows, plan.drafts)
    if runner.buckets.verify_rows:
        with channel.time_limit("timing drafts", _SECONDS_TO_WARM_UP):
            costs = time_verifying(runner, blocks)
        log.info(
            "A step with drafts takes %.2f × as long for 1 request, %.2f × for %d", costs[0], costs[-1], len(costs)
        )
    proposer = HostDrafting(plan.speculation, plan.vocab_size).proposer
    prefill_costs = _prefill_costs(runner, blocks, costs, channel)
    return SpeculationPolicy(plan.drafts, costs, proposer, plan.speculation.drafter.lookahead, prefill_costs)


def _prefill_costs(
    runner: ModelRunner, blocks: Mapping[CacheGroup, int], costs: list[float], channel: WorkerChannel
) -> PrefillDraftCosts | None:
    if STATE in blocks:  # a prefill row advances a recurrent state by all its tokens, accepted or not
        return None
    # Where prefills have graphs, drafts never take a step beyond them.
    max_tokens = max(runner.buckets.prefill_tokens, default=runner.plan.token_budget)
    if not runner.buckets.verify_rows:
        return estimate_prefill_costs(costs, max_tokens)
    with channel.time_limit("timing drafts", _SECONDS_TO_WARM_UP):
        prefill_costs = time_in_prefill(runner, blocks, costs, max_tokens)
    near, far = prefill_costs.extra_time(1, 0), prefill_costs.extra_time(1, 4096)
    log.info("Beside a prompt, a request's drafts add %.2f of a decode step, and %.2f after 4,096 tokens", near, far)
    return prefill_costs
