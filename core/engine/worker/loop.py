"""The step loops. The host plans and launches step n + 1 while the device runs step n."""

import math
import time
from collections import deque
from contextlib import AbstractContextManager
from typing import NoReturn

from engine.console import log
from engine.process import Channel
from engine.runner.runner import InFlight, Runner
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.step import Step
from engine.worker.link import Link
from engine.worker.messages import Submit, Updates

_SECONDS_BETWEEN_WARNINGS = 30
_SECONDS_FOR_A_STEP = 300  # on a GPU; a CPU may need any time


def _stepping(link: Link, runner: Runner) -> AbstractContextManager[None]:
    return link.limited("a step", _SECONDS_FOR_A_STEP if runner.device.type == "cuda" else math.inf)


def lead(front: Channel, link: Link, followers: list[Channel], scheduler: Scheduler, runner: Runner) -> NoReturn:
    """Ends with EOFError when the front goes."""
    parallel = runner.plan.parallel
    # In a pipeline, tokens come from the first rank of the last stage, and each stage has a step of its own.
    sampler = followers[-parallel.size] if parallel.stages > 1 else None
    depth = max(parallel.stages, 2)
    in_flight: deque[InFlight] = deque()
    preemptions, quiet_until, reported = 0, 0.0, scheduler.stats
    while True:
        while front.poll() or (scheduler.idle and scheduler.stats == reported):
            message = front.receive()
            if isinstance(message, Submit):
                for request in message.requests:
                    scheduler.add(request)
            else:
                for id_ in message.ids:
                    scheduler.abort(id_)

        updates = []
        with _stepping(link, runner):
            if step := scheduler.schedule():
                Channel.send_to_all(followers, step)
                in_flight.append(runner.launch(step))
            if in_flight and (not step or len(in_flight) == depth):
                oldest = in_flight.popleft()
                updates = scheduler.retire(oldest.step, sampler.receive() if sampler else oldest.wait())
        if (stats := scheduler.stats) != reported or updates:
            link.send(Updates(updates, reported := stats))

        if stats.preemptions > preemptions and time.monotonic() > quiet_until:
            preemptions, quiet_until = stats.preemptions, time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("The KV cache is full; %d preempted so far. Enlarge it, or lower --max-num-seqs.", preemptions)


def follow(leader: Channel, link: Link, runner: Runner) -> NoReturn:
    parallel = runner.plan.parallel
    reports = parallel.stages > 1 and parallel.last_stage and parallel.rank == 0
    while True:
        step: Step = leader.receive()
        with _stepping(link, runner):
            launched = runner.launch(step)
            if reports:
                leader.send(launched.wait())
