"""Hands the worker's updates to the requests that wait for them, on the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence

from engine.errors import EngineError
from engine.front.front import Front
from engine.front.reply import Reply


class _Mailbox:
    """A slow client costs no memory: its news is a set of replies, not a queue of tokens."""

    def __init__(self) -> None:
        self.changed: dict[Reply, None] = {}
        self.flag = asyncio.Event()


class Dispatcher:
    def __init__(self, front: Front, on_failure: Callable[[], None]) -> None:
        self.front, self._on_failure = front, on_failure
        self.failure: EngineError | None = None
        self._mailboxes: dict[Reply, _Mailbox] = {}

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self.front.worker, self._deliver)
        self._tick()

    def _tick(self) -> None:
        """A rank's silence shows only if somebody looks."""
        if not self.failure:
            self._deliver()
            asyncio.get_running_loop().call_later(1, self._tick)

    def _deliver(self) -> None:
        try:
            for reply in self.front.receive(wait=False):
                mailbox = self._mailboxes[reply]
                mailbox.changed[reply] = None
                mailbox.flag.set()
        except EngineError as error:
            asyncio.get_running_loop().remove_reader(self.front.worker)
            self.failure = error
            for mailbox in self._mailboxes.values():
                mailbox.flag.set()
            self._on_failure()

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
                reply = next(iter(mailbox.changed))
                del mailbox.changed[reply]
                if reply.output.finish_reason == "error":
                    raise EngineError(reply.output.stop_reason)
                left -= reply.output.finished()
                yield reply
        finally:
            self.front.abort(replies)
            for reply in replies:
                del self._mailboxes[reply]
