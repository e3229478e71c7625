"""The routes for RL loops: sleep, waking, weight updates and resetting the prefix cache. They have vLLM's names."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Query, Response
from pydantic import BaseModel

from engine.frontend.control import Control
from engine.server.protocol.errors import json_response
from engine.utils.errors import EngineError, RequestError


class RpcBody(BaseModel):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


async def _done(send: Callable[..., Future[None]], *arguments: Any) -> None:
    try:
        await asyncio.wrap_future(send(*arguments))
    except RequestError:
        raise
    except EngineError as error:
        raise HTTPException(503, str(error)) from None


def add_control_routes(app: FastAPI, control: Control) -> None:
    @app.post("/sleep")
    async def sleep(level: int = 1, mode: Literal["wait"] = "wait") -> Response:
        """Frees the GPUs' memory, once the requests that came before have finished."""
        await _done(control.sleep, level)
        return Response()

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        await _done(control.wake_up, tags)
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": bool(control.asleep)})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await _done(control.reset_prefix_cache)
        return Response()

    @app.post("/collective_rpc")
    async def collective_rpc(body: RpcBody) -> Response:
        """Loads other weights, with the method `reload_weights`."""
        await _done(control.collective_rpc, body.method, body.args, body.kwargs)
        return Response()
