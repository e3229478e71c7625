"""Connects the ranks of one replica. Rank 0 is the leader: it schedules, and sends each step to its followers."""

import ipaddress
import socket
from dataclasses import dataclass, field

from torch.distributed import PrefixStore

from engine.config.parallel import RankInfo
from engine.planner.plan import Plan
from engine.scheduler.step import Masks, Sampled, Step
from engine.utils.errors import EngineError
from engine.utils.process import Channel, listen, over_tcp
from engine.worker.calls import AnyCall
from engine.worker.channel import WorkerChannel
from engine.worker.distributed import collectives

_RENDEZVOUS_SECONDS = 90


@dataclass
class ProcessGroup:
    """A rank's channels for steps. Tensors go through `plan.parallel.collectives`."""

    followers: list[Channel] = field(default_factory=list)
    """On the leader, by rank from 1 on."""
    leader: Channel | None = None
    """On a follower."""


def init_process_group(plan: Plan, rank_info: RankInfo, channel: WorkerChannel) -> ProcessGroup:
    """Opens the channels and the collectives, and checks those with an all-reduce."""
    parallel = plan.parallel
    rank = parallel.stage * parallel.size + parallel.rank
    world_size = parallel.stages * parallel.size
    group = ProcessGroup()
    if world_size == 1:
        return group
    listeners = [] if rank else [listen(rank_info.address) for _ in range(world_size - 1)]  # one for each follower
    ports = [listener.getsockname()[1] for listener in listeners]
    host, ports = channel.all_gather_object((rank_info.address, ports))[0]
    if ipaddress.ip_address(host).is_loopback:
        collectives.stay_on_loopback()

    with channel.time_limit("the rendezvous", channel.timeout or _RENDEZVOUS_SECONDS):
        if rank:
            connection = socket.create_connection((host, ports[rank - 1]))
            group.leader = Channel(over_tcp(connection), Step | Masks | AnyCall)
        for listener in listeners:
            with listener:
                group.followers.append(Channel(over_tcp(listener.accept()[0]), Sampled))
        store = PrefixStore("collectives", channel.store)
        sizes = {"rank": rank, "tensor_size": parallel.size, "stages": parallel.stages}
        parallel.collectives = collectives.Collectives(plan.backend, store, **sizes)
    channel.all_gather_object(None)  # a barrier, so that the next time limit starts together
    with channel.time_limit("the first all-reduce", channel.timeout or _RENDEZVOUS_SECONDS):
        counted = parallel.collectives.count_ranks(plan.placement.device)
    if counted != world_size:
        raise EngineError(f"An all-reduce of {world_size} ones gave {counted}. Try NCCL_P2P_DISABLE=1.")
    return group
