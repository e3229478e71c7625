"""The serving loops of a replica's leader and of its followers."""

import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from multiprocessing.connection import wait
from typing import NoReturn

from engine.scheduler.request import Update
from engine.scheduler.step import Step
from engine.utils.console import log
from engine.utils.process import Channel
from engine.worker.call_handlers import run_call
from engine.worker.calls import Call
from engine.worker.channel import WorkerChannel
from engine.worker.distributed.lockstep import Lockstep, Proposal
from engine.worker.distributed.sampled_rows import SampledRows
from engine.worker.messages import Abort, Submit, Updates, pack_step, unpack_step
from engine.worker.model_runner import ModelRunner
from engine.worker.overlap import OverlapLoop
from engine.worker.startup import Rank
from engine.worker.structured.guides import Guides
from engine.worker.structured.rules import CompiledRules
from engine.worker.structured.vocabulary import Vocabulary

_SECONDS_BETWEEN_WARNINGS = 30
_SECONDS_FOR_A_STEP = 300  # on a GPU; a CPU may need any time
_POLL_SECONDS = 0.002  # for new requests, while all that are open wait for their grammars


def _step_limit(channel: WorkerChannel, runner: ModelRunner) -> AbstractContextManager[None]:
    return channel.time_limit("a step", _SECONDS_FOR_A_STEP if runner.device.type == "cuda" else math.inf)


class Leader(OverlapLoop):
    """The first rank of a replica. It takes requests from the frontend, schedules, and sends each step to the rest."""

    def __init__(self, frontend: Channel, channel: WorkerChannel, rank: Rank) -> None:
        scheduler, runner, followers = rank.scheduler, rank.runner, rank.process_group.followers
        parallel = runner.plan.parallel
        super().__init__(scheduler, runner, depth=max(parallel.stages, 2))  # a step for each pipeline stage
        self._rank = rank
        self._frontend = frontend
        self._held: deque[Submit | Abort | Call] = deque()
        """A call that waits for the requests before it, and the messages that came after it."""
        self._parked: list[Submit | Abort] = []
        """The messages that wait for the engine to wake up."""
        self._channel = channel
        self._followers = followers
        self._lockstep = Lockstep(rank.process_group.peers) if rank.process_group.peers else None
        self._all_at_call = False
        self._guides = Guides(scheduler)
        self._last_stage = [None, *followers][-parallel.size :]
        """The channels of the ranks that sample. None stands for this rank."""
        self._sampler = self._last_stage[0]  # in a pipeline, tokens come from it
        self._reported = scheduler.stats
        self._warned_of = 0
        self._quiet_until = 0.0

    def run(self) -> NoReturn:
        """Serves until the frontend closes its channel, which raises EOFError."""
        sockets = [each.connection for each in (self._frontend, *self._rank.process_group.peers)]
        while True:
            if self._has_nothing_to_do():
                wait(sockets)
            while self._frontend.poll():
                self._receive(self._frontend.receive())
            self._run_held()
            updates = self.step()
            failures = self._guides.collect(_POLL_SECONDS if updates is None else 0)
            self._report((updates or []) + failures)

    def _has_nothing_to_do(self) -> bool:
        if not self._scheduler.idle or self._scheduler.stats != self._reported:
            return False
        return not self._held or bool(self._lockstep and self._lockstep.awaits_others)

    def _receive(self, message: Submit | Abort | Vocabulary | Call) -> None:
        if isinstance(message, Call) or (self._held and not isinstance(message, Vocabulary)):
            self._held.append(message)
            if isinstance(message, Abort):  # it may be for a running request, or for one that is held
                self._handle(message)
        else:
            self._handle(message)

    def _run_held(self) -> None:
        while self._held:
            message = self._held[0]
            if not isinstance(message, Call):
                self._handle(message)
            elif self._all_at_call if self._lockstep else self._is_at_call():
                self._all_at_call = False
                self._call(message)
            else:
                return
            self._held.popleft()

    def _is_at_call(self) -> bool:
        first = self._held[0] if self._held else None
        return isinstance(first, Call) and (self._scheduler.idle or not first.waits_for_requests)

    def _schedule(self) -> Step | None:
        if not self._lockstep:
            return self._scheduler.schedule()
        at_call, buckets = self._is_at_call(), self._runner.buckets
        step = self._scheduler.schedule()
        sizes, self._all_at_call = self._lockstep.agree(Proposal(buckets.own_size(step) if step else None, at_call))
        if step:
            step.padded_tokens = buckets.common_size(sizes)
        elif sizes:
            others = Step(padded_tokens=buckets.common_size(sizes))
            with _step_limit(self._channel, self._runner):
                Channel.send_to_all(self._followers, others)
                self._runner.serve_other_replicas(others.padded_tokens)
        return step

    def _call(self, call: Call) -> None:
        while self._in_flight:
            self._report(self._retire())
        Channel.send_to_all(self._followers, call)
        self._channel.send(run_call(call, self._rank, self._channel))
        parked, self._parked = self._parked, []
        for message in parked:
            self._handle(message)

    def _handle(self, message: Submit | Abort | Vocabulary) -> None:
        if self._rank.residency.asleep and not isinstance(message, Vocabulary):
            self._parked.append(message)
        elif isinstance(message, Submit):
            rules: dict[int, CompiledRules] = {}
            for shared, ids in message.rules:
                rules |= dict.fromkeys(ids, CompiledRules(shared))
            for request in message.unpack():
                self._scheduler.add(request)
                self._guides.add(request, rules.get(request.id))
        elif isinstance(message, Abort):
            for id_ in message.ids:
                self._scheduler.abort(id_)
                self._guides.remove(id_)
        else:
            self._guides.set_vocabulary(message)

    def _launch(self, step: Step) -> None:
        runner = self._runner
        with _step_limit(self._channel, runner):
            if self._followers:
                Channel.send_to_all(self._followers, pack_step(step))
            forward = runner.forward(step)
            if not step.guided:
                self._in_flight.append(runner.sample(forward))
                return
        # A mask depends on the token before it, but only sampling needs the mask. So the step before retires, and the
        # masks are made, while the device runs the model. A pipeline's rows know their tokens already.
        if self._in_flight and not self._sampler:
            self._report(self._retire())
        masks, failures = self._guides.masks(step, forward.drafts(), forward.logits_per_row)
        rows = SampledRows(runner.plan.parallel, forward.num_logits)
        with _step_limit(self._channel, runner):
            for rank in rows.deciding_ranks:
                if follower := self._last_stage[rank]:
                    follower.send(masks.within(rows.of_rank(rank)))
            self._in_flight.append(runner.sample(forward, masks.within(rows.own)))
        self._report(failures)

    def _retire(self) -> list[Update]:
        oldest = self._in_flight.popleft()
        with _step_limit(self._channel, self._runner):
            sampled = self._sampler.receive() if self._sampler else oldest.wait()
        self._runner.plan.parallel.check_peers()  # before tokens that were drawn from NaN can reach a client
        updates = self._scheduler.retire(oldest.step, sampled)
        self._guides.advance(updates)
        return updates

    def _report(self, updates: list[Update]) -> None:
        stats = self._scheduler.stats
        if updates or stats != self._reported:
            self._channel.send(Updates(updates, stats))
            self._reported = stats
        if stats.preemptions > self._warned_of and time.monotonic() > self._quiet_until:
            self._warned_of, self._quiet_until = stats.preemptions, time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            advice = "Enlarge it, or lower --max-num-seqs."
            log.warning("The KV cache is full; %d preempted so far. %s", stats.preemptions, advice)


