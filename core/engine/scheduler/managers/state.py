"""The manager of recurrent state, which makes prefix caching work for the models that have one."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.managers.base import CacheManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import Snapshot, Step

_SNAPSHOT_INTERVAL = 256  # tokens, while decoding: the next turn of a chat computes at most so many of them again


class StateManager(CacheManager):
    """A pool of snapshots, in the state slots from `first_slot` on. A running sequence's own slot is its `req_index`.

    A sequence can resume only where a snapshot was taken: at the reuse points of a prompt, and at intervals while
    decoding. A snapshot is cached under the hash of the block at whose end it was taken.
    """

    def __init__(self, size: int, hasher: BlockHasher, first_slot: int) -> None:
        super().__init__(size, hasher)
        self.first_block = first_slot
        self._interval = -(-_SNAPSHOT_INTERVAL // self._block_size) * self._block_size
        self._last_decode_snapshot: dict[int, bytes] = {}
        self._resumed: list[int] = []
        """The snapshots that this step's admissions copy. Nothing from the host tier may overwrite them before."""

    def longest_prefix(self, limit: int, has: Callable[[int], bool]) -> int:
        return next((hit for hit in range(limit, 0, -1) if has(hit - 1)), 0)

    def blocks_read(self, hit: int) -> Iterable[int]:
        return [hit - 1] if hit else []

    def admit(self, sequence: Sequence, hit: int, step: Step) -> None:
        """Names the snapshot in the sequence's admission, which is the step's last."""
        entry = self._lookup(sequence, hit - 1) if hit else None
        if entry is None:
            return
        step.admissions[-1] = msgspec.structs.replace(step.admissions[-1], snapshot=self.first_block + entry)
        self.pool.share([entry])
        self._resumed.append(entry)

    def row_end(self, sequence: Sequence, end: int) -> int:
        for point in sequence.reuse_points:
            if point * self._block_size > sequence.num_computed_tokens:
                end = min(end, point * self._block_size)
        return end

    def draft_end(self, position: int, end: int) -> int:
        """A snapshot is taken at an exact position, so drafting stops in time for the host to know the position."""
        next_snapshot = -(-position // self._interval) * self._interval
        return min(end, next_snapshot - 2)

    def step_scheduled(self, step: Step, running: Mapping[int, Sequence]) -> None:
        while self._resumed:  # the step's own snapshots are written after it
            self.pool.free([self._resumed.pop(0)])
        for row in step.rows:
            sequence = running[row.req_index]
            position = sequence.num_computed_tokens
            if position % self._block_size or not self.pool.num_free:
                continue
            at_interval = position % self._interval == 0 and position > len(sequence.request.prompt)
            if at_interval or position // self._block_size in sequence.reuse_points:
                (entry,) = self.pool.allocate(1)
                step.snapshots.append(Snapshot(row.req_index, self.first_block + entry, position))

    def step_retired(self, step: Step, running: Mapping[int, Sequence]) -> None:
        for req_index, slot, position in step.snapshots:
            sequence = running[req_index]
            entry = slot - self.first_block
            # A sequence that finished meanwhile may lack the tokens for the hash.
            if position + self._hasher.lookahead <= len(sequence.tokens):
                self._commit(sequence, entry, position // self._block_size)
            self.pool.free([entry])

    def _commit(self, sequence: Sequence, entry: int, num_blocks: int) -> None:
        block_hash = self._hasher.hash_of(sequence, num_blocks - 1)
        self.pool.cache(entry, block_hash)
        if num_blocks not in sequence.reuse_points:
            # Each snapshot of an output supersedes the one before, or one long output would evict all others.
            if previous := self._last_decode_snapshot.get(sequence.req_index):
                self.pool.demote(self.pool.lookup(previous))
            self._last_decode_snapshot[sequence.req_index] = block_hash

    def free(self, sequence: Sequence) -> None:
        self._last_decode_snapshot.pop(sequence.req_index, None)
