"""From options to a rank that is ready: plan, meet the others, self-test, load, warm up, capture."""

import os
from dataclasses import dataclass

import torch

from engine.config.options import Options
from engine.config.parallel import RankInfo, ranks_per_replica
from engine.model.checkpoint.readers import DummyReader, FileReader
from engine.model.checkpoint.source import Source
from engine.model.checkpoint.stored import Reader
from engine.model.layers.config import Config
from engine.model.quantization.settings import UNUSED
from engine.planner import report
from engine.planner.plan import Plan, make_plan, parallel_for
from engine.planner.selftest.trials import self_test
from engine.platform.machine import detect
from engine.platform.placement import Demand, place, ready_toolchain
from engine.platform.registry import Registry
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import SpeculationPolicy, estimate_costs
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.worker import graphs, memory, warmup
from engine.worker.channel import WorkerChannel
from engine.worker.distributed.process_group import ProcessGroup, assemble
from engine.worker.loading import load_weights
from engine.worker.messages import Capturing, Ready
from engine.worker.model_runner import ModelRunner

_SECONDS_TO_WARM_UP = 900  # kernels are compiled by now, but a cold disk or library can still be slow


@dataclass(frozen=True)
class Rank:
    scheduler: Scheduler
    runner: ModelRunner
    process_group: ProcessGroup
    ready: Ready


def start(options: Options, rank_info: RankInfo | None = None, link: WorkerChannel | None = None) -> Rank:
    rank_info, link = rank_info or RankInfo(), link or WorkerChannel()
    plan, reader = _plan(options, rank_info)
    _agree_on_limits(plan, link)
    process_group = assemble(plan, rank_info, link)
    announced = report.describe(plan)
    self_test(plan)
    if report.describe(plan) != announced:
        log.info("%s", report.describe(plan))
    load_weights(plan, reader)
    del reader  # unmaps the files

    runner = ModelRunner(plan, plan.placement.device)
    # Steps hold collectives, so every rank must run the same ones.
    offers = link.agree((warmup.variants(plan), plan.why_eager))
    if runner.device.type == "cuda":
        torch.cuda.empty_cache()
        with link.limited("the warm-up", _SECONDS_TO_WARM_UP):
            warmup.warm_up(runner, {count for counts, _ in offers for count in counts})
    blocks, max_length = memory.size_cache(plan, options, link.agree)
    pages = min(count for group, count in blocks.items() if group.paged)
    torch.cuda.empty_cache()
    runner.allocate(pages)
    if not any(why_eager for _, why_eager in offers):
        _capture(runner, pages, link)
    scheduler = Scheduler(
        blocks,
        block_size=plan.page_size,
        max_num_seqs=plan.max_num_seqs,
        token_budget=plan.token_budget,
        prefix_caching=options.enable_prefix_caching,
        stages=plan.parallel.stages,
        speculation=_policy(runner, pages, link) if plan.drafts else None,
    )
    return Rank(scheduler, runner, process_group, Ready(max_length, plan.sampling.vocab_size, scheduler.stats))


def _plan(options: Options, rank_info: RankInfo) -> tuple[Plan, Reader]:
    source, registry = Source(options.model, options.revision), Registry.load()
    config, group = Config(source.read_config(options.hf_overrides)), options.tensor_parallel_size
    demand = Demand(rank_info.local_rank, rank_info.local_ranks, group, may_share=options.distributed_backend == "gloo")
    placement = place(detect(), registry, plugin=options.plugin, on_cpu=options.device == "cpu", demand=demand)
    ready_toolchain(placement)
    parallel = parallel_for(options, rank_info.rank)
    plan = make_plan(options, config, registry, placement, parallel=parallel)
    log.info("%s", announced := report.describe(plan))
    for note in plan.notes if rank_info.local_rank == 0 else ():
        log.warning("%s", note)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // rank_info.local_ranks, 1))
    memory.check_room(plan, options)
    if options.load_format == "dummy":
        return plan, DummyReader(placement.device, plan.max_length)

    reader = FileReader(source.weight_files(options.download_dir), placement.device, plan.max_length)
    if "quantization_config" in config.values or plan.model.predictor:
        plan = make_plan(options, config, registry, placement, reader.names, parallel)
        if report.describe(plan) != announced:
            log.info("%s", report.describe(plan))
    # A tensor that this rank does not know may be another's, so the check is against the whole model. The first rank
    # of each host and of each replica makes it, and the others wait for those before they read anything.
    ranks = ranks_per_replica(options)
    if rank_info.local_rank == 0 or rank_info.rank % ranks == 0:
        whole = plan if ranks == 1 else make_plan(options, config, registry, placement, reader.names)
        reader.check((part for layer in whole.layers for part in layer.stored), (*plan.model.skipped, *UNUSED))
    return plan, reader


def _agree_on_limits(plan: Plan, link: WorkerChannel) -> None:
    offers = link.agree((plan.placement.target.arch, plan.max_num_seqs, plan.token_budget, plan.snapshots))
    archs, *limits, snapshots = zip(*offers, strict=True)
    if len(set(archs)) > 1:
        found = ", ".join(sorted(set(archs)))
        raise EngineError(f"The ranks of one model have different GPUs: {found}. Use hosts with the same kind.")
    plan.max_num_seqs, plan.token_budget = map(min, limits)
    plan.snapshots = min(filter(None, snapshots), default=0)  # a stage without recurrent layers has none


def _capture(runner: ModelRunner, pages: int, link: WorkerChannel) -> None:
    link.send(Capturing())
    with link.limited("graph capture", _SECONDS_TO_WARM_UP):
        wrong = graphs.capture(runner, pages)
    if wrong := [rows for each in link.agree(wrong) for rows in each]:
        log.warning("GRAPHS ARE OFF: the one for %d rows disagrees with an eager step. Decoding is slower.", wrong[0])
        runner.replays.graphs.clear()
    else:
        runner.graph_sizes = graphs.graph_sizes(runner.plan)
        log.info("Captured %d decode graphs", len(runner.replays.graphs))


def _policy(runner: ModelRunner, pages: int, link: WorkerChannel) -> SpeculationPolicy:
    plan, drafter = runner.plan, runner.drafter
    costs = estimate_costs(plan.verified_rows, plan.drafts)
    if runner.graph_sizes:
        with link.limited("timing drafts", _SECONDS_TO_WARM_UP):
            costs = graphs.time_verifying(runner, pages)
        log.info(
            "A step with drafts takes %.2f × as long for 1 request, %.2f × for %d", costs[0], costs[-1], len(costs)
        )
    return SpeculationPolicy(plan.drafts, costs, drafter.guesser, lookahead=int(drafter.reads_stream))
