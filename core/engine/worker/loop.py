"""The step loop. The host plans and launches step n + 1 while the device runs step n."""

import time
from typing import NoReturn

from engine.console import log
from engine.process import Channel
from engine.runner.runner import InFlight, Runner
from engine.scheduling.scheduler import Scheduler
from engine.worker.messages import Submit, Updates

_SECONDS_BETWEEN_WARNINGS = 30


def serve(channel: Channel, scheduler: Scheduler, runner: Runner) -> NoReturn:
    """Ends with EOFError when the front goes."""
    in_flight: InFlight | None = None
    preemptions, quiet_until = 0, 0.0
    while True:
        while scheduler.idle or channel.poll():
            message = channel.receive()
            if isinstance(message, Submit):
                for request in message.requests:
                    scheduler.add(request)
            else:
                for id_ in message.ids:
                    scheduler.abort(id_)

        step = scheduler.schedule()
        previous, in_flight = in_flight, runner.launch(step) if step else None
        if previous and (updates := scheduler.retire(previous.step, previous.wait())):
            channel.send(Updates(updates))

        if scheduler.preemptions > preemptions and time.monotonic() > quiet_until:
            preemptions, quiet_until = scheduler.preemptions, time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("The KV cache is full; %d preempted so far. Enlarge it, or lower --max-num-seqs.", preemptions)
