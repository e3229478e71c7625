"""Brings the ranks of one replica together. The first leads: it schedules, and sends each step to the others."""

import ipaddress
import socket
from dataclasses import dataclass, field

from engine.config.parallel import RankInfo
from engine.planner.plan import Plan
from engine.scheduler.step import Masks, Sampled, Step
from engine.utils.errors import EngineError
from engine.utils.process import Channel, listen, over_tcp
from engine.worker.channel import WorkerChannel
from engine.worker.distributed import collectives

_SECONDS_TO_MEET = 90


@dataclass
class ProcessGroup:
    followers: list[Channel] = field(default_factory=list)
    """The leader's channels, by rank from 1 on."""
    leader: Channel | None = None


def assemble(plan: Plan, rank_info: RankInfo, link: WorkerChannel) -> ProcessGroup:
    parallel = plan.parallel
    rank, ranks = parallel.stage * parallel.size + parallel.rank, parallel.stages * parallel.size
    if ranks == 1:
        return ProcessGroup()
    # One port for the store, and one for each follower's steps.
    listeners = [] if rank else [listen(rank_info.address) for _ in range(ranks)]
    ports = [listener.getsockname()[1] for listener in listeners]
    store = None if rank else collectives.host_store(listeners[0], ranks)
    host, ports = link.agree((rank_info.address, ports))[0]
    if ipaddress.ip_address(host).is_loopback:
        collectives.stay_on_loopback()

    process_group = ProcessGroup()
    with link.limited("meeting the other ranks", _SECONDS_TO_MEET):
        if rank:
            process_group.leader = Channel(over_tcp(socket.create_connection((host, ports[rank]))), Step | Masks)
            store = collectives.reach_store(host, ports[0], ranks)
        for listener in listeners[1:]:
            with listener:
                process_group.followers.append(Channel(over_tcp(listener.accept()[0]), Sampled))
        sizes = {"rank": rank, "tensor_size": parallel.size, "stages": parallel.stages}
        parallel.collectives = collectives.Collectives(plan.backend, store, **sizes)
    link.agree(None)
    with link.limited("the first all-reduce", _SECONDS_TO_MEET):
        counted = parallel.collectives.count_ranks(plan.placement.device)
    if counted != ranks:
        raise EngineError(f"An all-reduce of {ranks} ones gave {counted}. Try NCCL_P2P_DISABLE=1.")
    return process_group
