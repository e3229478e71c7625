"""Bounds the memory of the pictures in requests that wait or run."""

import asyncio
from typing import Any

Holder = asyncio.Task[Any]


class PictureBudget:
    """Bytes that a request's task holds until it ends. One that finds none waits, in order of arrival.

    The oldest holder never waits, so requests that each hold a part cannot block each other. The total is therefore
    at most the limit plus one request's pictures, which its context bounds.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._total = 0
        self._held: dict[Holder, int] = {}
        self._waiting: dict[Holder, tuple[int, asyncio.Future[None]]] = {}

    async def take(self, nbytes: int) -> None:
        task = _current_task()
        if task not in self._held:
            self._held[task] = 0
            task.add_done_callback(self._close)
        granted = asyncio.get_running_loop().create_future()
        self._waiting[task] = (nbytes, granted)
        self._grant()
        await granted

    def give_back(self, nbytes: int) -> None:
        self._held[_current_task()] -= nbytes
        self._total -= nbytes
        self._grant()

    def _close(self, task: Holder) -> None:
        self._total -= self._held.pop(task)
        self._waiting.pop(task, None)
        self._grant()

    def _grant(self) -> None:
        if (oldest := next(iter(self._held), None)) in self._waiting:
            self._wake(oldest)
        while self._waiting:
            task, (nbytes, _) = next(iter(self._waiting.items()))
            if self._total + nbytes > self._max_bytes:
                return
            self._wake(task)

    def _wake(self, task: Holder) -> None:
        nbytes, granted = self._waiting.pop(task)
        if not granted.cancelled():
            self._held[task] += nbytes
            self._total += nbytes
            granted.set_result(None)


def _current_task() -> Holder:
    task = asyncio.current_task()
    if task is None:
        raise RuntimeError("Only a request's task can hold pictures.")
    return task
