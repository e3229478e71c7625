"""Divides the memory that the weights leave between the cache groups."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from engine.config.options import Options
from engine.config.parallel import ranks_per_replica
from engine.planner.plan import Plan
from engine.scheduler.host_tier import HostSize
from engine.scheduler.managers.paged import window_blocks
from engine.spec.cache_group import FULL, STATE, CacheGroup
from engine.utils.console import log, size
from engine.utils.errors import EngineError
from engine.worker.host_cache import STAGING_BYTES

_CPU_CACHE_BYTES = 2 * 2**30
_ENOUGH_BLOCKS = 2**20  # a tiny model would otherwise fill a card with blocks that only burden the host
_PREFIX_SHARE = 0.1  # of the memory beyond what running requests' windows can use, for the windows of cached prefixes

Blocks = dict[CacheGroup, int]


class RankMemory(NamedTuple):
    """What one rank can hold."""

    room: int
    """The bytes that are left for paged caches."""
    block_bytes: Mapping[CacheGroup, int]
    """Its `Plan.block_bytes`."""
    vision_bytes: int = 0
    """The further room that it would have without a vision tower."""

    def bytes_of(self, blocks: Blocks) -> int:
        """What its share of these paged caches takes."""
        return sum(count * self.block_bytes.get(group, 0) for group, count in blocks.items() if group.paged)


class CacheSize(NamedTuple):
    """The size of the whole model's cache, which is the same on every rank."""

    blocks: Blocks
    """By cache group, in sorted order. At least one group is paged. The state group counts slots."""
    max_length: int
    """The longest request that fits."""


def size_cache(plan: Plan, options: Options, ranks: Sequence[RankMemory]) -> CacheSize:
    own = RankMemory(0, plan.block_bytes)
    blocks = divide(ranks, plan, options)
    cache = CacheSize(blocks, fit_max_length(blocks, plan, options))
    windows = "".join(
        f"; {group.describe()}: {count * plan.page_size} tokens" for group, count in blocks.items() if group.window
    )
    if not plan.is_encoder:
        log.info("KV cache: %d tokens in %s%s", count_tokens(blocks, plan), size(own.bytes_of(blocks)), windows)
    return cache


def tower_fits_cache(ranks: Sequence[RankMemory], plan: Plan, options: Options) -> bool:
    """Whether the KV cache beside a vision tower holds --max-model-len, or else half of the context without it."""

    def context(memories: Sequence[RankMemory]) -> int:
        try:
            return longest_request(divide(memories, plan, options), plan)
        except EngineError:
            return 0

    without = context(without_tower(ranks))
    return context(ranks) >= (without if options.max_model_len else without / 2)


def without_tower(ranks: Sequence[RankMemory]) -> list[RankMemory]:
    return [RankMemory(rank.room + rank.vision_bytes, rank.block_bytes) for rank in ranks]


