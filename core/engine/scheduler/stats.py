"""What a scheduler tells about its load and its work so far."""

from collections.abc import Sequence

import msgspec


class Stats(msgspec.Struct, array_like=True, gc=False):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    """Held by requests. Those that only the prefix cache keeps are free."""
    blocks: int = 0
    block_size: int = 0
    prompt_tokens: int = 0
    """This and the rest are totals since the start. A prompt counts, cached or not, with its first new token."""
    generated_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    """In tokens, like the hits. A preempted request does not count again."""
    prefix_hits: int = 0
    drafts: int = 0
    """Times that a request had drafts verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def cache_usage(self) -> float:
        """From 0 to 1."""
        return self.used_blocks / max(self.blocks, 1)


def add_up(replicas: Sequence[Stats]) -> Stats:
    total = Stats(*map(sum, zip(*map(msgspec.structs.astuple, replicas), strict=True)))
    total.block_size = replicas[0].block_size
    return total
