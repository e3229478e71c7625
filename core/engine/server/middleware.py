"""ASGI middleware: API keys, the queue's limit, the body's size and depth, and cancellation at a hang-up."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.config.options import ServerOptions
from engine.server.context import RequestContext, clean_id, current_request
from engine.server.nesting import Nesting
from engine.server.protocol.errors import error_body, queue_full
from engine.utils.console import log

DEEPEST_JSON = 100
_SECONDS_FOR_A_PIECE = 60  # of a body; a stalled or trickling upload holds a place in the queue
_SLOWEST_UPLOAD = 1024  # bytes a second
_PUBLIC = ("/health", "/ping", "/metrics")
_RETRY = {"retry-after": "1"}


class Guards:
    def __init__(self, app: ASGIApp, options: ServerOptions, count_replies: Callable[[], int]) -> None:
        self._app, self._options, self._count_replies = app, options, count_replies
        self._root = f"/{options.root_path.strip('/')}".rstrip("/")
        self._keys = [_digest(key.strip().encode()) for key in options.api_key]
        self.open_requests = 0
        """POSTs, from their headers to the end of their replies."""
        self.draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        # Some proxies strip the prefix and some do not. From here on, the guards and the router see the same route.
        path = scope["path"]
        route = path.removeprefix(self._root) if path.startswith(f"{self._root}/") else path
        scope = {**scope, "root_path": self._root, "path": self._root + route}
        headers, posted = Headers(scope=scope), scope["method"] == "POST"
        context = RequestContext(client_id=clean_id(headers.get("x-request-id")))
        current_request.set(context)
        if context.client_id or self._options.enable_request_id_headers or self._options.enable_log_requests:
            send = self._traced(send, context, route if posted and self._options.enable_log_requests else None)
        self.open_requests += posted
        try:
            self._admit(route, headers, posted)
            body = await self._read_body(headers, receive) if posted else b""
        except HTTPException as refusal:
            error = error_body(route, refusal.detail, refusal.status_code)
            await JSONResponse(error, refusal.status_code, refusal.headers)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._serve_until_hang_up(scope, body, receive, send)
        finally:
            self.open_requests -= posted

    def _traced(self, send: Send, context: RequestContext, logged_route: str | None) -> Send:
        """A `send` that adds the header X-Request-Id, and logs the response's status if a route is given."""

        async def traced(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"x-request-id", context.id.encode())]}
                if logged_route:
                    log.info("Request %s: POST %s, status %d", context.id, clean_id(logged_route), message["status"])
            await send(message)

        return traced

    def _admit(self, route: str, headers: Headers, posted: bool) -> None:
        if self._keys and route not in _PUBLIC and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})
        if self.draining and route not in ("/metrics", "/load"):
            raise HTTPException(503, "The server is shutting down. Try again.", _RETRY | {"connection": "close"})
        most = self._options.max_num_queued_reqs
        if posted and route not in _PUBLIC and (self.open_requests > most or self._count_replies() >= most):
            raise queue_full(most)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(key.encode("latin-1").strip()) for key in given]
        return sum(hmac.compare_digest(digest, key) for digest in digests for key in self._keys) > 0

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        declared = headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body, nesting, more = bytearray(), Nesting(), True
        while more:
            behind = time.monotonic() - current_request.get().arrival - len(body) / _SLOWEST_UPLOAD
            try:
                async with asyncio.timeout(_SECONDS_FOR_A_PIECE - max(behind, 0)):
                    message = await receive()
            except TimeoutError:
                text = "The body stopped coming, or came too slowly. Send the request again."
                raise HTTPException(408, text, {"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, more = message.get("body", b""), message.get("more_body", False)
            body += piece
            self._check_size(len(body))
            if b"\0" in piece:  # Python's parser would take UTF-16, in which the depth cannot be counted by bytes
                raise HTTPException(400, "The body must be JSON in UTF-8.")
            nesting.add(piece)
            if nesting.deepest > DEEPEST_JSON:
                raise HTTPException(400, f"The body's JSON nests more than {DEEPEST_JSON} levels deep. Flatten it.")
        current_request.get().body_bytes = len(body)
        return bytes(body)

    async def _serve_until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the route in a task of its own, which a hang-up cancels at whatever step it has reached."""
        unread = [body]

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def serve() -> None:
            await self._app(scope, replay, send)

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            route.cancel()

        async with asyncio.TaskGroup() as tasks:
            route = tasks.create_task(serve())
            watcher = tasks.create_task(watch_client())
            route.add_done_callback(lambda _: watcher.cancel())

    def _check_size(self, size: int) -> None:
        if size > (most := self._options.max_body_bytes):
            raise HTTPException(413, f"The body is larger than {most} bytes. Send less, or raise --max-body-bytes.")


def _digest(key: bytes) -> bytes:
    """A key's hash. Hashes have one length, so the time of a comparison does not reveal the key's."""
    return hashlib.sha256(key).digest()
