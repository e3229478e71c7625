"""Hands the engine's new tokens to the HTTP requests that wait for them, on the event loop."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence

from engine.frontend.frontend import Frontend
from engine.frontend.reply import Reply
from engine.server.context import current_request
from engine.server.protocol import limits
from engine.server.request_metrics import RequestMetrics
from engine.utils.errors import EngineError, RequestError


class Generation:
    """The replies of one HTTP request. It notes which have grown, so a slow client has no queue of tokens."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.replies = replies
        self.arrival = current_request.get().arrival
        self._changed: OrderedDict[Reply, None] = OrderedDict()
        self._wake = asyncio.Event()
        self._failure: EngineError | None = None
        self._logprobs_counted = dict.fromkeys(replies, 0)
        self._num_logprobs = 0

    def notify(self, reply: Reply) -> None:
        self._changed[reply] = None
        self._wake.set()

    def fail(self, error: EngineError) -> None:
        self._failure = error
        self._wake.set()

    async def __aiter__(self) -> AsyncIterator[Reply]:
        """Yields each reply when it has grown, until all have finished.

        If one fails it raises EngineError, or RequestError where the request itself is the cause.
        """
        unfinished = len(self.replies)
        while unfinished:
            if self._failure:
                raise self._failure
            if not self._changed:
                self._wake.clear()
                await self._wake.wait()
                continue
            reply, _ = self._changed.popitem(last=False)
            if reply.output.finish_reason == "error":
                raise (RequestError if reply.dead_end else EngineError)(str(reply.output.stop_reason))
            self._count_logprobs(reply)
            unfinished -= reply.output.finished()
            yield reply

    def _count_logprobs(self, reply: Reply) -> None:
        if logprobs := reply.output.logprobs:
            new = len(logprobs) - self._logprobs_counted[reply]
            self._logprobs_counted[reply] = len(logprobs)
            self._num_logprobs += new * (1 + (reply.request.sampling.logprobs or 0))
            limits.check_logprobs(self._num_logprobs)


class Dispatcher:
    """Submits replies to the frontend, and routes its updates to their `Generation`."""

    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self.frontend = frontend
        self.metrics = RequestMetrics(model_name, frontend.max_length)
        self.failure: EngineError | None = None
        self.waiters: set[asyncio.Future[None]] = set()
        """Futures to resolve if the engine fails, for requests that are not submitted yet."""
        self._generations: dict[Reply, Generation] = {}

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self.frontend.engine, self._deliver)
        self._tick()

    def count_open(self) -> int:
        """Replies that wait or run."""
        return len(self._generations)

    def submit(self, replies: Sequence[Reply]) -> Generation:
        """Starts the replies. Those that are left when the current task ends, or is cancelled, are aborted."""
        generation = Generation(replies)
        self._generations.update(dict.fromkeys(replies, generation))
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self._close(generation))
        if self.failure:
            generation.fail(self.failure)
        self.frontend.submit(replies)
        return generation

    def fail(self, error: EngineError) -> None:
        """Ends every request, open or to come, with this error."""
        if self.failure:
            return
        self.failure = error
        asyncio.get_running_loop().remove_reader(self.frontend.engine)
        for generation in self._generations.values():
            generation.fail(error)
        for waiter in self.waiters:
            waiter.set_result(None)

    def _close(self, generation: Generation) -> None:
        self.frontend.abort(generation.replies)
        for reply in generation.replies:
            del self._generations[reply]
            self.metrics.on_close(reply)

    def _tick(self) -> None:
        """Polls every second, because a rank that has gone silent wakes no reader."""
        if not self.failure:
            self._deliver()
            asyncio.get_running_loop().call_later(1, self._tick)

    def _deliver(self) -> None:
        try:
            changed = self.frontend.receive(wait=False)
        except EngineError as error:
            self.fail(error)
            return
        now = time.monotonic()
        for reply in changed:
            generation = self._generations[reply]
            generation.notify(reply)
            self.metrics.on_tokens(reply, generation.arrival, now)
