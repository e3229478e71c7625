"""What the scheduler asks of the manager of a cache group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from engine.scheduler.block_pool import BlockHasher, BlockPool
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import Step


class CacheManager(ABC):
    """The owner of one cache group's pool. It has four duties: longest prefix, allocate, commit and free.

    A `hit` is the length of a cached prefix, in blocks.
    """

    first_block = 0
    """Where the pool begins in the group's tensors."""

    def __init__(self, size: int, hasher: BlockHasher) -> None:
        self.pool = BlockPool(size)
        self._hasher = hasher
        self._block_size = hasher.block_size

    @abstractmethod
    def longest_prefix(self, limit: int, has: Callable[[int], bool]) -> int:
        """The longest hit, of at most `limit` blocks, from which this group can resume. `has` takes a block's index."""

    @abstractmethod
    def blocks_read(self, hit: int) -> Iterable[int]:
        """The indices of the cached blocks that resuming from a hit takes."""

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        return True

    @abstractmethod
    def admit(self, sequence: Sequence, hit: int, step: Step) -> None:
        """Gives a sequence its cached prefix, and allocates what it needs to start."""

    def row_end(self, sequence: Sequence, end: int) -> int:
        """Where a prefill row that could run up to position `end` has to stop."""
        return end

    def draft_end(self, position: int, end: int) -> int:
        """Where draft tokens that could fill the positions from `position` up to `end` have to stop."""
        return end

    def step_scheduled(self, step: Step, running: Mapping[int, Sequence]) -> None:  # noqa: B027
        """Allocates whatever a step needs besides its tokens' blocks."""

    def step_retired(self, step: Step, running: Mapping[int, Sequence]) -> None:  # noqa: B027
        """Commits what `step_scheduled` allocated."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Gives back all that a finished or preempted sequence holds. It has no step in flight."""

    def _lookup(self, sequence: Sequence, index: int) -> int | None:
        return self.pool.lookup(self._hasher.hash_of(sequence, index))
