"""The FastAPI application: the table of POST routes, and the routes for health, version and models."""

import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from engine.config.options import ServerOptions
from engine.server.anthropic.messages import count_tokens, create_message
from engine.server.dispatch import Dispatcher
from engine.server.openai.adapters import load_lora_adapter, unload_lora_adapter
from engine.server.openai.chat import create_chat_completion
from engine.server.openai.completions import create_completion
from engine.server.openai.pooling import create_embedding, create_score, rerank
from engine.server.openai.responses import create_response
from engine.server.openai.tokenize import detokenize, tokenize
from engine.server.protocol.errors import Json, handle_error, json_response
from engine.server.serving import Serving
from engine.utils.errors import RequestError
from engine.utils.version import __version__

POST_ROUTES: dict[str, Callable[[Serving, Any], Coroutine[Any, Any, Response]]] = {
    "/v1/completions": create_completion,
    "/v1/chat/completions": create_chat_completion,
    "/v1/responses": create_response,
    "/v1/messages": create_message,
    "/v1/messages/count_tokens": count_tokens,
    "/v1/embeddings": create_embedding,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), rerank),
    **dict.fromkeys(("/score", "/v1/score"), create_score),
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}


class _MsgspecRequest(Request):
    """A request whose JSON msgspec parses, eight times as fast as `json`. Parsing holds up every stream."""

    async def json(self) -> Any:
        try:
            return msgspec.json.decode(await self.body())
        except ValueError:  # Python also takes NaN and half a surrogate pair, whose errors can then name their field
            return await super().json()


class _MsgspecRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await usual(_MsgspecRequest(request.scope, request.receive))

        return handle


def make_app(dispatcher: Dispatcher, settings: ServerOptions) -> FastAPI:
    serving = Serving(dispatcher, settings)
    names = serving.model_names
    started = int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    app = FastAPI(title="engine", version=__version__, lifespan=lifespan)
    app.router.route_class = _MsgspecRoute
    for kind in (RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle_error)

    routes = dict(POST_ROUTES)
    if settings.allowed_lora_path:
        routes |= {"/v1/load_lora_adapter": load_lora_adapter, "/v1/unload_lora_adapter": unload_lora_adapter}
    for path, route in routes.items():
        app.post(path, name=route.__name__, description=route.__doc__)(functools.partial(route, serving))

    def card(name: str) -> Json:
        about = {
            "object": "model",
            "created": started,
            "owned_by": "engine",
            "max_model_len": serving.frontend.max_length,
        }
        if adapter := serving.frontend.adapters.named.get(name):
            about |= {"root": adapter.path, "parent": names[0]}
        return {"id": name, **about}

    @app.head("/health", include_in_schema=False)
    @app.head("/ping", include_in_schema=False)
    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        serving.check_model()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": [card(name) for name in (*names, *serving.frontend.adapters.named)]}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        serving.check_model(name)
        return json_response(card(name or names[0]))

    return app
