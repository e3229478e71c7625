"""The frontend's client of the worker processes."""

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from engine.config.options import Options
from engine.config.parallel import local_ranks, ranks_in_step, ranks_per_replica
from engine.frontend.hosts import OtherHosts
from engine.frontend.routing import Router
from engine.frontend.supervisor import Supervisor
from engine.scheduler.request import Request, Update
from engine.scheduler.stats import Stats
from engine.utils.console import log
from engine.utils.errors import EngineError, RequestError
from engine.utils.process import Channel, Child, listen
from engine.worker.calls import AnyCall, Done
from engine.worker.distributed.store import StoreAddress, serve_store
from engine.worker.messages import Abort, Capturing, FromWorker, Ready, Start, Submit, ToWorker, Updates
from engine.worker.structured.rules import TokenRules
from engine.worker.structured.vocabulary import Vocabulary

# How long a rank may send no heartbeat. At start-up, a compiler or a cold disk can hold the GIL for long.
_SECONDS_WHILE_STARTING = 180
_SECONDS_WHILE_SERVING = 20
_LOOPBACK = "127.0.0.1"


def _close_channels(channels: list[Channel]) -> None:
    for channel in channels:
        if isinstance(channel, Child):
            channel.process.kill()
    while channels:
        channels.pop().close()


