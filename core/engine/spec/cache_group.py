"""Cache groups: the policies by which layers keep what they know of a request. This module imports no torch."""

from typing import Literal

import msgspec


class CacheGroup(msgspec.Struct, frozen=True, order=True):
    """The layers that share a caching policy, and so a block table and a cache manager.

    A `full` group keeps every token. A `window` group keeps the last `window` tokens, and frees the blocks behind
    them. A `state` group keeps one recurrent state of fixed size for each request, and has no blocks.
    """

    kind: Literal["full", "window", "state"]
    window: int = 0
    stride: int = 0
    """For a `full` group with one entry for every so many tokens, which must be more than the block size.

    An entry belongs to its last token. Only that token's column of the block table has a block, of one entry.
    """

    @property
    def paged(self) -> bool:
        return self.kind != "state"

    def blocks_for(self, columns: int, block_size: int) -> int:
        """The size of a pool that can fill so many columns of a block table."""
        return -(-columns * block_size // self.stride) if self.stride else columns

    def describe(self) -> str:
        if self.stride:
            return f"one entry in {self.stride}"
        return f"window of {self.window}" if self.window else self.kind


FULL = CacheGroup("full")
STATE = CacheGroup("state")
