"""The requests that wait for a seat, in the order in which they get one."""

import math
from bisect import bisect_left, insort
from operator import attrgetter

from engine.scheduler.request import Progress

_MOST_OVERTAKINGS = 16  # in a row; then it is the turn of the request that has waited longest
_urgency, _arrival = attrgetter("priority", "arrival"), attrgetter("arrival")


class Waiting:
    """Lower priorities go first, and equal ones in order of arrival. None starves."""

    def __init__(self) -> None:
        self._by_urgency: list[Progress] = []
        self._by_arrival: list[Progress] = []
        self._overtakings = 0

    def __len__(self) -> int:
        return len(self._by_arrival)

    def add(self, progress: Progress) -> None:
        insort(self._by_urgency, progress, key=_urgency)
        insort(self._by_arrival, progress, key=_arrival)

    def discard(self, progress: Progress) -> None:
        for line, key in ((self._by_urgency, _urgency), (self._by_arrival, _arrival)):
            index = bisect_left(line, key(progress), key=key)
            if line[index : index + 1] == [progress]:
                del line[index]

    @property
    def first(self) -> Progress:
        return (self._by_arrival if self._overtakings == _MOST_OVERTAKINGS else self._by_urgency)[0]

    def pop(self) -> None:
        """`first` has got its seat, or has one kept for it."""
        first, most_urgent = self.first, self._by_urgency[0]
        self._overtakings = 0 if first is self._by_arrival[0] else self._overtakings + 1
        self.discard(first)
        if first is not most_urgent:
            first.priority = -math.inf  # or it would be the first to be preempted, and starve after all
