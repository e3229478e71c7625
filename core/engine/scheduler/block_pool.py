"""A pool of cache blocks, and the prefix cache that lets requests share them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator

from engine.scheduler.image import images_between
from engine.scheduler.sequence import Sequence


def salt_key(salt: str) -> bytes:
    """The hash that precedes a request's first block. It is personalized, so that no salt can pass for a block."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


class BlockHasher:
    """Names each full block by all tokens and pictures up to its end. A collision would leak, so the hash is strong."""

    def __init__(self, block_size: int, lookahead: int) -> None:
        self.block_size = block_size
        self.lookahead = lookahead
        """The number of tokens after a block on which a drafter's cache entries in it depend."""

    def content_of(self, sequence: Sequence, index: int) -> bytes:
        """What a block adds to the hash of the one before it: its tokens, and the pictures that begin in it."""
        start = index * self.block_size
        end = start + self.block_size
        content = array("i", sequence.tokens[start : end + self.lookahead]).tobytes()
        if sequence.request.images:
            for each in images_between(sequence.request.images, start, end):
                if each.start >= start:
                    content += each.start.to_bytes(8) + each.image.key
        return content

    def hash_of(self, sequence: Sequence, index: int) -> bytes:
        """A block's hash. It is made lazily, so that a prompt that misses the cache is hashed while the device runs."""
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            previous = hashes[-1] if hashes else sequence.request.salt
            hashes.append(hashlib.blake2b(previous + self.content_of(sequence, len(hashes)), digest_size=16).digest())
        return hashes[index]


class BlockPool:
    """Reference-counted block ids. A free block keeps its contents and its hash until it is allocated again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        # The free blocks, in the order in which they are allocated. The two dicts are least recently used first.
        self._uncached = list(reversed(range(size)))
        self._low_priority: OrderedDict[int, None] = OrderedDict()
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.before_eviction: Callable[[], None] | None = None
        """Called just before the first block of `next_evicted` is evicted."""

    @property
    def num_free(self) -> int:
        return len(self._uncached) + len(self._low_priority) + len(self._cached)

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def count_free(self, blocks: list[int]) -> int:
        return sum(not self._ref_counts[block] for block in blocks)

    def share(self, blocks: list[int]) -> None:
        """Adds a reference to blocks that `lookup` found."""
        for block in blocks:
            self._low_priority.pop(block, None)
            self._cached.pop(block, None)
            self._ref_counts[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Takes `count` blocks, which must be no more than `num_free`."""
        blocks = [self._uncached.pop() if self._uncached else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def next_evicted(self) -> Iterator[tuple[int, bytes]]:
        """The free cached blocks that were not demoted, with their hashes, least recently used first."""
        return ((block, self._hash_of[block]) for block in self._cached)

    def _evict(self) -> int:
        if self.before_eviction and not self._low_priority:
            self.before_eviction()
        block, _ = (self._low_priority or self._cached).popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def cache(self, block: int, block_hash: bytes) -> None:
        """Enters a block into the prefix cache, unless another block has the same contents."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def forget(self) -> None:
        """Empties the prefix cache. Blocks that are in use stay so."""
        self._uncached += [*self._cached, *self._low_priority]
        for held in (self._cached, self._low_priority, self._block_of, self._hash_of):
            held.clear()

    def demote(self, block: int | None) -> None:
        """Makes a free cached block one of the first to be evicted. Any other block is left as it is."""
        if block is not None and block in self._cached:
            del self._cached[block]
            self._low_priority[block] = None

    def free(self, blocks: list[int]) -> None:
        """Drops a reference to each block. They are evicted last first: a text's end is useless without its start."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._uncached.append(block)
