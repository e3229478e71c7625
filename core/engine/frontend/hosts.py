"""Serving on several hosts. Host 0 runs the frontend, and the others run ranks that connect straight to it.

The hosts meet in a TCPStore at --master-addr and --master-port. Each other host writes its `Host` there, and then
follows host 0's numbered commands.
"""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from engine.config.options import Options
from engine.config.parallel import RankInfo, local_ranks, resolve_hosts, under_torchrun
from engine.config.vllm_flags import flag
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.utils.process import Channel, listen, over_tcp, spawn
from engine.worker.distributed.store import StoreAddress, serve_store
from engine.worker.messages import FromWorker

if TYPE_CHECKING:
    from torch.distributed import Store

_JOIN_SECONDS = 600
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2  # a blocking read of the store would not see a signal
_STOP_SECONDS = 2  # for the other hosts to read why they must stop, before the store closes
_ORPHAN_SECONDS = 30  # from the end of a host's ranks until it gives up on a command
_PER_HOST = ("model", "tokenizer", "download_dir", "node_rank", "master_addr", "master_port")


class Host(msgspec.Struct):
    options: Options
    ranks: list[RankInfo]


class Launch(msgspec.Struct, tag=True):
    """The command to start the ranks, in place of any earlier ones."""

    ports: dict[int, int]
    """By rank, the port on host 0 for its channel."""


class Stop(msgspec.Struct, tag=True):
    failure: str | None


def _store_address(options: Options) -> StoreAddress:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    return StoreAddress(options.master_addr, options.master_port, f"engine/{attempt}")


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


class OtherHosts:
    """Host 0's control of the other hosts."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._timeout = options.distributed_timeout_seconds or _JOIN_SECONDS
        self._commands = itertools.count()
        self.store_address = _store_address(options)
        # torchrun's agent may already run a store on the master port.
        has_store = under_torchrun(options) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        try:
            with listen(options.master_addr, 0 if has_store else options.master_port) as listener:
                self.address: str = listener.getsockname()[0]
                self._server = None if has_store else serve_store(listener)  # it runs while this reference lives
        except OSError as error:
            raise EngineError(
                f"Cannot listen on {options.master_addr}, port {options.master_port}: {error}. "
                "--master-addr must be an address of the host with --node-rank 0, and --master-port free."
            ) from None
        self._store = self.store_address.connect()
        log.info("Waiting for %d more hosts at %s", options.nnodes - 1, options.master_addr)

    def launch(self) -> list[tuple[Channel, Options, RankInfo]]:
        """Waits for the hosts, has them start their ranks, and returns a channel to each of those."""
        hosts = self._wait_for_hosts()
        ranks = [(host.options, rank_info) for host in hosts for rank_info in host.ranks]
        with contextlib.ExitStack() as stack:
            listeners = {rank_info.rank: stack.enter_context(listen(self.address)) for _, rank_info in ranks}
            self._send(Launch({rank: listener.getsockname()[1] for rank, listener in listeners.items()}))
            launched = []
            for options, rank_info in ranks:
                listeners[rank_info.rank].settimeout(self._timeout)
                try:
                    connection, _ = listeners[rank_info.rank].accept()
                except TimeoutError:
                    raise EngineError(f"Host {options.node_rank} did not start its ranks; see its log.") from None
                launched.append((Channel(over_tcp(connection), FromWorker), options, rank_info))
        return launched

    def _wait_for_hosts(self) -> list[Host]:
        store = self._store
        keys = {node_rank: f"host/{node_rank}" for node_rank in range(1, self._options.nnodes)}
        hosts: dict[int, Host] = {}

        def all_joined() -> bool:
            if store.check(["conflict"]):
                raise EngineError(store.get("conflict").decode())
            for node_rank, key in keys.items():
                if node_rank not in hosts and store.check([key]):
                    hosts[node_rank] = msgspec.json.decode(store.get(key), type=Host)
                    self._check_same_options(hosts[node_rank].options)
            return len(hosts) == len(keys)

        if not _wait_for(all_joined, self._timeout):
            missing = min(keys.keys() - hosts.keys())
            raise EngineError(
                f"No host with --node-rank {missing} came. Start it with the same --master-addr and --master-port."
            )
        return list(hosts.values())

    def _check_same_options(self, other: Options) -> None:
        for name in Options.__struct_fields__:
            theirs, ours = getattr(other, name), getattr(self._options, name)
            if name not in _PER_HOST and theirs != ours:
                raise EngineError(
                    f"Host {other.node_rank} has {flag(name)} {theirs}, and host 0 has {ours}. Give all the same."
                )

    def _send(self, command: Launch | Stop) -> None:
        self._store.set(f"command/{next(self._commands)}", msgspec.json.encode(command).decode())

    def stop(self, failure: str | None) -> None:
        store = self._store
        with contextlib.suppress(RuntimeError):  # torchrun's agent has gone, with its store
            self._send(Stop(failure))
            _wait_for(lambda: store.add("stopped", 0) >= store.add("joined", 0), _STOP_SECONDS)


def run_if_other_host(options: Options) -> Options:
    """On host 0, returns the options with torchrun's settings. Any other host runs its ranks here, and then exits."""
    options = resolve_hosts(options)
    if options.node_rank:
        _run_ranks(options)
        sys.exit()
    return options


