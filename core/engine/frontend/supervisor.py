"""Watches the ranks. It ends them all when one fails, goes silent or is stuck; never because one is slow."""

import selectors
import time
from dataclasses import dataclass, field
from typing import NoReturn

from engine.utils.errors import EngineError
from engine.utils.process import Channel, Child
from engine.worker.messages import Failed, FromWorker, Heartbeat

_TICK_SECONDS = 1.0
_ECHO_SECONDS = 0.5  # after a traceback, the wait for another rank's death that may have caused it


@dataclass(eq=False)
class RankState:
    rank: int
    channel: Channel
    silence: float = 0.0
    heartbeat: Heartbeat = field(default_factory=Heartbeat)


class Supervisor:
    """Reads the ranks' channels, and raises EngineError that names the rank at fault."""

    def __init__(self, channels: list[Channel], replica_size: int, timeout: float) -> None:
        """`replica_size` counts the ranks that step together. With expert parallelism, they span all replicas."""
        self._replica_size = replica_size
        self.ranks = [RankState(rank, channel) for rank, channel in enumerate(channels)]
        self.timeout = timeout
        """How many seconds a rank may send nothing."""
        self._selector, self._checked = selectors.EpollSelector(), time.monotonic()
        for state in self.ranks:
            self._selector.register(state.channel.connection, selectors.EVENT_READ, state)

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""
        return self._selector.fileno()

    def poll(self, *, wait: bool) -> list[tuple[int, FromWorker]]:
        """Returns new messages, each with its rank. Call it about once a second while a fault would matter."""
        messages: list[tuple[int, FromWorker]] = []
        for key, _ in self._selector.select(_TICK_SECONDS if wait else 0):
            state: RankState = key.data
            message, state.silence = self._read(state), 0.0
            if isinstance(message, Failed):
                self._fail(state, message)
            elif isinstance(message, Heartbeat):
                state.heartbeat = message
            else:
                messages.append((state.rank, message))
        if time.monotonic() - self._checked >= _TICK_SECONDS:
            # A tick counts the same however late it comes: time in which nobody listened is not silence.
            self._checked = time.monotonic()
            self._check()
        return messages

    def _name(self, *ranks: RankState) -> str:
        if len(self.ranks) == 1:
            return "The worker process"
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(str(state.rank) for state in ranks)}"

    def _read(self, state: RankState) -> FromWorker:
        try:
            message: FromWorker = state.channel.receive()
        except EOFError:
            channel = state.channel
            cause = channel.cause_of_death() if isinstance(channel, Child) else "on another host has gone"
            raise EngineError(f"{self._name(state)} {cause}; see its log.") from None
        return message

    def _fail(self, state: RankState, failure: Failed) -> NoReturn:
        deadline = time.monotonic() + _ECHO_SECONDS
        while not failure.expected and len(self.ranks) > 1 and time.monotonic() < deadline:
            for key, _ in self._selector.select(_ECHO_SECONDS / 5):
                self._read(key.data)
        plain = failure.expected and len(self.ranks) == 1
        raise EngineError(failure.message if plain else f"{self._name(state)} failed: {failure.message}")

    def _check(self) -> None:
        for state in self.ranks:
            state.silence += _TICK_SECONDS
        longer = "If the machine is only overloaded, raise --distributed-timeout-seconds."
        if silent := [state for state in self.ranks if state.silence > self.timeout + _TICK_SECONDS]:
            raise EngineError(f"{self._name(*silent)} sent no heartbeat for {self.timeout:.0f} s. {longer}")
        if stuck := [state for state in self.ranks if state.heartbeat.overdue]:
            activity, size = stuck[0].heartbeat.activity, self._replica_size
            replica = self.ranks[stuck[0].rank // size * size :][:size]
            absent = [
                each for each in replica if each.heartbeat.activity != activity or each.silence > 3 * _TICK_SECONDS
            ]
            who = f"{self._name(*absent)} did not join" if absent else f"{self._name(*replica)} did not finish"
            links = " If the GPUs' direct links are at fault, NCCL_P2P_DISABLE=1 avoids them." * (size > 1)
            raise EngineError(f"{who} {activity} in {stuck[0].heartbeat.limit:.0f} s.{links} {longer}")
