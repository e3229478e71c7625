"""Overlap scheduling: the host plans and launches step n + 1 while the device runs step n."""

from collections import deque
from collections.abc import Iterator

from engine.scheduler.request import Update
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.step import Step
from engine.worker.model_runner import InFlight, ModelRunner


class OverlapLoop:
    """Keeps up to `depth` steps in flight. As it is, it drives one rank; the leader adds followers and grammars."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, depth: int = 2) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._depth = depth
        self._in_flight: deque[InFlight] = deque()

    def step(self) -> list[Update] | None:
        """Launches the next step, and retires the oldest if it must. Returns its tokens, or None if nothing can run."""
        step = self._schedule()
        if step:
            self._launch(step)
            if len(self._in_flight) < self._depth:
                return []
        return self._retire() if self._in_flight else None

    def run_until_idle(self) -> Iterator[list[Update]]:
        """Yields the tokens of each step that has some, until every request has finished."""
        while not self._scheduler.idle:
            if updates := self.step():
                yield updates

    def _schedule(self) -> Step | None:
        return self._scheduler.schedule()

    def _launch(self, step: Step) -> None:
        self._in_flight.append(self._runner.launch(step))

    def _retire(self) -> list[Update]:
        oldest = self._in_flight.popleft()
        return self._scheduler.retire(oldest.step, oldest.wait())
