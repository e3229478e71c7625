"""Connects the ranks. A replica's first is its leader: it schedules, and sends each step to its followers."""

import ipaddress
import socket
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import PrefixStore

from engine.config.parallel import RankInfo
from engine.planner.plan import Plan
from engine.scheduler.step import Masks, Sampled, Step
from engine.utils.errors import EngineError
from engine.utils.process import Channel, listen, over_tcp
from engine.worker.calls import AnyCall
from engine.worker.channel import WorkerChannel
from engine.worker.distributed import collectives
from engine.worker.distributed.lockstep import Proposal

_RENDEZVOUS_SECONDS = 90


@dataclass
class ProcessGroup:
    """A rank's channels for steps. Tensors go through `plan.parallel.collectives`."""

    followers: list[Channel] = field(default_factory=list)
    """On the leader, by rank from 1 on."""
    leader: Channel | None = None
    """On a follower."""
    peers: list[Channel] = field(default_factory=list)
    """On a leader whose replica shares experts with others: their leaders."""


def init_process_group(plan: Plan, rank_info: RankInfo, channel: WorkerChannel) -> ProcessGroup:
    """Opens the channels and the collectives, and checks those with an all-reduce."""
    parallel = plan.parallel
    replica_size = parallel.stages * parallel.size
    world_size = replica_size * parallel.replicas.size
    rank = rank_info.rank % world_size
    leader = rank // replica_size * replica_size
    group = ProcessGroup()
    if world_size == 1:
        return group
    leaders = range(0, world_size, replica_size) if rank == leader and plan.spread_layers else range(0)
    followers = range(rank + 1, rank + replica_size) if rank == leader else range(0)
    # One for each rank that connects: the followers, and the leaders of later replicas.
    listeners = {other: listen(rank_info.address) for other in (*followers, *leaders) if other > rank}
    ports = {other: listener.getsockname()[1] for other, listener in listeners.items()}
    addresses = channel.all_gather_object((rank_info.address, ports))
    if ipaddress.ip_address(addresses[0][0]).is_loopback:
        collectives.stay_on_loopback()

    def connect(other: int, incoming: Any) -> Channel:
        if other in listeners:
            with listeners[other] as listener:
                return Channel(over_tcp(listener.accept()[0]), incoming)
        host, their_ports = addresses[other]
        return Channel(over_tcp(socket.create_connection((host, their_ports[rank]))), incoming)

    with channel.time_limit("the rendezvous", channel.timeout or _RENDEZVOUS_SECONDS):
        if rank != leader:
            group.leader = connect(leader, Step | Masks | AnyCall)
        group.peers = [connect(other, Proposal) for other in leaders if other != rank]
        group.followers = [connect(other, Sampled) for other in followers]
        store = PrefixStore("collectives", channel.store)
        sizes = {"tensor_size": parallel.size, "stages": parallel.stages, "replicas": parallel.replicas.size}
        parallel.collectives = own = collectives.Collectives(plan.backend, store, rank=rank, **sizes)
        if plan.spread_layers:
            parallel.replicas.group = own.across_replicas()
        if parallel.dcp.size > 1:
            parallel.dcp.group = own.sharing_context(parallel.dcp.size)
    channel.all_gather_object(None)  # a barrier, so that the next time limit starts together
    with channel.time_limit("the first all-reduce", channel.timeout or _RENDEZVOUS_SECONDS):
        counted = own.count_ranks(plan.placement.device)
    if counted != world_size:
        raise EngineError(f"An all-reduce of {world_size} ones gave {counted}. Try NCCL_P2P_DISABLE=1.")
    return group
