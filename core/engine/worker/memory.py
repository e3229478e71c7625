"""Checks that the weights fit, and measures the memory that they leave."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import astuple

from engine.config.options import Options
from engine.config.parallel import RankInfo, ranks_per_replica
from engine.planner.plan import Plan, parallel_for
from engine.spec.cache_group import CacheGroup
from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.worker import image_encoder
from engine.worker.buckets import graph_bytes, step_bytes
from engine.worker.cache_sizes import RankMemory
from engine.worker.host_cache import staging_bytes

_RESERVE_BYTES = 512 * 2**20  # for the libraries' own buffers and fragmentation
HOST_SHARE = 0.1  # of the memory that an APU shares with the host, which stays free for other programs
TOWER_TOO_LARGE = (
    "the vision tower leaves too little memory for the KV cache. To fit it, allow smaller pictures with "
    "--mm-processor-kwargs, lower --max-model-len, or raise --gpu-memory-utilization"
)
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def vision_bytes(plan: Plan) -> int:
    """What seeing images costs a rank: the tower's weights, its peak for the largest picture and the encoder cache."""
    return sum(layer.nbytes for layer in plan.tower_layers) + image_encoder.cache_bytes(plan) + _tower_peak(plan)


def _tower_peak(plan: Plan) -> int:
    return plan.vision.peak_bytes if plan.vision else 0


def tower_fits_weights(plan: Plan, options: Options) -> bool:
    """Whether there is room to load the vision tower too, and to warm up. It runs before loading."""
    room = _gpu_room(plan, options) if plan.placement.device.type == "cuda" else plan.placement.target.memory_bytes
    return plan.weight_bytes + image_encoder.cache_bytes(plan) + step_bytes(plan, plan.token_budget) <= room


def check_room(plan: Plan, options: Options) -> None:
    """Raises if the weights cannot fit. It runs before loading, so that the answer comes in seconds."""
    target = plan.placement.target
    if plan.weight_bytes > target.memory_bytes:
        raise EngineError(
            f"The weights take {size(plan.weight_bytes)}, and {target.name} has {size(target.memory_bytes)}. "
            f"Use --tensor-parallel-size {_ranks_needed(plan, options)}, or a smaller or quantized model."
        )
    if plan.placement.device.type == "cuda" and plan.weight_bytes > (room := _gpu_room(plan, options)):
        raise EngineError(
            f"The weights take {size(plan.weight_bytes)}, and only {size(max(room, 0))} of the GPU's memory is "
            "available. Raise --gpu-memory-utilization, stop other programs on this GPU, or use more GPUs."
        )


def check_host_room(plan: Plan, options: Options, rank_info: RankInfo) -> None:
    """Raises if what this host's ranks pin cannot fit: weights that stay on the host, and offloaded prefixes."""
    offloaded = options.kv_offloading_bytes // ranks_per_replica(options)
    if not (plan.host_bytes or offloaded):
        return
    first = rank_info.rank - rank_info.local_rank
    stages = [parallel_for(options, rank).stage for rank in range(first, first + rank_info.local_ranks)]
    holders = stages.count(plan.parallel.stage)
    total, available = host_memory()
    # Other replicas may have pinned theirs already, so only this one's must be available.
    for most_ranks, room in ((len(stages), total), (ranks_per_replica(options), available)):
        weights = plan.host_bytes * min(holders, most_ranks)
        if weights > room:
            raise EngineError(
                f"{size(weights)} of this model's weights stay in the host's memory, which has room "
                f"for {size(room)}. Free or add memory, run fewer replicas on this host, or use an FP8 checkpoint."
            )
        if (cache := offloaded * min(len(stages), most_ranks)) > room - weights:
            raise EngineError(
                f"--kv-offloading-size takes {size(cache)} of this host's memory, which has room for "
                f"{size(room - weights)}. Lower it."
            )


def host_memory() -> tuple[int, int]:
    """The host's total and available bytes, within a container's limit."""
    host = _read_meminfo(Path("/proc/meminfo").read_text())
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    total = min(host["MemTotal:"], int(limit)) if limit.isdigit() else host["MemTotal:"]
    return total, min(host["MemAvailable:"], total)


def _read_meminfo(meminfo: str) -> dict[str, int]:
    return {line.split()[0]: 1024 * int(line.split()[1]) for line in meminfo.splitlines()}


def _ranks_needed(plan: Plan, options: Options) -> int:
    room = 0.9 * options.gpu_memory_utilization * plan.placement.target.memory_bytes
    ranks = plan.parallel.size
    while plan.weight_bytes * plan.parallel.size > ranks * room:
        ranks *= 2
    return ranks


def allowed_bytes(total: int, options: Options) -> int:
    """How much of a GPU's memory may be used. An explicit cache size overrides --gpu-memory-utilization."""
    if options.num_gpu_blocks_override or options.kv_cache_memory_bytes:
        return total
    return int(total * options.gpu_memory_utilization)


def set_aside(plan: Plan) -> int:
    """The bytes that are kept free for kernel workspaces, offloading, graphs, the largest picture and a reserve."""
    workspace = max(plan.kernel(spec).workspace_bytes for spec in plan.operations)
    staging = 2 * staging_bytes(plan.block_bytes) if plan.offloads else 0
    return workspace + staging + graph_bytes(plan) + _tower_peak(plan) + _RESERVE_BYTES


def _gpu_room(plan: Plan, options: Options) -> int:
    free, total = torch.cuda.mem_get_info(plan.placement.device)
    if torch.cuda.get_device_properties(plan.placement.device).is_integrated:
        free = free_on_apu(free, total, Path("/proc/meminfo").read_text())
    share = allowed_bytes(total, options) // plan.placement.sharers
    return min(share - torch.cuda.memory_reserved(plan.placement.device), free) - set_aside(plan)


def free_on_apu(free: int, total: int, meminfo: str) -> int:
    """The bytes that an integrated GPU can take without starving the host, whose use its driver does not count."""
    host = _read_meminfo(meminfo)
    if total > host["MemTotal:"]:
        return free  # the firmware has set this memory apart for the GPU
    return min(free, host["MemAvailable:"] - int(HOST_SHARE * host["MemTotal:"]))


def measure_ranks(plan: Plan, options: Options, all_gather: Callable[[Any], list[Any]]) -> list[RankMemory]:
    """Every rank's room for caches. All ranks call it after the warm-up, while PyTorch holds a step's peak memory."""
    if plan.placement.device.type == "cuda":
        room = _gpu_room(plan, options)
    else:
        room = plan.placement.target.memory_bytes - sum(layer.nbytes for layer in plan.layers) - vision_bytes(plan)
    own_groups = [(astuple(group), each) for group, each in plan.block_bytes.items()]
    return [
        RankMemory(each_room, {CacheGroup(*fields): each for fields, each in groups}, vision)
        for each_room, groups, vision in all_gather((room, own_groups, vision_bytes(plan)))
    ]
