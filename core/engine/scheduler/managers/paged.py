"""The managers of the cache groups that have a block table: full attention and sliding windows."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from itertools import filterfalse

from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.managers.base import CacheManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import NewBlocks, Step

_NO_BLOCK = -1


def window_blocks(window: int, block_size: int) -> int:
    """The blocks that a sliding window needs: the one being written, and those before it that its tokens read."""
    return 1 + max(-(-(window - 1) // block_size), 1)


class PagedManager(CacheManager):
    """A group with a block table for each running sequence. `group` is its index in `NewBlocks`."""

    def __init__(self, size: int, hasher: BlockHasher, group: int, *, prefix_caching: bool) -> None:
        super().__init__(size, hasher)
        self._group = group
        self._prefix_caching = prefix_caching
        self._tables: dict[int, list[int]] = {}

    @abstractmethod
    def _first_needed(self, index: int) -> int:
        """The first block that the tokens in block `index` read."""

    @abstractmethod
    def _blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        """The length of the block table with which a sequence is admitted."""

    def blocks_read(self, hit: int) -> Iterable[int]:
        return range(self._first_needed(hit), hit)

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        new = self._blocks_to_start(sequence, hit) - hit
        return new + self.pool.count_free(self._cached_blocks(sequence, hit)) <= self.pool.num_free

    def admit(self, sequence: Sequence, hit: int, step: Step) -> None:
        cached = self._cached_blocks(sequence, hit)
        self.pool.share(cached)
        blocks = cached + self.pool.allocate(self._blocks_to_start(sequence, hit) - hit)
        first = self._first_needed(hit)
        self._tables[sequence.req_index] = [_NO_BLOCK] * first + blocks
        step.new_blocks.append(NewBlocks(sequence.req_index, self._group, first, blocks))

    def _cached_blocks(self, sequence: Sequence, hit: int) -> list[int]:
        found = map(self.pool.lookup, sequence.block_hashes[self._first_needed(hit) : hit])
        return [block for block in found if block is not None]

    def num_blocks(self, sequence: Sequence) -> int:
        """The length of a sequence's block table, with the entries behind its window."""
        return len(self._tables[sequence.req_index])

    def max_blocks(self, sequence: Sequence, headroom: int) -> int:
        """The length to which its block table can grow, if `headroom` blocks are to stay free."""
        return len(self._tables[sequence.req_index]) + max(self.pool.num_free - headroom, 0)

    def allocate(self, sequence: Sequence, num_blocks: int, step: Step) -> None:
        """Grows a sequence's block table to `num_blocks`, which must be no more than `max_blocks`."""
        table = self._tables[sequence.req_index]
        if num_blocks > len(table):
            blocks = self.pool.allocate(num_blocks - len(table))
            step.new_blocks.append(NewBlocks(sequence.req_index, self._group, len(table), blocks))
            table += blocks

    def commit(self, sequence: Sequence, num_blocks: int) -> None:
        """Takes note that retired steps have filled a sequence's first `num_blocks` blocks."""
        if self._prefix_caching:
            table = self._tables[sequence.req_index]
            for index in range(sequence.num_committed_blocks, num_blocks):
                self.pool.cache(table[index], self._hasher.hash_of(sequence, index))

    def free(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence.req_index)
        self.pool.free(table[self._first_needed(sequence.num_committed_blocks) :])


class FullManager(PagedManager):
    """Keeps every block. It allocates a whole prompt at once, so that no prefill is started only to be preempted."""

    def longest_prefix(self, limit: int, has: Callable[[int], bool]) -> int:
        return next(filterfalse(has, self.blocks_read(limit)), limit)

    def _first_needed(self, index: int) -> int:
        return 0

    def _blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        return -(-sequence.length // self._block_size)


class WindowManager(PagedManager):
    """Frees the blocks behind the sliding window, so that a prompt may be far longer than the pool.

    A sequence is admitted with one window of blocks, which is enough for it to finish. Longer chunks take more when
    they are scheduled. Blocks are freed only when a step retires, so no step in flight can read a freed one.
    """

    def __init__(
        self, size: int, hasher: BlockHasher, group: int, window: int, *, prefix_caching: bool, selective: bool
    ) -> None:
        """A `selective` pool is too small to cache whole texts. It favours the windows before their reuse points."""
        super().__init__(size, hasher, group, prefix_caching=prefix_caching)
        self._blocks_behind = window_blocks(window, self._block_size) - 1
        self._selective = selective

    def longest_prefix(self, limit: int, has: Callable[[int], bool]) -> int:
        """A hit needs only the window before it."""
        hit = limit
        for index in reversed(range(limit)):
            if index < hit - self._blocks_behind:
                break
            if not has(index):
                hit = index
        return hit

    def _first_needed(self, index: int) -> int:
        return max(index - self._blocks_behind, 0)

    def _blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        whole_prompt = -(-sequence.length // self._block_size)
        first_row = -(-sequence.least_row_end(hit * self._block_size) // self._block_size)
        return min(whole_prompt, max(self._first_needed(hit) + self._blocks_behind + 1, first_row))

    def commit(self, sequence: Sequence, num_blocks: int) -> None:
        super().commit(sequence, num_blocks)
        table = self._tables[sequence.req_index]
        for index in range(self._first_needed(sequence.num_committed_blocks), self._first_needed(num_blocks)):
            self.pool.free([table[index]])
            if self._selective and not any(0 < point - index <= self._blocks_behind for point in sequence.reuse_points):
                self.pool.demote(table[index])
