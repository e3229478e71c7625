"""The front's end of the worker processes."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from engine.config.options import Options
from engine.config.parallel import count_ranks, local_ranks, ranks_per_replica
from engine.frontend.hosts import OtherHosts
from engine.frontend.routing import Router
from engine.frontend.supervisor import Supervisor
from engine.scheduler.request import Request, Update
from engine.scheduler.stats import Stats
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.utils.process import Channel, Child
from engine.worker.messages import Abort, Capturing, FromWorker, Offer, Offers, Ready, Start, Submit, ToWorker, Updates
from engine.worker.structured.vocabulary import Vocabulary

# Of silence. A compiler or a cold disk can hold the interpreter lock for long, and so hold up a rank's pulse.
_SECONDS_WHILE_STARTING, _SECONDS_WHILE_SERVING = 180, 20


def _end(channels: list[Channel]) -> None:
    for channel in channels:
        if isinstance(channel, Child):
            channel.process.kill()
    while channels:
        channels.pop().close()


class EngineClient:
    """Starts the ranks at once; `wait_until_ready` can come later."""

    def __init__(self, options: Options) -> None:
        self._options, self._size = options, ranks_per_replica(options)
        self._router = Router(options.data_parallel_size, by_prefix=options.enable_prefix_caching)
        # If sending blocked the caller, it and a rank that is sending too could wait for each other.
        self._senders = [ThreadPoolExecutor(1) for _ in range(options.data_parallel_size)]
        self._channels: list[Channel] = []
        self.stats: dict[int, Stats] = {}
        """By replica, as of the last `receive`."""
        self._failure: str | None = None
        self._hosts = OtherHosts(options) if options.nnodes > 1 else None
        weakref.finalize(self, _end, self._channels)
        self._dismiss_hosts = weakref.finalize(self, self._hosts.stop, None) if self._hosts else None
        with self._fatal():
            self._launch(enforce_eager=options.enforce_eager)

    def _launch(self, *, enforce_eager: bool) -> None:
        _end(self._channels)
        options, hosts = self._options, self._hosts
        rank_infos = local_ranks(options, hosts.address if hosts else "127.0.0.1")
        ranks = hosts.launch(count_ranks(options) - len(rank_infos)) if hosts else []
        ranks += [(Child("engine.worker", FromWorker), options, rank_info) for rank_info in rank_infos]
        for channel, own, rank_info in sorted(ranks, key=lambda rank: rank[2].rank):
            channel.expect(FromWorker)
            self._channels.append(channel)
            self._send(rank_info.rank, Start(msgspec.structs.replace(own, enforce_eager=enforce_eager), rank_info))
        self._supervisor = Supervisor(
            self._channels, self._size, options.distributed_timeout_seconds or _SECONDS_WHILE_STARTING
        )

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        if self._failure:
            raise EngineError(self._failure)
        try:
            yield
        except EngineError as error:
            self._failure = str(error)
            if self._hosts:
                self._hosts.stop(self._failure)
            self.close()
            raise

    def close(self) -> None:
        self._failure = self._failure or "The engine was closed."
        if self._dismiss_hosts:
            self._dismiss_hosts()
        _end(self._channels)

    def fileno(self) -> int:
        return self._supervisor.fileno()

    def _send(self, rank: int, message: ToWorker) -> None:
        """Never blocks, and never fails: the supervisor reports a rank that is gone."""
        if self._channels:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                self._senders[rank // self._size].submit(self._channels[rank].send, message)

    def wait_until_ready(self) -> Ready:
        with self._fatal():
            while (ready := self._start_up()) is None:
                self._launch(enforce_eager=True)
        self._supervisor.patience = self._options.distributed_timeout_seconds or _SECONDS_WHILE_SERVING
        return ready

    def _start_up(self) -> Ready | None:
        """None if graph capture failed."""
        ready: list[Ready] = []
        offers: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        capturing = False
        try:
            while len(ready) < len(self._channels):
                for rank, message in self._supervisor.poll(wait=True):
                    capturing |= isinstance(message, Capturing)
                    if isinstance(message, Ready):
                        ready.append(message)
                        self.stats[rank // self._size] = message.stats
                    elif isinstance(message, Offer):
                        own = offers[rank // self._size]
                        own[rank] = message.value
                        if len(own) == self._size:
                            for member in own:
                                self._send(member, Offers([own[each] for each in sorted(own)]))
                            own.clear()
        except EngineError as error:
            if not capturing:
                raise
            log.warning("GRAPH CAPTURE FAILED. %s\nStarting again without graphs, which is slower.", error)
            return None
        return min(ready, key=lambda each: each.max_length)

    def teach(self, vocabulary: Vocabulary) -> None:
        """Must come before any request with a grammar."""
        for leader in range(0, len(self._channels), self._size):
            self._send(leader, vocabulary)

    def submit(self, requests: Sequence[Request]) -> None:
        shares = defaultdict(list)
        for request in requests:
            shares[self._router.assign(request.id, request.prompt, request.salt)].append(request)
        for replica, share in shares.items():
            self._send(replica * self._size, Submit.pack(share))

    def abort(self, ids: Sequence[int]) -> None:
        shares = defaultdict(list)
        for id_ in ids:
            if (replica := self._router.release(id_)) is not None:
                shares[replica].append(id_)
        for replica, share in shares.items():
            self._send(replica * self._size, Abort(share))

    def receive(self, *, wait: bool) -> list[Update]:
        """New tokens, possibly none. Raises EngineError once a rank has failed."""
        with self._fatal():
            messages = self._supervisor.poll(wait=wait)
        updates = []
        for rank, message in messages:
            if isinstance(message, Updates):
                updates += message.updates
                self.stats[rank // self._size] = message.stats
        for update in updates:
            if update.finish_reason:
                self._router.release(update.id)
        return updates
