"""The queue of requests that wait to be admitted."""

import math
from bisect import bisect_left, insort
from operator import attrgetter

from engine.scheduler.sequence import Sequence

_MAX_OVERTAKES = 16  # in a row; then the request that has waited longest goes first
_priority = attrgetter("priority", "arrival")
_arrival = attrgetter("arrival")


class WaitingQueue:
    """A priority queue in which no request starves. Lower priorities go first, and equal ones in order of arrival."""

    def __init__(self) -> None:
        self._by_priority: list[Sequence] = []
        self._by_arrival: list[Sequence] = []
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_arrival)

    def add(self, sequence: Sequence) -> None:
        insort(self._by_priority, sequence, key=_priority)
        insort(self._by_arrival, sequence, key=_arrival)

    def remove(self, sequence: Sequence) -> None:
        for queue, key in ((self._by_priority, _priority), (self._by_arrival, _arrival)):
            del queue[bisect_left(queue, key(sequence), key=key)]

    @property
    def first(self) -> Sequence:
        if self._overtakes == _MAX_OVERTAKES:
            return self._by_arrival[0]
        return self._by_priority[0]

    def pop(self) -> None:
        """Removes `first`, whose turn has come."""
        first = self.first
        promoted = first is not self._by_priority[0]
        self._overtakes = 0 if first is self._by_arrival[0] else self._overtakes + 1
        self.remove(first)
        if promoted:
            first.priority = -math.inf  # or it would be the first to be preempted, and starve after all
