"""Requests that share a prefix with a prompt that is being computed. They wait for it, and then hit the cache."""

from collections.abc import Iterable

from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.kv_cache import PrefixHit
from engine.scheduler.sequence import Sequence, Status

_MIN_SHARED_TOKENS = 128  # fewer take less time to compute than the step or two that waiting costs


class PrefixWaiters:
    """The sequences that are `WAITING_FOR_PREFIX`. The running sequence that one waits for is its producer."""

    def __init__(self, hasher: BlockHasher, *, recurrent: bool) -> None:
        self._hasher = hasher
        self._recurrent = recurrent
        self._waiters: dict[Sequence, tuple[Sequence, int]] = {}
        """Each waiter's producer, and the length of their shared prefix in blocks."""

    def __len__(self) -> int:
        return len(self._waiters)

    def try_add(self, sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence]) -> bool:
        """Adds a sequence if a running one is about to give it a much longer hit. Returns whether it did."""
        block_size = self._hasher.block_size
        shortest = hit.length + -(-_MIN_SHARED_TOKENS // block_size)
        if shortest > hit.limit:
            return False
        for producer in running:
            has_more = producer.num_committed_blocks < len(producer.tokens) // block_size
            if producer.status is not Status.RUNNING or not has_more:
                continue
            shared = self._shared_blocks(producer, sequence, shortest, hit.limit)
            if shared >= shortest and shared > producer.num_committed_blocks:
                self._waiters[sequence] = producer, shared
                if shared not in producer.reuse_points:
                    producer.reuse_points += (shared,)
                return True
        return False

    def remove(self, sequence: Sequence) -> None:
        del self._waiters[sequence]

    def pop_ready(self) -> list[Sequence]:
        """Removes and returns the waiters whose prefix is now cached, or whose producer has stopped."""
        ready = [
            sequence
            for sequence, (producer, shared) in self._waiters.items()
            if producer.num_committed_blocks >= shared or not _is_producing(producer)
        ]
        for sequence in ready:
            producer, shared = self._waiters.pop(sequence)
            sequence.block_hashes += producer.block_hashes[len(sequence.block_hashes) : shared]  # to hash only once
        return ready

    def _shared_blocks(self, producer: Sequence, sequence: Sequence, shortest: int, limit: int) -> int:
        """The hit that `producer` will offer. It may return 0 for any that is shorter than `shortest`."""

        def differs(index: int) -> bool:
            return self._hasher.content_of(producer, index) != self._hasher.content_of(sequence, index)

        # The last block first, because most prompts that differ still share a system prompt.
        if producer.request.salt != sequence.request.salt or differs(shortest - 1):
            return 0
        common = next(filter(differs, range(limit)), limit)
        if not self._recurrent:
            return common
        return max((point for point in producer.reuse_points if point <= common), default=0)  # where snapshots are


def _is_producing(sequence: Sequence) -> bool:
    if sequence.status is Status.FINISHED:
        return sequence.steps_in_flight > 0
    return sequence.status is Status.RUNNING