def follow(leader: Channel, channel: WorkerChannel, rank: Rank) -> NoReturn:
    """Runs each step and each call that the leader sends.

    A rank that samples also takes its rows' grammar masks. In a pipeline, the first rank of the last stage sends the
    tokens back.
    """
    runner = rank.runner
    parallel = runner.plan.parallel
    reports = parallel.stages > 1 and parallel.last_stage and parallel.rank == 0
    sender = ThreadPoolExecutor(1)
    sending: Future[None] | None = None
    while True:
        message = leader.receive()
        if isinstance(message, Call):
            run_call(message, rank, channel)
            continue
        step = unpack_step(message)
        parallel.check_peers()
        with _step_limit(channel, runner):
            if not step.rows:
                runner.serve_other_replicas(step.padded_tokens)
                continue
            forward = runner.forward(step)
            masks = None
            if step.guided and parallel.last_stage:
                rows = SampledRows(parallel, forward.num_logits)
                masks = leader.receive() if parallel.rank in rows.deciding_ranks else None
            launched = runner.sample(forward, masks)
            if not reports:
                continue
            sampled = launched.wait()
            parallel.check_peers()
            # A prompt's logprobs can overfill the socket while the leader waits for this rank to take the next step.
            if step.prompt_logprobs or (sending and not sending.done()):
                sending = sender.submit(leader.send, sampled)
            else:
                leader.send(sampled)
