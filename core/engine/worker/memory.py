"""How many pages the KV cache gets, and the context that those allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from engine.config.options import Options
from engine.planner.plan import Plan
from engine.spec.cache_group import FULL, STATE, CacheGroup
from engine.utils.console import log, size
from engine.utils.errors import EngineError

_CPU_BYTES = 2 * 2**30
_RESERVE_BYTES = 512 * 2**20  # for graphs, the libraries' own buffers and fragmentation
_ENOUGH_PAGES = 2**20  # a tiny model would otherwise fill a card with pages that only burden the host
_LESS_MEMORY = "lower --max-num-batched-tokens or --max-num-seqs, or stop other programs on this GPU"


class CacheSize(NamedTuple):
    """The size of the whole model's cache, which is the same on every rank."""

    blocks: dict[CacheGroup, int]
    """By cache group, in sorted order. At least one group is paged. The state group counts slots."""
    max_length: int
    """The longest request that fits."""


def size_cache(plan: Plan, options: Options, agree: Callable[[Any], list[Any]]) -> CacheSize:
    """Sizes the cache. Call it on every rank after the warm-up, while PyTorch still holds a step's peak memory.

    `agree` is an all-gather of plain data over the ranks.
    """
    page_bytes = plan.block_bytes.get(FULL, 1)
    counts, stateful = zip(*agree((count_pages(plan, options, page_bytes), STATE in plan.block_bytes)), strict=True)
    blocks = {FULL: min(counts)}
    if any(stateful):
        blocks[STATE] = plan.max_num_seqs + plan.snapshots
    max_length = fit_context(plan, options, blocks[FULL])
    log.info("KV cache: %d tokens in %s", blocks[FULL] * plan.page_size, size(blocks[FULL] * page_bytes))
    return CacheSize(blocks, max_length)


def check_room(plan: Plan, options: Options) -> None:
    """Before loading, so that the answer comes in seconds."""
    target = plan.placement.target
    if plan.weight_bytes > target.memory_bytes:
        raise EngineError(
            f"The weights take {size(plan.weight_bytes)}, and {target.name} has {size(target.memory_bytes)}. "
            f"Use --tensor-parallel-size {_ranks_needed(plan, options)}, or a smaller or quantized model."
        )
    if plan.placement.device.type == "cuda" and plan.weight_bytes > (room := _room(plan, options)):
        raise EngineError(
            f"The weights take {size(plan.weight_bytes)}, and only {size(max(room, 0))} of the GPU's memory is "
            "available. Raise --gpu-memory-utilization, stop other programs on this GPU, or use more GPUs."
        )


def _ranks_needed(plan: Plan, options: Options) -> int:
    ranks, room = plan.parallel.size, 0.9 * options.gpu_memory_utilization * plan.placement.target.memory_bytes
    while plan.weight_bytes * plan.parallel.size > ranks * room:
        ranks *= 2
    return ranks


def count_pages(plan: Plan, options: Options, page_bytes: int) -> int:
    """Call it after the warm-up, while PyTorch still holds a step's peak memory."""
    on_gpu = plan.placement.device.type == "cuda"
    room = _room(plan, options) if on_gpu else plan.placement.target.memory_bytes - plan.weight_bytes
    return pages_in(room, plan, options, page_bytes)


def pages_in(room: int, plan: Plan, options: Options, page_bytes: int) -> int:
    if options.num_gpu_blocks_override or options.kv_cache_memory_bytes:
        pages = options.num_gpu_blocks_override or (options.kv_cache_memory_bytes or 0) // page_bytes
        if pages * page_bytes > room:
            raise EngineError(f"A KV cache of {size(pages * page_bytes)} does not fit in {size(room)}. Ask for less.")
        if not pages:
            raise EngineError(f"--kv-cache-memory-bytes must cover at least one page: {page_bytes} bytes.")
    else:
        useful = max(plan.max_num_seqs * -(-plan.max_length // plan.page_size), _ENOUGH_PAGES)
        pages = min((_CPU_BYTES if plan.placement.device.type == "cpu" else room) // page_bytes, useful)
        if pages < 1:
            raise EngineError(f"No memory is left for the KV cache. Raise --gpu-memory-utilization, {_LESS_MEMORY}.")
    return min(pages, (2**31 - 1) // plan.page_size)  # slots are int32


def allowed_bytes(total: int, options: Options) -> int:
    sized = options.num_gpu_blocks_override or options.kv_cache_memory_bytes
    return total if sized else int(total * options.gpu_memory_utilization)


def set_aside(plan: Plan) -> int:
    return max(plan.kernel(spec).workspace_bytes for spec in plan.operations) + _RESERVE_BYTES


def _room(plan: Plan, options: Options) -> int:
    free, total = torch.cuda.mem_get_info(plan.placement.device)
    share = allowed_bytes(total, options) // plan.placement.sharers
    return min(share - torch.cuda.memory_reserved(plan.placement.device), free) - set_aside(plan)


def fit_context(plan: Plan, options: Options, pages: int) -> int:
    """The longest request must fit the cache alone, or it could never finish."""
    tokens = pages * plan.page_size
    if tokens >= plan.max_length:
        return plan.max_length
    if options.max_model_len:
        raise EngineError(
            f"The KV cache holds {tokens} tokens, fewer than --max-model-len {options.max_model_len}. Lower that, "
            "or enlarge the cache with --gpu-memory-utilization or --kv-cache-memory-bytes."
        )
    log.warning("The KV cache holds %d tokens, so that is the context, not the model's %d.", tokens, plan.max_length)
    return tokens
