"""Hands the worker's updates to the requests that wait for them, on the event loop."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextvars import ContextVar

from engine.frontend.frontend import Frontend
from engine.frontend.reply import Reply
from engine.server.request_metrics import RequestMetrics
from engine.utils.errors import EngineError

arrival = ContextVar[float]("arrival")
"""When the request's headers came, so that its latency includes reading and tokenizing it."""


class _Mailbox:
    """A slow client costs no memory: its news is a set of replies, not a queue of tokens."""

    def __init__(self) -> None:
        self.changed: OrderedDict[Reply, None] = OrderedDict()
        self.flag = asyncio.Event()
        self.arrived = arrival.get(time.monotonic())


class Dispatcher:
    def __init__(self, front: Frontend, model_name: str) -> None:
        self.front = front
        self.metrics = RequestMetrics(model_name, front.max_length)
        self.failure: EngineError | None = None
        self._mailboxes: dict[Reply, _Mailbox] = {}

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self.front.worker, self._deliver)
        self._tick()

    def count_open(self) -> int:
        """Replies that wait or run."""
        return len(self._mailboxes)

    def fail(self, error: EngineError) -> None:
        """Ends every request, open or to come, with this error."""
        if not self.failure:
            self.failure = error
            asyncio.get_running_loop().remove_reader(self.front.worker)
            for mailbox in self._mailboxes.values():
                mailbox.flag.set()

    def _tick(self) -> None:
        """A rank's silence shows only if somebody looks."""
        if not self.failure:
            self._deliver()
            asyncio.get_running_loop().call_later(1, self._tick)

    def _deliver(self) -> None:
        try:
            changed, now = self.front.receive(wait=False), time.monotonic()
        except EngineError as error:
            self.fail(error)
            return
        for reply in changed:
            mailbox = self._mailboxes[reply]
            mailbox.changed[reply] = None
            mailbox.flag.set()
            self.metrics.on_tokens(reply, mailbox.arrived, now)

    async def run(self, replies: Sequence[Reply]) -> AsyncGenerator[Reply]:
        """Yields each reply when it has grown. Closing or cancelling this aborts those that are left."""
        mailbox, left = _Mailbox(), len(replies)
        self._mailboxes.update(dict.fromkeys(replies, mailbox))
        self.front.submit(replies)
        try:
            while left:
                if self.failure:
                    raise self.failure
                if not mailbox.changed:
                    mailbox.flag.clear()
                    await mailbox.flag.wait()
                    continue
                reply, _ = mailbox.changed.popitem(last=False)
                if reply.output.finish_reason == "error":
                    raise EngineError(reply.output.stop_reason)
                left -= reply.output.finished()
                yield reply
        finally:
            self.front.abort(replies)
            for reply in replies:
                del self._mailboxes[reply]
                self.metrics.on_close(reply)
