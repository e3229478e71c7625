"""The manager of a cache group that compresses several blocks of tokens into one entry."""

from collections.abc import Iterable

from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.managers.paged import FullManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import NewBlocks, Step


class StridedManager(FullManager):
    """Gives a block only to the columns in which an entry ends. The others name block 0, and nothing uses them.

    An entry is cached under its column's hash, so a prefix hit may still end at any column.
    """

    def __init__(self, size: int, hasher: BlockHasher, group: int, stride: int, *, prefix_caching: bool) -> None:
        super().__init__(size, hasher, group, prefix_caching=prefix_caching)
        self._stride = stride

    def _count(self, columns: int) -> int:
        """The entries that end in so many first columns."""
        return columns * self._block_size // self._stride

    def _column(self, entry: int) -> int:
        return ((entry + 1) * self._stride - 1) // self._block_size

    def _columns(self, start: int, end: int) -> list[int]:
        """Those in this range that have a block."""
        return [self._column(entry) for entry in range(self._count(start), self._count(end))]

    def blocks_read(self, hit: int) -> Iterable[int]:
        return map(self._column, range(self._count(hit)))

    def _cached_blocks(self, sequence: Sequence, hit: int) -> list[int]:
        found = (self._lookup(sequence, column) for column in self._columns(0, hit))
        return [block for block in found if block is not None]

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        new = self._count(self._blocks_to_start(sequence, hit)) - self._count(hit)
        return new + self.pool.count_free(self._cached_blocks(sequence, hit)) <= self.pool.num_free

    def admit(self, sequence: Sequence, hit: int, step: Step) -> None:
        cached = self._cached_blocks(sequence, hit)
        self.pool.share(cached)
        self._tables[sequence.req_index] = []
        self._extend(sequence, self._blocks_to_start(sequence, hit), cached, step)

    def max_blocks(self, sequence: Sequence, headroom: int) -> int:
        entries = self._count(self.num_blocks(sequence)) + max(self.pool.num_free - headroom, 0)
        return self._column(entries)

    def allocate(self, sequence: Sequence, num_blocks: int, step: Step) -> None:
        if num_blocks > self.num_blocks(sequence):
            self._extend(sequence, num_blocks, [], step)

    def _extend(self, sequence: Sequence, end: int, cached: list[int], step: Step) -> None:
        table = self._tables[sequence.req_index]
        start = len(table)
        columns = self._columns(start, end)
        table += [0] * (end - start)
        for column, block in zip(columns, cached + self.pool.allocate(len(columns) - len(cached)), strict=True):
            table[column] = block
        step.new_blocks.append(NewBlocks(sequence.req_index, self._group, start, table[start:]))

    def commit(self, sequence: Sequence, num_blocks: int) -> None:
        if self._prefix_caching:
            table = self._tables[sequence.req_index]
            for column in self._columns(sequence.num_committed_blocks, num_blocks):
                self.pool.cache(table[column], self._hasher.hash_of(sequence, column))

    def free(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence.req_index)
        self.pool.free([table[column] for column in self._columns(0, len(table))])
