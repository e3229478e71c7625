"""The host tier of the prefix cache: blocks and saved states go there when they are evicted, and come back on a hit.

They come back as free cached blocks while their request waits, so admission then finds an ordinary prefix hit.
"""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from engine.scheduler.block_pool import BlockHasher, BlockPool
from engine.scheduler.managers.base import CacheManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.stats import Stats
from engine.scheduler.step import Step, Transfer

_STORED_AT_ONCE = 32  # blocks; each batch costs a launch for every layer


class HostSize(NamedTuple):
    """One cache group's part of the host tier."""

    slots: int
    block_bytes: int
    """The size of one block, summed over all ranks."""
    step_blocks: int
    """How many blocks can be copied back to the device while one step runs."""


class _Group(NamedTuple):
    number: int
    """As in `Transfer`."""
    manager: CacheManager
    host: BlockPool
    size: HostSize


class _Missing(NamedTuple):
    """What a hit needs of one group."""

    group: _Group
    resident: list[int]
    """The blocks that the device has."""
    hashes: list[bytes]
    """Of those that it lacks."""


class HostTier:
    """Slots in host memory for each cache group. They have the blocks' hashes, so a salt keeps them apart too."""

    def __init__(self, sizes: Mapping[int, tuple[CacheManager, HostSize]], hasher: BlockHasher, totals: Stats) -> None:
        self._hasher = hasher
        self._totals = totals
        self._groups = {
            manager: _Group(index, manager, BlockPool(size.slots), size) for index, (manager, size) in sizes.items()
        }
        for group in self._groups.values():
            group.manager.pool.before_eviction = partial(self._store, group)
        self._transfers: list[Transfer] = []
        self._prefetches: list[Transfer] = []
        self._arriving: list[tuple[_Group, Transfer, list[bytes]]] = []
        """The prefetches of the step before. Their blocks and slots are held."""

    def has(self, manager: CacheManager, block_hash: bytes) -> bool:
        return self._groups[manager].host.lookup(block_hash) is not None

    def forget(self) -> None:
        self.begin_step()
        for group in self._groups.values():
            group.host.forget()

    def begin_step(self) -> None:
        while self._arriving:
            self._arrive(*self._arriving.pop())

    def step_scheduled(self, step: Step) -> None:
        step.transfers, self._transfers = self._transfers, []
        step.prefetches, self._prefetches = self._prefetches, []

    def _store(self, group: _Group) -> None:
        """Copies the block that is about to be evicted, and those that are next, so that most evictions copy none."""
        pool, host = group.manager.pool, group.host
        _, first_hash = next(pool.next_evicted())
        if (slot := host.lookup(first_hash)) is not None:
            host.share([slot])  # only to mark it as recently used
            host.free([slot])
            return
        if not (self._transfers and self._transfers[-1].to_host and self._transfers[-1].group == group.number):
            self._transfers.append(Transfer(True, group.number, [], []))
        count = min(_STORED_AT_ONCE, -(-host.num_free // 8))
        for block, block_hash in islice(pool.next_evicted(), count):
            if host.lookup(block_hash) is None:
                (slot,) = host.allocate(1)
                host.cache(slot, block_hash)
                host.free([slot])
                self._transfers[-1].blocks.append(group.manager.first_block + block)
                self._transfers[-1].slots.append(slot)
                self._totals.offloaded_bytes += group.size.block_bytes

    def restore(self, sequence: Sequence, hit: int, *, beside_others: bool) -> bool:
        """Brings back what a hit lacks on the device, if there is room. Returns False if the sequence must wait.

        `beside_others`: the step has other rows. It then takes only a step's worth, so as not to hold them up.
        """
        wanted = [self._missing(group, sequence, hit) for group in self._groups.values()]
        for group, resident, hashes in wanted:
            if len(hashes) + group.manager.pool.count_free(resident) > group.manager.pool.num_free:
                return True
        steps = sum(len(each.hashes) / each.group.size.step_blocks for each in wanted)
        # Without progress since the last step, other requests are evicting the prefetched blocks: load all at once.
        waits = beside_others and 1 < steps < sequence.steps_to_restore
        sequence.steps_to_restore = steps
        share = 1.0  # of a step's worth
        for group, resident, hashes in wanted:
            if waits:
                hashes = hashes[: max(round(share * group.size.step_blocks), 0)]
                share -= len(hashes) / group.size.step_blocks
            if hashes:
                self._load(group, resident, hashes, is_prefetch=waits)
        return not waits

    def _missing(self, group: _Group, sequence: Sequence, hit: int) -> _Missing:
        missing = _Missing(group, [], [])
        for index in group.manager.blocks_read(hit):
            block_hash = self._hasher.hash_of(sequence, index)
            if (block := group.manager.pool.lookup(block_hash)) is None:
                missing.hashes.append(block_hash)
            else:
                missing.resident.append(block)
        return missing

    def _load(self, group: _Group, resident: list[int], hashes: list[bytes], *, is_prefetch: bool) -> None:
        pool, first = group.manager.pool, group.manager.first_block
        slots = [slot for slot in map(group.host.lookup, hashes) if slot is not None]
        # Making room must evict neither the hit's blocks from the device, nor its slots from the host.
        group.host.share(slots)
        pool.share(resident)
        transfer = Transfer(False, group.number, [first + block for block in pool.allocate(len(slots))], slots)
        pool.free(resident)
        self._totals.restored_bytes += len(slots) * group.size.block_bytes
        if is_prefetch:
            self._prefetches.append(transfer)
            self._arriving.append((group, transfer, hashes))
        else:
            self._transfers.append(transfer)
            self._arrive(group, transfer, hashes)

    def _arrive(self, group: _Group, transfer: Transfer, hashes: list[bytes]) -> None:
        blocks = [block - group.manager.first_block for block in transfer.blocks]
        for block, block_hash in zip(blocks, hashes, strict=True):
            group.manager.pool.cache(block, block_hash)
        group.manager.pool.free(blocks)
        group.host.free(transfer.slots)
