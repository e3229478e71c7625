"""Captures a graph for each bucket, and checks replays against the same steps launched eagerly."""

import random
from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor

from engine.model.layers.cached import StatefulLayer
from engine.scheduler.step import Step
from engine.spec.cache_group import CacheGroup
from engine.worker.buckets import Bucket, Buckets
from engine.worker.model_runner import ModelRunner
from engine.worker.trial_steps import MAX_LONG_PREFILL, TrialSteps

_TOLERANCE = 1e-2  # of the largest logit; vendor libraries may sum in another order under capture
_DECODE_REPLAYS = 28  # at least, over the decode and verify graphs
_PREFILL_REPLAYS = 4
_CONTEXT_DIVISORS = (1, 16, 256)  # of the longest, for a graph's first replay and those after it


def capture(runner: ModelRunner, buckets: Buckets, blocks: Mapping[CacheGroup, int]) -> list[Bucket]:
    """Captures every graph, and returns the prefill buckets whose graphs are wrong on short prompts.

    It does not stop at a wrong one, since all ranks must run the same collectives.
    """
    trials = TrialSteps(runner.plan, blocks)
    # The verdicts stay on the device until the end, so that it runs one step while the host captures the next.
    checked, verdicts = [], []
    for bucket in buckets.to_capture():
        # A graph is captured with other inputs than it is checked with, which shows up whatever it has frozen.
        if bucket.phase == "prefill":
            captured, step = trials.prefill(bucket, mixed=False), trials.prefill(bucket, mixed=True)
        else:
            captured = step = trials.decode(bucket.rows, bucket.drafts, position=0)
        eager = _run(runner, step, bucket)  # also loads whatever the capture would be the first to need
        with runner.replays.capturing():
            _run(runner, captured, bucket)
        if bucket.phase == "prefill":
            checked.append(bucket)
            verdicts.append(_differ(_run(runner, step, bucket), eager))
    return _wrong(checked, verdicts)


def check_replays(runner: ModelRunner, buckets: Buckets, blocks: Mapping[CacheGroup, int]) -> list[Bucket]:
    """Returns the buckets whose graphs are wrong when they are used as in serving: in any order, at long contexts.

    Such faults have been seen in one process and not the next, so no verdict is kept.
    """
    trials = TrialSteps(runner.plan, blocks)
    trials.fill_caches(runner.device)
    draw = random.Random(0)  # every rank must run the same steps
    checked, verdicts = [], []
    for bucket, divisor in _replay_order(buckets, draw):
        step = trials.long(bucket, divisor, draw)
        if not step.rows:
            continue  # the cache is too small
        first = trials.decode(len(step.rows), bucket.drafts, position=0)
        # The replay goes first, so that whatever it fails to read or write is another step's.
        _reset_states(runner, first, buckets)
        replayed = _run(runner, step, bucket)
        _reset_states(runner, first, buckets)
        with runner.replays.bypassed():
            eager = _run(runner, step, bucket)
        checked.append(bucket)
        verdicts.append(_differ(replayed, eager))
    return _wrong(checked, verdicts)


def _replay_order(buckets: Buckets, draw: random.Random) -> list[tuple[Bucket, int]]:
    """Every decode and verify graph and a few prefill ones, each with a divisor of the longest context."""
    rising = buckets.to_capture()[::-1]
    decodes = [bucket for bucket in rising if bucket.phase != "prefill"]
    prefills = [bucket for bucket in rising if bucket.phase == "prefill" and bucket.tokens <= MAX_LONG_PREFILL]
    order = [(bucket, 1) for bucket in prefills[:: -(-len(prefills) // _PREFILL_REPLAYS) or 1]]
    for index in range(max(_DECODE_REPLAYS, len(decodes))):
        turn, place = divmod(index, len(decodes))
        order.append((decodes[place], _CONTEXT_DIVISORS[turn % len(_CONTEXT_DIVISORS)]))
    draw.shuffle(order)
    return order


def _reset_states(runner: ModelRunner, first: Step, buckets: Buckets) -> None:
    """Gives recurrent states, and a drafter's, the values that they have after `first`, a step at position 0."""
    stateful = [layer for layer in runner.plan.layers if isinstance(layer, StatefulLayer)]
    for layer in stateful:
        layer.states[: len(first.rows)].zero_()  # one token writes only a part of a convolution's ring buffer
    if (stateful or runner.drafting) and (bucket := buckets.for_step(first)):
        runner.run_graphed_parts(first, bucket)


def _run(runner: ModelRunner, step: Step, bucket: Bucket) -> list[Tensor]:
    return [result.nan_to_num_(neginf=0) for result in runner.run_graphed_parts(step, bucket)]


def _differ(replayed: list[Tensor], eager: list[Tensor]) -> Tensor:
    differs = [(a - b).abs().max() > _TOLERANCE * b.abs().max() for a, b in zip(replayed, eager, strict=True)]
    return torch.stack(differs).any()


def _wrong(buckets: list[Bucket], verdicts: list[Tensor]) -> list[Bucket]:
    return list(compress(buckets, torch.stack(verdicts).tolist())) if verdicts else []
