"""A rank's line to the front, which supervises it and carries what the ranks must agree on."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.utils.process import Channel
from engine.worker.messages import FromWorker, Heartbeat, Offer

_SECONDS_BETWEEN_PULSES = 1


class WorkerChannel:
    """Without a channel, the rank is alone and unsupervised."""

    def __init__(self, channel: Channel | None = None, patience: float | None = None) -> None:
        self._channel, self._patience, self._lock = channel, patience, threading.Lock()
        self._activity: tuple[str, float] | None = None
        if channel:
            threading.Thread(target=self._pulse, daemon=True).start()

    def _pulse(self) -> None:
        previous, seconds = None, 0
        while True:
            # Counted in pulses, so that time spent suspended does not count.
            activity = self._activity
            previous, seconds = activity, seconds + _SECONDS_BETWEEN_PULSES if activity is previous else 0
            try:
                self.send(Heartbeat(activity[0], seconds > activity[1]) if activity else Heartbeat())
            except OSError:
                os._exit(1)  # the front is gone, and the main thread may be stuck in a collective
            time.sleep(_SECONDS_BETWEEN_PULSES)

    def send(self, message: FromWorker) -> None:
        if self._channel:
            with self._lock:
                self._channel.send(message)

    def agree(self, value: Any) -> list[Any]:
        """Sleeps until every rank of the replica is here, and returns all their values."""
        if not self._channel:
            return [value]
        self.send(Offer(value))
        values: list[Any] = self._channel.receive().values
        return values

    @contextmanager
    def limited(self, activity: str, seconds: float) -> Iterator[None]:
        """For work that can hang without the process going silent: whatever waits for a GPU or another rank."""
        self._activity = activity, self._patience or seconds
        try:
            yield
        finally:
            self._activity = None