class EngineClient:
    """Starts the ranks, sends them requests and receives their tokens. Loading runs on until `wait_until_ready`."""

    def __init__(self, options: Options, commit: str | None = None) -> None:
        """`commit` is the one that a hub model's revision names. Every rank reads it, even if the branch moves."""
        self._options = options
        self._commit = commit
        self._size = ranks_per_replica(options)
        self._in_step = ranks_in_step(options)
        self._router = Router(options.data_parallel_size, by_prefix=options.enable_prefix_caching)
        # If sending blocked the caller, it and a rank that is sending too could wait for each other.
        self._senders = [ThreadPoolExecutor(1) for _ in range(options.data_parallel_size)]
        self._channels: list[Channel] = []
        self.stats: dict[int, Stats] = {}
        """By replica, as of the last `receive`."""
        self._failure: str | None = None
        self._launches = itertools.count()
        self._call_ids = itertools.count()
        self._calls: dict[int, tuple[Future[None], list[str | None]]] = {}
        """Those that some replica has yet to answer, with the answers so far."""
        self._hosts = OtherHosts(options) if options.nnodes > 1 else None
        self._store_address = self._hosts.store_address if self._hosts else None
        listener = None
        if self._in_step > 1 and not self._hosts:
            listener = listen(_LOOPBACK)
            self._store_address = StoreAddress(*listener.getsockname())
        weakref.finalize(self, _close_channels, self._channels)
        self._stop_hosts = weakref.finalize(self, self._hosts.stop, None) if self._hosts else None
        with self._fatal():
            self._launch()
        # The store runs while this reference lives. It comes last, so that the ranks start while torch is imported.
        self._store = serve_store(listener) if listener else None

    def _launch(self, capture_failure: str | None = None) -> None:
        _close_channels(self._channels)
        options, hosts = self._options, self._hosts
        launch = next(self._launches)
        enforce_eager = options.enforce_eager or capture_failure is not None
        ranks = hosts.launch() if hosts else []
        for rank_info in local_ranks(options, hosts.address if hosts else _LOOPBACK):
            ranks.append((Child("engine.worker", FromWorker), options, rank_info))
        for channel, own, rank_info in sorted(ranks, key=lambda rank: rank[2].rank):
            self._channels.append(channel)
            group = rank_info.rank // self._in_step
            store = self._store_address and self._store_address.under(f"launch{launch}/group{group}")
            revision = self._commit if own.model == options.model else own.revision
            settled = replace(own, enforce_eager=enforce_eager, revision=revision)
            self._send(rank_info.rank, Start(settled, rank_info, store, capture_failure))
        self._supervisor = Supervisor(
            self._channels, self._in_step, options.distributed_timeout_seconds or _SECONDS_WHILE_STARTING
        )

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        if self._failure:
            raise EngineError(self._failure)
        try:
            yield
        except EngineError as error:
            self._failure = str(error)
            if self._hosts and self._stop_hosts and self._stop_hosts.detach():
                self._hosts.stop(self._failure)
            self.close()
            raise

    def close(self) -> None:
        self._failure = self._failure or "The engine was closed."
        while self._calls:
            self._calls.popitem()[1][0].set_exception(EngineError(self._failure))
        if self._stop_hosts:
            self._stop_hosts()
        _close_channels(self._channels)

    def fileno(self) -> int:
        return self._supervisor.fileno()

    def _send(self, rank: int, message: ToWorker) -> None:
        """Queues a message for a rank. It never blocks or fails: the supervisor reports a rank that is gone."""
        if self._channels:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                self._senders[rank // self._size].submit(self._channels[rank].send, message)

    def wait_until_ready(self) -> Ready:
        with self._fatal():
            while isinstance(ready := self._start_up(), str):
                self._launch(capture_failure=ready)
        self._supervisor.timeout = self._options.distributed_timeout_seconds or _SECONDS_WHILE_SERVING
        return ready

    def _start_up(self) -> Ready | str:
        """Waits until every rank is ready. If graph capture fails, returns why."""
        ready: list[Ready] = []
        capturing: dict[int, bool] = {}  # by replica
        try:
            while len(ready) < len(self._channels):
                for rank, message in self._supervisor.poll(wait=True):
                    if isinstance(message, Capturing):
                        capturing[rank // self._size] = not message.done
                    elif isinstance(message, Ready):
                        ready.append(message)
                        self.stats[rank // self._size] = message.stats
        except EngineError as error:
            if not any(capturing.values()):
                raise
            log.warning("GRAPH CAPTURE FAILED. %s\nStarting again without graphs, which is slower.", error)
            return str(error)
        return min(ready, key=lambda each: each.max_length)

    def send_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Gives each leader the tokens' bytes, which it needs before any request with a grammar."""
        for leader in range(0, len(self._channels), self._size):
            self._send(leader, vocabulary)

    def submit(self, requests: Sequence[Request], rules: Mapping[int, TokenRules]) -> None:
        by_replica = defaultdict(list)
        for request in requests:
            replica = self._router.assign(request.id, request.prompt, request.salt, request.images)
            by_replica[replica].append(request)
        for replica, batch in by_replica.items():
            self._send(replica * self._size, Submit.pack(batch, rules))

    def abort(self, ids: Sequence[int]) -> None:
        by_replica = defaultdict(list)
        for id_ in ids:
            if (replica := self._router.release(id_)) is not None:
                by_replica[replica].append(id_)
        for replica, batch in by_replica.items():
            self._send(replica * self._size, Abort(batch))

    def call(self, call: AnyCall) -> Future[None]:
        """Sends a call to every replica. `receive` resolves the future, with a RequestError if it was refused."""
        if self._failure:
            raise EngineError(self._failure)
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # it cannot be taken back
        call = replace(call, id=next(self._call_ids))
        self._calls[call.id] = future, []
        for leader in range(0, len(self._channels), self._size):
            self._send(leader, call)
        return future

    def _note_answer(self, done: Done) -> None:
        future, errors = self._calls[done.id]
        errors.append(done.error)
        if len(errors) < self._options.data_parallel_size:
            return
        error = next(filter(None, errors), None)
        if error and None in errors:
            raise EngineError(f"Only some replicas could carry out a change, so they now differ. {error}")
        del self._calls[done.id]
        if error:
            future.set_exception(RequestError(error))
        else:
            future.set_result(None)

    def receive(self, *, wait: bool) -> list[Update]:
        """New tokens, possibly none. Raises EngineError once a rank has failed."""
        with self._fatal():
            messages = self._supervisor.poll(wait=wait)
        updates = []
        for rank, message in messages:
            if isinstance(message, Updates):
                updates += message.updates
                self.stats[rank // self._size] = message.stats
            elif isinstance(message, Done):
                with self._fatal():
                    self._note_answer(message)
        for update in updates:
            if update.finish_reason:
                self._router.release(update.id)
        return updates