def _run_ranks(options: Options) -> None:
    """Runs this host's ranks until host 0 stops. Raises EngineError if that was for a failure."""
    from torch.distributed import DistError

    ranks = local_ranks(options, _own_address(options))
    try:
        store = _store_address(options).connect()
        if store.add(f"claims/{options.node_rank}", 1) > 1:
            conflict = f"Two hosts have --node-rank {options.node_rank}. Give each its own."
            store.set("conflict", conflict)
            raise EngineError(conflict)
        store.add("joined", 1)
        store.set(f"host/{options.node_rank}", msgspec.json.encode(Host(options, ranks)).decode())
        stop = _follow_commands(store, options.master_addr, ranks)
    except (DistError, OSError):
        raise EngineError("The first host has gone; see its log.") from None
    with contextlib.suppress(DistError):
        store.add("stopped", 1)
    if stop.failure:
        raise EngineError(stop.failure)


def _follow_commands(store: "Store", master: str, ranks: list[RankInfo]) -> Stop:
    numbers = itertools.count()
    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as running:
        while isinstance(command := _next_command(store, f"command/{next(numbers)}", processes), Launch):
            running.close()
            processes = []
            log.info("Running ranks %d to %d for %s", ranks[0].rank, ranks[-1].rank, master)
            for rank_info in ranks:
                descriptor = over_tcp(socket.create_connection((master, command.ports[rank_info.rank])))
                processes.append(running.enter_context(spawn("engine.worker", descriptor)))
                running.callback(processes[-1].kill)
                os.close(descriptor)
    return command


def _next_command(store: "Store", key: str, processes: list[subprocess.Popen[bytes]]) -> Launch | Stop:
    while not store.check([key]):
        time.sleep(_POLL_SECONDS)
        # Ranks end when their channels close. torchrun's store may outlive host 0's frontend.
        ended = processes and all(process.poll() is not None for process in processes)
        if ended and not _wait_for(lambda: store.check([key]), _ORPHAN_SECONDS):
            raise EngineError("The first host has gone; see its log.")
    command: Launch | Stop = msgspec.json.decode(store.get(key), type=Launch | Stop)
    return command


def _own_address(options: Options) -> str:
    """Waits for host 0 to listen, and returns this host's address on the way there."""
    master = options.master_addr, options.master_port
    log.info("Connecting to the first host at %s, port %d", *master)
    deadline = time.monotonic() + (options.distributed_timeout_seconds or _JOIN_SECONDS)
    while True:
        try:
            with socket.create_connection(master, _CONNECT_SECONDS) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Cannot reach {master[0]}, port {master[1]}: {error}. Start --node-rank 0 there."
                ) from None
            time.sleep(_POLL_SECONDS)
