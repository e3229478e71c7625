"""Times steps with and without drafts at start-up, for the policy that decides when to draft."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch

from engine.scheduler.speculation import PrefillDraftCosts, estimate_prefill_costs
from engine.scheduler.step import Admission, Sampling, Step
from engine.spec.cache_group import CacheGroup
from engine.worker.model_runner import ModelRunner
from engine.worker.trial_steps import TrialSteps

_TIMED_STEPS = 3
_PROMPT_TOKENS = 256  # enough to make a step compute-bound, so that no draft token is free
_CONTEXT = 4096


def time_verifying(runner: ModelRunner, blocks: Mapping[CacheGroup, int]) -> list[float]:
    """The time of a step that drafts and verifies over that of a plain one, for 1 row and up."""
    plan, sizes = runner.plan, runner.buckets.verify_rows
    trials = TrialSteps(plan, blocks)
    costs = []
    for rows in sizes:
        verifying = _time(runner, trials.decode(rows, plan.drafts, position=1))
        costs.append(verifying / _time(runner, trials.decode(rows, 0, position=1)))
    return [costs[bisect_left(sizes, rows)] for rows in range(1, plan.verified_rows + 1)]


def time_in_prefill(
    runner: ModelRunner, blocks: Mapping[CacheGroup, int], costs: Sequence[float], max_tokens: int
) -> PrefillDraftCosts:
    """What drafts add to a step that reads a prompt, and at least what they add to a verify step by its `costs`.

    It times one row and the most, at a short context and a long one, and interpolates.
    """
    plan = runner.plan
    trials = TrialSteps(plan, blocks)
    estimate = estimate_prefill_costs(costs, max_tokens)
    width = 1 + plan.drafts
    most = min(plan.verified_rows, plan.max_num_seqs - 1, (max_tokens - 2) // width)
    far = min(trials.long_context, _CONTEXT) - width
    if most < 1 or far < 2:
        return estimate
    prompt = min(_PROMPT_TOKENS, max_tokens - most * width, trials.long_context)

    def extra_time(rows: int, position: int) -> float:
        drafting = _time(runner, trials.beside_prompt(rows, plan.drafts, position, prompt))
        return drafting - _time(runner, trials.beside_prompt(rows, 0, position, prompt))

    sizes = sorted({1, most})
    base, per_context_token = [], []
    for rows in sizes:
        decoding = _time(runner, trials.decode(rows, 0, position=1))
        near = extra_time(rows, 1)
        base.append(near / decoding)
        per_context_token.append(max(extra_time(rows, far) - near, 0) / decoding / (far - 1))
    counts = np.arange(1, len(costs) + 1)
    base = np.maximum(np.interp(counts, sizes, base), estimate.base).tolist()
    return PrefillDraftCosts(max_tokens, base, np.interp(counts, sizes, per_context_token).tolist())


def _time(runner: ModelRunner, step: Step) -> float:
    step.admissions = [Admission(row.req_index, Sampling(), [], []) for row in step.rows]
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _TIMED_STEPS)]
    for end in ends:
        runner.launch(step)
        end.record()
        step.admissions = []
        step.new_blocks = []
    torch.cuda.synchronize()
    return float(min(before.elapsed_time(after) for before, after in pairwise(ends)))
