"""The scheduler's statistics, for logs and metrics."""

from collections.abc import Sequence

import msgspec


class Stats(msgspec.Struct, array_like=True, gc=False):
    """A scheduler's load, and from `prompt_tokens` on its totals since the start."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    """The blocks that requests hold. With several cache groups, `used_blocks / blocks` is the fullest one's share."""
    blocks: int = 0
    block_size: int = 0
    prompt_tokens: int = 0
    """A prompt is counted, cached or not, when its first token is generated."""
    generated_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    """The tokens that were looked up in the prefix cache. A preempted request is not counted again."""
    prefix_hits: int = 0
    drafts: int = 0
    """The number of times that a request had draft tokens verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    encoded_images: int = 0
    """The pictures that went through the vision tower. One that a cache had is not counted."""
    offloaded_bytes: int = 0
    """Copied to the host tier, by all ranks together."""
    restored_bytes: int = 0
    """Copied back."""
    host_hits: int = 0
    """The tokens of `prefix_hits` that would have been misses without the host tier."""

    @property
    def cache_usage(self) -> float:
        """The share of the KV cache that requests hold, from 0 to 1."""
        return self.used_blocks / max(self.blocks, 1)


def add_up(replicas: Sequence[Stats]) -> Stats:
    """The statistics of all data-parallel replicas together."""
    total = Stats(*map(sum, zip(*map(msgspec.structs.astuple, replicas), strict=True)))
    total.block_size = replicas[0].block_size
    return total
