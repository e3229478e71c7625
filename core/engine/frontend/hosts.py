"""Several hosts. The first has the front. Each of the others starts its ranks and connects them straight to it."""

import contextlib
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import msgspec

from engine.config.options import Options
from engine.config.parallel import RankInfo, local_ranks, settle_hosts, under_torchrun
from engine.config.vllm_flags import flag
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.utils.process import Channel, listen, over_tcp, spawn

_SECONDS_TO_JOIN, _SECONDS_TO_GREET = 600, 10
_PER_HOST = ("model", "tokenizer", "download_dir", "node_rank", "master_addr", "master_port")


class Hello(msgspec.Struct, tag=True):
    options: Options
    rank_info: RankInfo | None
    """Set on a connection that a rank will take over."""


class Launch(msgspec.Struct, tag=True):
    """Start your ranks, in place of any earlier ones."""


class Stop(msgspec.Struct, tag=True):
    failure: str | None


def _through_torchrun(options: Options) -> Any:
    """The store of torchrun's agent, if that occupies the master port."""
    if not under_torchrun(options) or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import PrefixStore, TCPStore

    store = TCPStore(options.master_addr, options.master_port, timeout=timedelta(seconds=_SECONDS_TO_JOIN))
    return PrefixStore(f"engine/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


class OtherHosts:
    """As the first host sees them."""

    def __init__(self, options: Options) -> None:
        self._options, self._hosts = options, dict[int, Channel]()
        store = _through_torchrun(options)
        try:
            self._listener = listen(options.master_addr, 0 if store else options.master_port)
        except OSError as error:
            raise EngineError(
                f"Cannot listen on {options.master_addr}, port {options.master_port}: {error}. "
                "--master-addr must be an address of the host with --node-rank 0, and --master-port free."
            ) from None
        self.address, port = self._listener.getsockname()[:2]
        if store:
            store.set("port", str(port))

    def launch(self, ranks: int) -> list[tuple[Channel, Options, RankInfo]]:
        """Waits for the hosts, and returns a connection to each of their ranks."""
        if not self._hosts:
            log.info("Waiting for %d more hosts at %s", self._options.nnodes - 1, self._options.master_addr)
        while len(self._hosts) < self._options.nnodes - 1:
            channel, hello = self._accept()
            if self._hosts.setdefault(hello.options.node_rank, channel) is not channel:
                raise EngineError(f"Two hosts have --node-rank {hello.options.node_rank}. Give each its own.")
            for name in set(Options.__struct_fields__) - set(_PER_HOST):
                if (theirs := getattr(hello.options, name)) != (ours := getattr(self._options, name)):
                    odd = f"Host {hello.options.node_rank} has {flag(name)} {theirs}"
                    raise EngineError(f"{odd}, and host 0 has {ours}. Give all the same.")
        with contextlib.suppress(OSError):  # a host that has gone is reported as missing
            Channel.send_to_all(list(self._hosts.values()), Launch())
        accepted = [self._accept() for _ in range(ranks)]
        return [(channel, hello.options, hello.rank_info) for channel, hello in accepted if hello.rank_info]

    def _accept(self) -> tuple[Channel, Hello]:
        self._listener.settimeout(self._options.distributed_timeout_seconds or _SECONDS_TO_JOIN)
        while True:
            try:
                channel = Channel(over_tcp(self._listener.accept()[0]), Hello)
            except TimeoutError:
                missing = sorted(set(range(1, self._options.nnodes)) - self._hosts.keys())
                who = f"No host with --node-rank {missing[0]} came" if missing else "A host did not start its ranks"
                raise EngineError(f"{who}. Start it with the same --master-addr and --master-port.") from None
            # Whatever else connects, such as a health probe, must not end the start-up.
            with contextlib.suppress(EOFError, msgspec.DecodeError):
                return channel, channel.receive_within(_SECONDS_TO_GREET)

    def stop(self, failure: str | None) -> None:
        self._listener.close()
        for channel in self._hosts.values():
            with contextlib.suppress(OSError):
                channel.send(Stop(failure))


def stay_if_first_host(options: Options) -> Options:
    """Only the first host takes requests. Any other runs its ranks in this call, and then ends the program."""
    options = settle_hosts(options)
    if options.node_rank:
        _run_as_other_host(options)
        sys.exit()
    return options


def _run_as_other_host(options: Options) -> None:
    """Returns when the first host stops, and raises EngineError if that was for a failure."""
    store = _through_torchrun(options)
    master = options.master_addr, int(store.get("port")) if store else options.master_port
    connection = _reach(master, options.distributed_timeout_seconds or _SECONDS_TO_JOIN)
    rank_infos, control = (
        local_ranks(options, connection.getsockname()[0]),
        Channel(over_tcp(connection), Launch | Stop),
    )
    with contextlib.ExitStack() as ranks:
        try:
            control.send(Hello(options, None))
            while isinstance(order := control.receive(), Launch):
                ranks.close()
                log.info("Running ranks %d to %d for %s", rank_infos[0].rank, rank_infos[-1].rank, options.master_addr)
                for rank_info in rank_infos:
                    channel = Channel(over_tcp(socket.create_connection(master)), Hello)
                    channel.send(Hello(options, rank_info))
                    process = ranks.enter_context(spawn("engine.worker", channel.connection.fileno()))
                    ranks.callback(process.kill)
                    channel.connection.close()
        except (EOFError, OSError):
            raise EngineError("The first host has gone; see its log.") from None
    if order.failure:
        raise EngineError(order.failure)


def _reach(master: tuple[str, int], patience: float) -> socket.socket:
    log.info("Connecting to the first host at %s, port %d", *master)
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_connection(master, _SECONDS_TO_GREET)
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Cannot reach {master[0]}, port {master[1]}: {error}. Start --node-rank 0 there."
                ) from None
            time.sleep(0.2)
