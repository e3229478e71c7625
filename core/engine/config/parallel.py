"""How ranks are numbered. Replicas vary slowest, then pipeline stages; so a tensor-parallel group is neighbours."""

import os

import msgspec

from engine.config.options import Options
from engine.utils.errors import EngineError


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One worker process's rank, and its place on its host."""

    rank: int = 0
    local_rank: int = 0
    local_ranks: int = 1
    """The number of ranks on its host."""
    address: str = "127.0.0.1"
    """The address at which the other ranks reach its host."""


def ranks_per_replica(options: Options) -> int:
    return options.tensor_parallel_size * options.pipeline_parallel_size


def count_ranks(options: Options) -> int:
    return ranks_per_replica(options) * options.data_parallel_size


def spreads_experts(options: Options) -> bool:
    """Whether the data-parallel replicas divide the experts between them. With pipeline stages each has them all."""
    return options.enable_expert_parallel and options.data_parallel_size > 1 and options.pipeline_parallel_size == 1


def ranks_in_step(options: Options) -> int:
    """The ranks that start and step together: one replica's, or with spread experts all."""
    return count_ranks(options) if spreads_experts(options) else ranks_per_replica(options)


def under_torchrun(options: Options) -> bool:
    # With one rank each, torchrun's processes are independent engines.
    return count_ranks(options) > 1 and "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def resolve_hosts(options: Options) -> Options:
    """The options with torchrun's settings, checked. Each of torchrun's processes counts as a host."""
    if under_torchrun(options):
        if options.nnodes > 1:
            raise EngineError("torchrun already says where the ranks are. Leave out --nnodes and --node-rank.")
        options = msgspec.structs.replace(
            options,
            nnodes=int(os.environ["WORLD_SIZE"]),
            node_rank=int(os.environ["RANK"]),
            master_addr=os.environ["MASTER_ADDR"],
            master_port=int(os.environ["MASTER_PORT"]),
        )
    group, sharing = options.tensor_parallel_size, options.decode_context_parallel_size
    if group % sharing:
        raise EngineError(
            f"--decode-context-parallel-size {sharing} must divide --tensor-parallel-size, which is {group}: it adds "
            f"no GPUs. Use --tensor-parallel-size {-(-group // sharing) * sharing}, or leave it out."
        )
    ranks, hosts = count_ranks(options), options.nnodes
    if ranks % hosts:
        raise EngineError(
            f"{ranks} ranks (tensor × pipeline × data parallel size) cannot be shared evenly by {hosts} hosts or "
            f"torchrun processes. Use a multiple of {hosts}, such as --pipeline-parallel-size {hosts}."
        )
    if options.node_rank >= hosts:
        raise EngineError(f"--node-rank counts from 0, so it must be below --nnodes, which is {hosts}.")
    return options


def local_ranks(options: Options, address: str) -> list[RankInfo]:
    own = count_ranks(options) // options.nnodes
    index, launchers = 0, 1
    if under_torchrun(options):
        index, launchers = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    return [
        RankInfo(
            rank=options.node_rank * own + i, local_rank=index * own + i, local_ranks=launchers * own, address=address
        )
        for i in range(own)
    ]
