"""The overlapped step loop in this process, with drafts that a test dictates."""

import dataclasses
import itertools
from collections import Counter
from unittest import mock

import torch

from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import PrefillDraftCosts
from engine.scheduler.step import Sampling
from engine.worker import graphs, startup
from engine.worker.buckets import Buckets
from engine.worker.drafting.device import DeviceDrafting
from engine.worker.overlap import OverlapLoop
from engine.worker.replays import Replays
from support import inprocess
from support.plugins import ON_GPU

WRONG_AT = {"all": lambda position: False, "some": lambda position: position % 5 in (1, 2), "none": lambda _: True}
"""The positions at which a dictated draft token is wrong, by how many are to be accepted."""


class Bench:
    """An engine in this process that verifies whenever it can. After `dictate`, drafts come from the given outputs."""

    def __init__(self, folder, method=None, drafts=0, drafter=None, **options):
        self._texts, self._wrong_at, self._ids = [], None, itertools.count()
        self.proposals = []
        """From a drafter on the device: a text, where drafts begin in it, those drafts, and the last one's logits.

        Reading them waits for the device. With None here, that drafter is left alone.
        """
        self.beside_prompts = Counter()
        """Of the steps that read a prompt: "drafted" and "accepted" tokens, and rows that "moved" by pending ones."""
        self.sizes = []
        """For each of `proposals`, how many drafts its request had in that step."""
        config = None
        if method or drafter:
            config = {"method": method, "model": drafter and str(drafter), "num_speculative_tokens": drafts or None}
        with (
            mock.patch.object(startup, "estimate_costs", lambda rows, _: [1] * rows),
            mock.patch.object(startup, "time_verifying", lambda runner, _: [1] * runner.plan.verified_rows),
        ):
            rank = inprocess.start(folder, speculative_config=config, **options)
        self.scheduler, self.runner, self.residency = rank.scheduler, rank.runner, rank.residency
        if (policy := self.scheduler.policy) and policy.prefill_costs:
            free = [0] * len(policy.costs)
            self.scheduler.policy = dataclasses.replace(
                policy, prefill_costs=PrefillDraftCosts(policy.prefill_costs.max_tokens, free, free)
            )
            self.scheduler.retire = self._retire
        if method == "ngram":
            self.runner.plan.speculation.drafter.proposer = self._proposer

    def dictate(self, runs, accepted):
        self._texts, self._wrong_at = [prompt + reply for prompt, reply, _ in runs], WRONG_AT[accepted]

    def _draft(self, known, position):
        """`known` is as much of the text as tells it from the others."""
        text = max(self._texts, key=lambda text: text[: len(known)] == known)
        return text[min(position, len(text) - 1)] ^ self._wrong_at(position)

    def _proposer(self, tokens):
        return lambda count, _: [self._draft(tokens, len(tokens) + ahead) for ahead in range(count)]

    def _propose(self, drafting, inputs, draft, original=DeviceDrafting.propose):
        logits = original(drafting, inputs, draft)
        if self.proposals is None:
            return
        batch = inputs.make_batch()
        fed, positions = inputs.token_ids.view(len(logits), -1), batch.positions.view(len(logits), -1).tolist()
        for row, span in enumerate(batch.spans):
            if (position := positions[row][draft + 1]) >= 0:
                text = self.scheduler.running[span.req_index].tokens
                if self._texts:
                    fed[row, draft + 1] = self._draft(text, position)
                self.sizes.append(span.tokens - 1)
                self.proposals.append(
                    (text, position - draft, fed[row, 1 : draft + 2].tolist(), logits[row].to("cpu", copy=True))
                )

    def _retire(self, step, sampled):
        scheduler = self.scheduler
        if step.drafts and step.rows[-1].length > 1:
            drafted = {row.req_index for row, draft in zip(step.rows, step.drafts, strict=True) if draft.size}
            moved = sum(
                scheduler.running[each].num_accepted_drafts > 0 for each in drafted & step.pending_drafts.keys()
            )
            sizes = [draft.size for draft in step.drafts]
            self.beside_prompts.update(drafted=sum(sizes), accepted=sum(sampled.accepted), moved=moved)
        return Scheduler.retire(scheduler, step, sampled)

    @torch.inference_mode()
    def run(self, prompts, tokens, samplings=None, stop_tokens=frozenset(), images=None, gap=0):
        """Returns runs as `oracle.greedy` does, and notes the share of drafts that were `accepted`.

        The prompts arrive `gap` steps apart.
        """
        scheduler, runs, before, requests = self.scheduler, {}, self.scheduler.stats, []
        samplings = samplings or itertools.repeat(Sampling(logprobs=5))
        for prompt, sampling, own in zip(prompts, samplings, images or itertools.repeat([]), strict=False):
            runs[id_ := next(self._ids)] = (prompt, [], [])
            fields = {"max_tokens": tokens, "sampling": sampling, "stop_tokens": stop_tokens, "images": own}
            requests.append(Request(id=id_, prompt=prompt, **fields))
        with mock.patch.object(DeviceDrafting, "propose", lambda *arguments: self._propose(*arguments)):
            loop, updates = OverlapLoop(scheduler, self.runner), []
            for request in requests:
                scheduler.add(request)
                updates += [loop.step() or [] for _ in range(gap)]
            for update in itertools.chain(*updates, *loop.run_until_idle()):
                _, reply, steps = runs[update.id]
                reply.append(update.token)
                if logprobs := update.logprobs:
                    steps.append(dict(zip(logprobs.top_tokens, logprobs.top_values, strict=True)))
        after = scheduler.stats
        assert after.used_blocks == 0
        drafted = after.draft_tokens - before.draft_tokens
        self.accepted = (after.accepted_tokens - before.accepted_tokens) / drafted if drafted else None
        return list(runs.values())

    def assert_verified_beside_prompts(self):
        assert 0 < self.beside_prompts["accepted"] < self.beside_prompts["drafted"]
        assert self.beside_prompts["moved"]

    def assert_accepted(self, accepted):
        assert {0: "none", 1: "all", None: "no drafts"}.get(self.accepted, "some") == accepted


def graphed(monkeypatch, bench):
    """The bench with its graphs captured, and a count of its steps by the phase of their bucket."""
    runner, phases = bench.runner, Counter()
    if not ON_GPU:
        monkeypatch.setattr(Replays, "_record", lambda _, work: work)
        runner.buckets = Buckets.for_plan(runner.plan, prefill=not runner.plan.why_eager_prefill)
        with torch.inference_mode():
            assert graphs.capture(runner, runner.buckets, bench.scheduler.blocks) == []

    def run(key, work, original=runner.replays.run):
        assert key is None or key in runner.replays.graphs
        original(key, work)

    def forward(step, original=runner.forward):
        launched = original(step)
        bucket = launched.inputs.bucket
        phases[bucket.phase if bucket else "eager"] += 1
        phases["mixed"] += step.rows[0].length == 1 < step.rows[-1].length
        return launched

    runner.replays.run, runner.forward = run, forward
    return bench, phases


def replies(runs):
    return [reply for _, reply, _ in runs]
