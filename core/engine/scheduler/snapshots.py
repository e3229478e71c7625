"""Prefix reuse for models with recurrent state. Pages alone are not enough there: a request can only resume
where a copy of the state was saved, so the choice of places decides what is reused."""

from collections.abc import Sequence

from engine.scheduler.block_pool import PagePool
from engine.scheduler.request import Progress
from engine.scheduler.step import Snapshot

_TOKENS_BETWEEN_SAVES = 256  # while decoding, so that a next turn computes little of this reply again


class Snapshots:
    """State slots from `first_slot` on, named by the key of the page at whose end they were saved."""

    def __init__(self, count: int, first_slot: int, page_size: int) -> None:
        self._pool, self._first_slot, self._page_size = PagePool(count), first_slot, page_size
        self._interval = -(-_TOKENS_BETWEEN_SAVES // page_size) * page_size

    def latest(self, keys: Sequence[bytes]) -> tuple[int, int | None]:
        """How many of these pages the latest saved state covers, and its slot."""
        for count in range(len(keys), 0, -1):
            if found := self._pool.lookup(keys[count - 1 : count]):
                self._pool.release(self._pool.take(0, found) or [])  # which marks it as recently used
                return count, self._first_slot + found[0]
        return 0, None

    def plan_stops(self, progress: Progress, pages_in_cache: int) -> None:
        """Prefill pauses for a save where this prompt leaves those seen before, and at its last whole page."""
        places = {pages_in_cache * self._page_size, (progress.length - 1) // self._page_size * self._page_size}
        progress.stops = sorted(place for place in places if place > progress.computed)
        progress.planned_stops = tuple(progress.stops)

    def next_save(self, position: int) -> int:
        """While decoding: the first place from here on at which a row that ends there is saved."""
        return -(-position // self._interval) * self._interval

    def save(self, progress: Progress) -> Snapshot | None:
        """Whether to save the state that the row just scheduled will leave."""
        planned = progress.stops[:1] == [progress.computed]
        if planned:
            del progress.stops[0]
        elif progress.computed % self._interval or progress.computed <= len(progress.request.prompt):
            return None
        taken = self._pool.take(1)
        return Snapshot(progress.req_index, self._first_slot + taken[0], progress.computed) if taken else None

    def saved(self, save: Snapshot, progress: Progress, key: bytes | None) -> None:
        """A save has retired. Without a key, its state is of no use."""
        if key:
            self._pool.publish(save.slot - self._first_slot, key)
        self._pool.release([save.slot - self._first_slot])
        if key and save.position not in progress.planned_stops:  # one long reply must not push out everyone else's
            if progress.passing_key not in (None, key):
                self._pool.evict_first(progress.passing_key)
            progress.passing_key = key
