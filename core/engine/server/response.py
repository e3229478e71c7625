"""The HTTP response to a generation: one JSON body, or server-sent events."""

import asyncio
import time

from fastapi import Response
from starlette.types import Receive, Scope, Send

from engine.server.dispatch import Dispatcher, Generation
from engine.server.protocol.errors import error_body, json_response
from engine.server.protocol.writer import Writer
from engine.utils.errors import EngineError, RequestError

_LONG_REPLY = 4096  # tokens


class GenerationResponse(Response):
    def __init__(
        self, dispatcher: Dispatcher, generation: Generation, writer: Writer, *, stream: bool, keep_alive_seconds: float
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._generation = generation
        self._writer = writer
        self._streaming = stream
        self._keep_alive_seconds = keep_alive_seconds or writer.keep_alive_seconds
        self._sent_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streaming:
            await self._stream(scope, send)
        else:
            await self._whole(scope, receive, send)

    def _status(self, error: EngineError | RequestError) -> int:
        if isinstance(error, RequestError):
            return 400
        return 503 if self._dispatcher.failure else 500

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        replies = self._generation.replies
        try:
            async for _ in self._generation:
                pass
            # Thousands of logprobs, or a very long text to parse, take long enough to hold up the streams.
            heavy = replies[0].request.prompt_logprobs is not None or replies[0].output.logprobs is not None
            heavy |= sum(len(reply.output.token_ids) for reply in replies) > _LONG_REPLY
            response = json_response(await asyncio.to_thread(self._writer.whole) if heavy else self._writer.whole())
        except (EngineError, RequestError) as error:
            status = self._status(error)
            response = json_response(error_body(scope["path"], str(error), status), status)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        choices = {choice.reply: choice for choice in self._writer.choices}
        unread = {reply for reply in choices if reply.request.prompt_logprobs is not None}
        pinger = asyncio.create_task(self._keep_alive(send)) if self._keep_alive_seconds else None
        try:
            async for reply in self._generation:
                if reply in unread:
                    unread.remove(reply)
                    before = len(reply.output.token_ids), reply.output.finish_reason
                    await asyncio.to_thread(self._writer.read_prompt, choices[reply])
                    if before != (len(reply.output.token_ids), reply.output.finish_reason):
                        continue  # it has grown meanwhile, and so will come again
                if events := self._writer.chunk(choices[reply]):
                    self._sent_at = time.monotonic()
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self._writer.ending()
        except (EngineError, RequestError) as error:
            last = self._writer.failure(error_body(scope["path"], str(error), self._status(error)))
        finally:
            if pinger:
                pinger.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        """Fills silences, such as a long prefill, which a proxy or a client would take for a dead connection."""
        while True:
            await asyncio.sleep(self._sent_at + self._keep_alive_seconds - time.monotonic())
            if time.monotonic() >= self._sent_at + self._keep_alive_seconds:
                self._sent_at = time.monotonic()
                await send({"type": "http.response.body", "body": self._writer.keep_alive, "more_body": True})
