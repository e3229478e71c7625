"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from engine.server.anthropic.messages import CountTokens, Messages
from engine.server.dispatch import Dispatcher
from engine.server.openai.chat import Chat
from engine.server.openai.completions import Completion
from engine.server.openai.responses import Responses
from engine.server.openai.tokenize import Detokenize, Tokenize
from engine.server.protocol.errors import Json, explain, json_response
from engine.server.response import GenerationResponse
from engine.utils.errors import RequestError
from engine.utils.version import __version__


class _QuickRequest(Request):
    """Parsing holds up every stream, and msgspec reads a million token ids in an eighth of Python's time."""

    async def json(self) -> Any:
        try:
            return msgspec.json.decode(await self.body())
        except ValueError:  # Python also takes NaN and half a surrogate pair, whose errors can then name their field
            return await super().json()


class _QuickRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await usual(_QuickRequest(request.scope, request.receive))

        return handle


def make_app(dispatcher: Dispatcher, names: Sequence[str]) -> FastAPI:
    front, started = dispatcher.front, int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    app = FastAPI(title="engine", version=__version__, lifespan=lifespan)
    app.router.route_class = _QuickRoute
    for kind in (RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, explain)

    def check(model: str | None = None) -> None:
        if dispatcher.failure:
            raise HTTPException(503, str(dispatcher.failure))
        if model and model not in names:
            raise HTTPException(404, f"The model `{model}` does not exist. This server has: {', '.join(names)}.")

    def card(name: str) -> Json:
        about = {"object": "model", "created": started, "owned_by": "engine", "max_model_len": front.max_length}
        return {"id": name, **about}

    # Templates, tokens and grammars take long enough to hold up every stream, so they get a thread.
    async def generate(body: Completion | Chat | Responses | Messages) -> Response:
        check(body.model)
        return GenerationResponse(
            dispatcher, await asyncio.to_thread(body.prepare, front, names[0]), stream=body.stream
        )

    async def look_up(body: Tokenize | Detokenize | CountTokens) -> Response:
        check(body.model)
        return json_response(await asyncio.to_thread(body.answer, front))

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        check()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check(name)
        return json_response(card(name or names[0]))

    @app.post("/v1/completions")
    async def completions(body: Completion) -> Response:
        return await generate(body)

    @app.post("/v1/chat/completions")
    async def chat(body: Chat) -> Response:
        return await generate(body)

    @app.post("/v1/responses")
    async def responses(body: Responses) -> Response:
        return await generate(body)

    @app.post("/v1/messages")
    async def messages(body: Messages) -> Response:
        return await generate(body)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokens) -> Response:
        return await look_up(body)

    @app.post("/tokenize")
    async def tokenize(body: Tokenize) -> Response:
        return await look_up(body)

    @app.post("/detokenize")
    async def detokenize(body: Detokenize) -> Response:
        return await look_up(body)

    return app
