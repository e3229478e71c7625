"""Decides, together with the other ranks, whether steps run as graphs. A capture that has crashed is not repeated."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from engine.config.options import Options
from engine.planner.plan import Plan
from engine.planner.selftest import verdicts
from engine.spec.cache_group import CacheGroup
from engine.utils.console import log, size
from engine.utils.folders import cache_folder
from engine.worker import graphs
from engine.worker.buckets import Bucket, Buckets
from engine.worker.channel import WorkerChannel
from engine.worker.distributed import sampled_rows
from engine.worker.distributed.backend_checks import AllReduceCheck, AllToAllCheck
from engine.worker.messages import Capturing
from engine.worker.model_runner import ModelRunner

_SECONDS_TO_ALL_REDUCE = 90
_SECONDS_TO_CAPTURE = 900
_RUNTIME_VARIABLES = ("NCCL_", "RCCL_", "TORCH_NCCL_", "HSA_", "HIP_", "DEBUG_CLR_", "DEBUG_HIP_")


def check_before_loading(plan: Plan, options: Options, channel: WorkerChannel) -> None:
    """Recalls a failed capture, and runs and captures full-size collectives. It may set `plan.graph_fault`."""
    earlier = None if plan.why_eager else verdicts.recall(_failure_path(plan, options))
    if failure := next(filter(None, channel.all_gather_object(earlier and earlier.failure)), None):
        plan.graph_fault = "capture failed at an earlier start"
        if plan.parallel.rank == plan.parallel.stage == 0:
            log.warning("GRAPHS ARE OFF: %s. %s\nTo try again, delete %s", plan.graph_fault, failure, _folder())
    if plan.parallel.size == 1 and not plan.spread_layers:
        return

    check = AllReduceCheck(plan)
    wants_graphs = not any(channel.all_gather_object(plan.why_eager))
    with channel.time_limit("a full-size all-reduce", _SECONDS_TO_ALL_REDUCE):
        check.run_eagerly()
    if wants_graphs:
        channel.all_gather_object(None)  # so that no rank's failure above is put down to the capture
        channel.send(Capturing())
        with channel.time_limit("capturing an all-reduce", _SECONDS_TO_ALL_REDUCE):
            right = check.replays_are_right()
        if not all(channel.all_gather_object(right)):
            plan.graph_fault = "a captured all-reduce gave wrong sums"
            log.warning("GRAPHS ARE OFF: %s. Decoding is slower.", plan.graph_fault)
        channel.send(Capturing(done=True))
    del check
    if plan.parallel.size > 1 and not plan.pooling and plan.max_logits >= sampled_rows.MIN_ROWS:
        _try_dividing_sampling(plan, channel, captured=wants_graphs and not plan.graph_fault)
    torch.cuda.empty_cache()


def _try_dividing_sampling(plan: Plan, channel: WorkerChannel, *, captured: bool) -> None:
    if captured:
        channel.send(Capturing())
    with channel.time_limit("an all-to-all", _SECONDS_TO_ALL_REDUCE):
        right = AllToAllCheck(plan).is_right(captured=captured)
    plan.parallel.divides_sampling = all(channel.all_gather_object(right))
    if captured:
        channel.send(Capturing(done=True))
    if not plan.parallel.divides_sampling and plan.parallel.rank == plan.parallel.stage == 0:
        log.warning(
            "An all-to-all gave wrong values, so every rank gathers all logits. Large batches are a bit slower."
        )


def remember_failure(plan: Plan, options: Options, failure: str) -> None:
    """Records a failed capture. Call it once a start without graphs has succeeded, which shows they were at fault."""
    verdicts.remember(_failure_path(plan, options), verdicts.Verdict(failure))


def _folder() -> Path:
    return cache_folder() / "failed-captures"


def _failure_path(plan: Plan, options: Options) -> Path:
    """The file that records a failed capture. Another option, kernel, card, library or variable gives another file."""
    used = [each for operation in plan.operations.values() for each in operation.in_use]
    return _folder() / verdicts.digest(
        [
            repr(msgspec.structs.replace(options, enforce_eager=False)),
            verdicts.kind_of(plan.placement.target),
            [(each.label, verdicts.facts_of(each.plugin, each.kernel)) for each in used],
            [plan.compiler_version(each.plugin) for each in used],
            sorted(item for item in os.environ.items() if item[0].startswith(_RUNTIME_VARIABLES)),
        ]
    )


def capture_and_check(
    runner: ModelRunner, buckets: Buckets, blocks: Mapping[CacheGroup, int], channel: WorkerChannel
) -> None:
    """Gives the runner those graphs that are right on every rank."""
    channel.send(Capturing())
    began = time.monotonic()
    free_before, _ = torch.cuda.mem_get_info(runner.device)
    with channel.time_limit("graph capture", _SECONDS_TO_CAPTURE):
        own = graphs.capture(runner, buckets, blocks) + graphs.check_replays(runner, buckets, blocks)
    wrong = [Bucket(*bucket) for each in channel.all_gather_object(own) for bucket in each]
    if decodes := [bucket for bucket in wrong if bucket.phase != "prefill"]:
        problem = f"the one for {decodes[0].describe()} disagrees with an eager step"
        log.warning("GRAPHS ARE OFF: %s. Decoding is slower.", problem)
        runner.replays.graphs.clear()
        return
    if wrong:
        problem = f"the one for {wrong[0].describe()} disagrees with an eager step"
        log.warning("PREFILL GRAPHS ARE OFF: %s. Short prompts are slower.", problem)
        buckets = replace(buckets, prefill_tokens=(), logits_rows=(), prefill_verify_rows=())
        runner.replays.graphs = {key: graph for key, graph in runner.replays.graphs.items() if key.phase != "prefill"}
    runner.buckets = buckets
    torch.cuda.empty_cache()
    taken = max(free_before - torch.cuda.mem_get_info(runner.device)[0], 0)
    steps = f"steps of up to {buckets.prefill_tokens[-1]} tokens" if buckets.prefill_tokens else "decode steps"
    count = len(runner.replays.graphs)
    log.info("Captured %d graphs for %s in %.1f s, taking %s", count, steps, time.monotonic() - began, size(taken))
