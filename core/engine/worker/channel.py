"""A rank's channel to the frontend, which supervises it, and its all-gather of objects for start-up and calls."""

import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from engine.config.parallel import ranks_in_step
from engine.utils.errors import EngineError
from engine.utils.process import Channel
from engine.worker.messages import FromWorker, Heartbeat, Start

if TYPE_CHECKING:
    from torch.distributed import Store

_HEARTBEAT_SECONDS = 1


class WorkerChannel:
    """Sends a rank's messages and heartbeats. Without arguments, the rank is alone and unsupervised."""

    def __init__(self, frontend: Channel | None = None, start: Start | None = None) -> None:
        self._frontend = frontend
        self.timeout = start.options.distributed_timeout_seconds if start else None
        """--distributed-timeout-seconds"""
        self._store_address = start.store if start else None
        self._world_size = ranks_in_step(start.options) if start else 1
        self._rank = start.rank_info.rank % self._world_size if start else 0
        self._rounds = itertools.count()
        self._lock = threading.Lock()
        self._activity: tuple[str, float] | None = None
        if frontend:
            threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _send_heartbeats(self) -> None:
        previous, seconds = None, 0
        while True:
            # Counted in heartbeats, so that time spent suspended does not count.
            activity = self._activity
            seconds = seconds + _HEARTBEAT_SECONDS if activity is previous else 0
            previous = activity
            try:
                self.send(Heartbeat(activity[0], seconds > activity[1], activity[1]) if activity else Heartbeat())
            except OSError:
                os._exit(1)  # the frontend is gone, and the main thread may be stuck in a collective
            time.sleep(_HEARTBEAT_SECONDS)

    def send(self, message: FromWorker) -> None:
        if self._frontend:
            with self._lock:
                self._frontend.send(message)

    @functools.cached_property
    def store(self) -> "Store":
        """The part of the frontend's TCPStore that belongs to the ranks that step together."""
        if not self._store_address:
            raise EngineError("Several ranks need a frontend. Start them with `engine serve` or `LLM`.")
        return self._store_address.connect()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Waits for every rank that steps with this one, and returns their values by rank. They travel as msgpack."""
        if self._world_size == 1:
            return [value]
        prefix = f"all_gather/{next(self._rounds)}"
        self.store.set(f"{prefix}/{self._rank}", msgspec.msgpack.encode(value, enc_hook=str))  # type: ignore[arg-type]
        return [msgspec.msgpack.decode(self.store.get(f"{prefix}/{rank}")) for rank in range(self._world_size)]

    @contextmanager
    def time_limit(self, activity: str, seconds: float) -> Iterator[None]:
        """Has the supervisor end the run if the block takes longer. A GPU or a collective can hang a live process.

        `timeout` only lengthens the limit: one that suits a rendezvous is far too short for a warm-up.
        """
        self._activity = activity, max(seconds, self.timeout or 0)
        try:
            yield
        finally:
            self._activity = None
