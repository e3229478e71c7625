"""The scheduler's view of the whole cache: the managers of all cache groups, behind one interface."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from engine.scheduler.block_pool import BlockHasher
from engine.scheduler.host_tier import HostSize, HostTier
from engine.scheduler.managers.base import CacheManager
from engine.scheduler.managers.paged import FullManager, PagedManager, WindowManager
from engine.scheduler.managers.state import StateManager
from engine.scheduler.managers.strided import StridedManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.stats import Stats
from engine.scheduler.step import Step
from engine.spec.cache_group import STATE, CacheGroup


class PrefixHit(NamedTuple):
    """What the prefix cache has for a sequence. All are lengths in blocks."""

    length: int
    """The longest prefix from which every group can resume."""
    seen: int
    """The longest that the first group has: where this prompt parts from those before it."""
    limit: int
    """The longest that the sequence could use."""


class KVCache:
    """Asks each group's manager in turn. All groups have the same block size, and share a sequence's block hashes."""

    def __init__(
        self, blocks: Mapping[CacheGroup, int], hasher: BlockHasher, *, max_num_seqs: int, prefix_caching: bool
    ) -> None:
        self._hasher = hasher
        self.host: HostTier | None = None
        self._block_size = hasher.block_size
        self._prefix_caching = prefix_caching
        self._groups = groups = sorted(group for group in blocks if group.paged)
        self.num_blocks = max(blocks[group] for group in groups)
        """The size of the largest pool."""
        self.frees_while_running = any(group.window for group in groups)
        """Whether a sequence gives blocks back before it finishes."""
        self._paged: list[PagedManager] = []
        for index, group in enumerate(groups):
            size = blocks[group]
            if group.kind == "window":
                selective = size < self.num_blocks
                window = group.window + hasher.lookahead  # a drafter that looks ahead runs that far behind the model
                self._paged.append(
                    WindowManager(size, hasher, index, window, prefix_caching=prefix_caching, selective=selective)
                )
            elif group.stride:
                self._paged.append(StridedManager(size, hasher, index, group.stride, prefix_caching=prefix_caching))
            else:
                self._paged.append(FullManager(size, hasher, index, prefix_caching=prefix_caching))
        self.managers: list[CacheManager] = [*self._paged]
        if STATE in blocks and prefix_caching:  # otherwise there are no snapshots to manage
            self.managers.append(StateManager(blocks[STATE] - max_num_seqs, hasher, first_slot=max_num_seqs))

    def add_host_tier(self, sizes: Mapping[CacheGroup, HostSize], totals: Stats) -> None:
        groups = [*enumerate(self._groups), (-1, STATE)]
        parts = {index: (manager, sizes[group]) for manager, (index, group) in zip(self.managers, groups, strict=False)}
        self.host = HostTier(parts, self._hasher, totals)

    @property
    def num_used_blocks(self) -> int:
        """The share of the fullest pool that is in use, as a part of `num_blocks`."""
        used = 0
        for manager in self._paged:
            pool = manager.pool
            used = max(used, (pool.size - pool.num_free) * self.num_blocks // pool.size)
        return used

    @property
    def num_free_blocks(self) -> list[int]:
        """For each paged group."""
        return [manager.pool.num_free for manager in self._paged]

    def longest_prefix(self, sequence: Sequence, host: HostTier | None = None) -> PrefixHit:
        """A sequence's longest cached prefix: on the device, or with `host` in both tiers together."""
        if not self._prefix_caching:
            return PrefixHit(0, 0, 0)

        def longest(manager: CacheManager, limit: int) -> int:
            def has(index: int) -> bool:
                block_hash = self._hasher.hash_of(sequence, index)
                return manager.pool.lookup(block_hash) is not None or bool(host and host.has(manager, block_hash))

            return manager.longest_prefix(limit, has)

        # The cache holds no logits, so the last token is always computed, and so are those that need logprobs.
        limit = (sequence.length - 1 - sequence.num_unscored_tokens) // self._block_size
        seen = longest(self.managers[0], limit)
        # A window or a state that accepts a hit may not accept a shorter one, so go round until all agree.
        hit, agreed, turn = seen, 1, 0
        while agreed < len(self.managers):
            turn = (turn + 1) % len(self.managers)
            accepted = longest(self.managers[turn], hit)
            agreed = agreed + 1 if accepted == hit else 1
            hit = accepted
        return PrefixHit(hit, seen, limit)

    def restore(self, sequence: Sequence, hit: PrefixHit, *, beside_others: bool) -> PrefixHit | None:
        """The hit once the host tier has lengthened it, if it can. None while its blocks are on their way."""
        if not self.host:
            return hit
        longer = self.longest_prefix(sequence, self.host).length
        if longer <= hit.length or not self.can_admit(sequence, hit):
            return hit
        if sequence.resident_prefix is None:
            sequence.resident_prefix = hit.length
        if not self.host.restore(sequence, longer, beside_others=beside_others):
            return None
        return self.longest_prefix(sequence)

    def forget(self) -> None:
        if self.host:
            self.host.forget()
        for manager in self.managers:
            manager.pool.forget()

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        return all(manager.can_admit(sequence, hit.length) for manager in self.managers)

    def admit(self, sequence: Sequence, hit: PrefixHit, step: Step) -> None:
        sequence.num_computed_tokens = hit.length * self._block_size
        sequence.num_committed_blocks = hit.length
        sequence.steps_to_restore = math.inf
        sequence.reuse_points = (hit.length, hit.seen, (sequence.length - 1) // self._block_size)
        for manager in self.managers:
            manager.admit(sequence, hit.length, step)
        sequence.capacity = self._block_size * min(manager.num_blocks(sequence) for manager in self._paged)

    def allocate(self, sequence: Sequence, num_tokens: int, step: Step, headroom: int = 0) -> bool:
        """Raises a sequence's capacity towards `num_tokens`, and returns whether it got there.

        It leaves `headroom` blocks of each pool free.
        """
        if num_tokens <= sequence.capacity:
            return True
        num_blocks = -(-num_tokens // self._block_size)
        for manager in self._paged:
            num_blocks = min(num_blocks, manager.max_blocks(sequence, headroom))
        for manager in self._paged:
            manager.allocate(sequence, num_blocks, step)
        sequence.capacity = num_blocks * self._block_size
        return num_tokens <= sequence.capacity

    def row_end(self, sequence: Sequence, end: int) -> int:
        most = end = min(end, sequence.capacity)
        for manager in self.managers:
            end = manager.row_end(sequence, end)
        if sequence.whole_images:  # skip a state snapshot rather than split a picture
            end = max(end, min(sequence.least_row_end(sequence.num_computed_tokens), most))
        return end

    def draft_end(self, position: int, end: int) -> int:
        for manager in self.managers:
            end = manager.draft_end(position, end)
        return end

    def step_scheduled(self, step: Step, running: Mapping[int, Sequence]) -> None:
        for manager in self.managers:
            manager.step_scheduled(step, running)

    def commit(self, sequence: Sequence, num_blocks: int) -> None:
        """Caches a sequence's newly filled blocks, and frees those that its windows have left behind."""
        for manager in self._paged:
            manager.commit(sequence, num_blocks)
        sequence.num_committed_blocks = num_blocks

    def step_retired(self, step: Step, running: Mapping[int, Sequence]) -> None:
        for manager in self.managers:
            manager.step_retired(step, running)

    def free(self, sequence: Sequence) -> None:
        for manager in self.managers:
            manager.free(sequence)
        sequence.capacity = 0
