"""The HTTP response to a generation. It stops the work as soon as the client goes away."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from engine.errors import EngineError
from engine.front.reply import Reply
from engine.server.dispatch import Dispatcher
from engine.server.requests import Generation
from engine.server.responses import Json, Writer, error_body


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


class Answer(Response):
    def __init__(self, dispatcher: Dispatcher, request: Generation, replies: Sequence[Reply], writer: Writer) -> None:
        super().__init__()
        self._dispatcher, self._request, self._replies, self._writer = dispatcher, request, replies, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._stream(send) if self._request.stream else self._whole(scope, receive, send))
            watcher = tasks.create_task(watch_client())
            work.add_done_callback(lambda _: watcher.cancel())

    def _error(self, error: EngineError) -> Json:
        return error_body(str(error), 503 if self._dispatcher.failure else 500)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._dispatcher.run(self._replies):
                pass
            response = json_response(self._writer.write(self._replies) | self._writer.usage())
        except EngineError as error:
            body = self._error(error)
            response = json_response(body, body["error"]["code"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def event(body: Json) -> None:
            data = b"data: %b\n\n" % msgspec.json.encode(body)
            await send({"type": "http.response.body", "body": data, "more_body": True})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._dispatcher.run(self._replies)) as grown:
                async for reply in grown:
                    await event(self._writer.write([reply]))
            if self._request.stream_options and self._request.stream_options.include_usage:
                await event(self._writer.write([]) | self._writer.usage())
        except EngineError as error:
            await event(self._error(error))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