def divide(ranks: Sequence[RankMemory], plan: Plan, options: Options) -> Blocks:
    """The blocks of each cache group, such that they fit on every rank. `plan` is that of any one rank."""
    if plan.is_encoder:  # its blocks hold nothing, and must never run out
        return {FULL: plan.max_num_seqs * -(-plan.max_length // plan.page_size)}
    groups = {group for rank in ranks for group in rank.block_bytes}
    paged = [group for group in groups if group.paged] or [FULL]  # a step always has a block table
    sizer = _Sizer(paged, ranks, plan, options)
    if options.num_gpu_blocks_override:
        blocks = dict.fromkeys(paged, options.num_gpu_blocks_override)
    else:
        blocks = sizer.divide()
    for rank in ranks:
        if rank.bytes_of(blocks) > rank.room:
            raise EngineError(
                f"A KV cache of {size(rank.bytes_of(blocks))} does not fit in {size(rank.room)}. Ask for less."
            )
    blocks = {group: min(count, sizer.max_blocks) for group, count in blocks.items()}
    if STATE in groups:
        blocks[STATE] = plan.max_num_seqs + plan.snapshots
    return dict(sorted(blocks.items()))


def divide_host(
    blocks: Blocks, ranks: Sequence[RankMemory], plan: Plan, options: Options
) -> dict[CacheGroup, HostSize]:
    """Divides --kv-offloading-size, which is for all of a replica's ranks, in the proportions of the device's pools."""
    if not plan.offloads:
        return {}
    pools = {group: count if group.paged else plan.snapshots for group, count in blocks.items()}
    replica = ranks[: ranks_per_replica(options)]
    by_rank = {group: [rank.block_bytes.get(group, 0) for rank in replica] for group in pools}
    on_device = sum(count * sum(by_rank[group]) for group, count in pools.items())
    sizes = {}
    for group, count in pools.items():
        slots = min(options.kv_offloading_bytes * count // max(on_device, 1), _ENOUGH_BLOCKS)
        step_blocks = 2 * STAGING_BYTES // max(*by_rank[group], 1)
        sizes[group] = HostSize(max(slots, 1), sum(by_rank[group]), max(step_blocks, 1))
    return sizes


def count_host_tokens(sizes: Mapping[CacheGroup, HostSize], plan: Plan) -> int:
    return count_tokens({group: each.slots for group, each in sizes.items()}, plan) if sizes else 0


def count_tokens(blocks: Blocks, plan: Plan) -> int:
    """The cache's size in tokens, which is that of its largest paged group."""
    # A strided group is rounded up to whole entries, so it counts only where there is no full one.
    paged = [group for group in blocks if group.paged and not (group.stride and FULL in blocks)]
    return max(blocks[group] * (group.stride or plan.page_size) for group in paged)


def longest_request(blocks: Blocks, plan: Plan) -> int:
    """The context that these blocks allow: the longest request must fit the cache alone, or it could never finish."""
    tokens = plan.max_length
    for group, count in blocks.items():
        holds_a_window = group.window and count >= _window_blocks(group, plan)
        if group.paged and not holds_a_window:
            tokens = min(tokens, count * (group.stride or plan.page_size))
    return tokens


def fit_max_length(blocks: Blocks, plan: Plan, options: Options) -> int:
    """`longest_request`, with a warning if it is less than the model's context, or an error if less than asked for."""
    tokens = longest_request(blocks, plan)
    if tokens == plan.max_length:
        return tokens
    if options.max_model_len:
        raise EngineError(
            f"The KV cache holds {tokens} tokens, fewer than --max-model-len {options.max_model_len}. Lower that, "
            "or enlarge the cache with --gpu-memory-utilization or --kv-cache-memory-bytes."
        )
    log.warning("The KV cache holds %d tokens, so that is the context, not the model's %d.", tokens, plan.max_length)
    return tokens


def _window_blocks(group: CacheGroup, plan: Plan) -> int:
    lookahead = 1 if plan.drafts else 0  # a drafter may read one token further back
    return window_blocks(group.window + lookahead + plan.unsplit_tokens, plan.page_size)


class _Sizer:
    """Divides one budget of bytes between the paged groups.

    First, every group gets room for one request of the longest length that fits. Then all grow to an equal number of
    tokens, except that a window group stops at what the running requests can use, plus a share for prefix hits.
    """

    def __init__(self, groups: list[CacheGroup], ranks: Sequence[RankMemory], plan: Plan, options: Options) -> None:
        self._groups = groups
        self._ranks = ranks
        self._plan = plan
        self._options = options
        self.max_blocks = (2**31 - 1) // plan.page_size  # slots are int32

    def divide(self) -> Blocks:
        limit = max(self._plan.max_num_seqs * self._blocks_for(self._plan.max_length), _ENOUGH_BLOCKS)
        if self._options.kv_cache_memory_bytes and any(self._bytes_of(dict.fromkeys(self._groups, 1))):
            limit = self.max_blocks
        blocks = self._grow(self._guarantee(), self._groups, limit)
        # Another pipeline stage's windows may have stopped the growth, and left room for the full group.
        return self._grow(blocks, [group for group in self._groups if not group.window], limit)

    def _grow(self, blocks: Blocks, groups: list[CacheGroup], limit: int) -> Blocks:
        """Grows these groups together, until a rank is full."""

        def grown(count: int) -> Blocks:
            return blocks | {group: max(blocks[group], self._share(group, count)) for group in groups}

        return grown(self._largest(grown, limit))

    def _guarantee(self) -> Blocks:
        """The blocks for one request of the plan's `max_length`, or of the longest that fits."""
        longest = self._blocks_for(self._plan.max_length)
        if self._fits(self._one_request(longest, 0)):
            return self._one_request(longest, 0)
        equal = self._largest(lambda count: dict.fromkeys(self._groups, count), longest)
        if not equal:
            raise self._no_room()
        # The context will take all the memory. Keep some for the window groups' prefill chunks, or they would be tiny.
        chunk = min(self._blocks_for(self._plan.token_budget), equal // 4)
        return self._one_request(self._largest(lambda count: self._one_request(count, chunk), longest), chunk)

    def _one_request(self, length: int, chunk: int) -> Blocks:
        """For a request of `length` blocks, which window groups prefill in chunks of `chunk` blocks."""
        windows = {group: _window_blocks(group, self._plan) + chunk for group in self._groups if group.window}
        return {
            group: min(length, windows[group]) if group.window else group.blocks_for(length, self._plan.page_size)
            for group in self._groups
        }

    def _share(self, group: CacheGroup, count: int) -> int:
        """What a group gets when a full group gets `count` blocks."""
        if not group.window:
            return group.blocks_for(count, self._plan.page_size)
        plan = self._plan
        # The scheduler has a step in flight for each stage, and at least two. It allocates for one more.
        steps = max(plan.parallel.stages, 2) + 1
        # A request needs its window, its tokens in flight, and the block that prefill chunks leave free for it.
        each = _window_blocks(group, plan) + self._blocks_for(2 * (1 + plan.drafts)) + 1
        each -= plan.unsplit_tokens // plan.page_size  # a picture is among the steps' tokens
        usable = plan.max_num_seqs * each + steps * self._blocks_for(plan.token_budget)
        if count <= usable:
            return count
        return usable + int((count - usable) * self._prefix_ratio())

    def _prefix_ratio(self) -> float:
        """The blocks that a window group gets for prefix hits, for each further block of the full group."""
        if not self._options.enable_prefix_caching:
            return 0
        full = sum(self._bytes_of({FULL: 1}))
        windows = sum(self._bytes_of({group: 1 for group in self._groups if group.window}))
        if not full or not windows:
            return 1
        return min(_PREFIX_SHARE / (1 - _PREFIX_SHARE) * full / windows, 1)

    def _largest(self, blocks_for: Callable[[int], Blocks], limit: int) -> int:
        """The largest count up to `limit` whose blocks fit, or 0."""
        return bisect_left(range(1, limit + 1), True, key=lambda count: not self._fits(blocks_for(count)))

    def _fits(self, blocks: Blocks) -> bool:
        return all(rank.bytes_of(blocks) <= self._budget(rank) for rank in self._ranks)

    def _budget(self, rank: RankMemory) -> int:
        if self._options.kv_cache_memory_bytes:
            return self._options.kv_cache_memory_bytes
        if self._plan.placement.device.type == "cpu":
            return min(rank.room, _CPU_CACHE_BYTES)
        return rank.room

    def _bytes_of(self, blocks: Blocks) -> list[int]:
        return [rank.bytes_of(blocks) for rank in self._ranks]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._plan.page_size)

    def _no_room(self) -> EngineError:
        if self._options.kv_cache_memory_bytes:
            needed = max(self._bytes_of(dict.fromkeys(self._groups, 1)))
            return EngineError(f"--kv-cache-memory-bytes must cover at least one block: {needed} bytes.")
        return EngineError(
            "No memory is left for the KV cache. Raise --gpu-memory-utilization, lower --max-num-batched-tokens or "
            "--max-num-seqs, or stop other programs on this GPU."
        )
