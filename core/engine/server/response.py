"""The HTTP response to a generation. It stops the work as soon as the client goes away."""

import asyncio
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from engine.server.dispatch import Dispatcher
from engine.server.protocol.errors import error_body, json_response
from engine.server.protocol.writer import Writer
from engine.utils.errors import EngineError

_LONG_REPLY = 4096


class GenerationResponse(Response):
    def __init__(self, dispatcher: Dispatcher, writer: Writer, *, stream: bool | None) -> None:
        super().__init__()
        self._dispatcher, self._writer, self._streaming = dispatcher, writer, stream
        self._choices = {choice.reply: choice for choice in writer.choices}
        self._replies = list(self._choices)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(
                self._stream(scope, send) if self._streaming else self._whole(scope, receive, send)
            )
            watcher = tasks.create_task(watch_client())
            work.add_done_callback(lambda _: watcher.cancel())

    @property
    def _failure_status(self) -> int:
        return 503 if self._dispatcher.failure else 500

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._dispatcher.run(self._replies):
                pass
            # Thousands of logprobs, or a very long text to parse, take long enough to hold up the streams.
            first = self._replies[0]
            heavy = first.request.prompt_logprobs is not None or first.output.logprobs is not None
            heavy |= sum(len(reply.output.token_ids) for reply in self._replies) > _LONG_REPLY
            response = json_response(await asyncio.to_thread(self._writer.whole) if heavy else self._writer.whole())
        except EngineError as error:
            response = json_response(error_body(scope["path"], str(error), self._failure_status), self._failure_status)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        unread = {reply for reply in self._replies if reply.request.prompt_logprobs is not None}
        try:
            async with aclosing(self._dispatcher.run(self._replies)) as grown:
                async for reply in grown:
                    if reply in unread:
                        unread.remove(reply)
                        before = len(reply.output.token_ids), reply.output.finish_reason
                        await asyncio.to_thread(self._writer.read_prompt, self._choices[reply])
                        if before != (len(reply.output.token_ids), reply.output.finish_reason):
                            continue  # it has grown meanwhile, and so will come again
                    if events := self._writer.chunk(self._choices[reply]):
                        await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self._writer.ending()
        except EngineError as error:
            last = self._writer.failure(error_body(scope["path"], str(error), self._failure_status))
        await send({"type": "http.response.body", "body": last})
