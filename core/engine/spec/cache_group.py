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

    @property
    def paged(self) -> bool:
        return self.kind != "state"

    def describe(self) -> str:
        return f"window of {self.window}" if self.window else self.kind


FULL = CacheGroup("full")
STATE = CacheGroup("state")
