"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from engine import __version__
from engine.errors import RequestError
from engine.server.answer import Answer, json_response
from engine.server.dispatch import Dispatcher
from engine.server.requests import Chat, Completion, Generation
from engine.server.responses import ChatWriter, CompletionWriter, error_body

_MOST_REPLIES = 4096  # in one request: prompts × n


def make_app(dispatcher: Dispatcher, names: Sequence[str]) -> FastAPI:
    front, started = dispatcher.front, int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    app = FastAPI(title="engine", version=__version__, lifespan=lifespan)
    for kind in (RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)

    def check(body: Generation | None = None) -> None:
        if dispatcher.failure:
            raise HTTPException(503, str(dispatcher.failure))
        if body and body.model and body.model not in names:
            raise HTTPException(404, f"The model `{body.model}` does not exist. This server has: {', '.join(names)}.")

    @app.get("/health")
    async def health() -> Response:
        check()
        return Response()

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "engine", "max_model_len": front.max_length}
        return json_response({"object": "list", "data": [{"id": name, **card} for name in names]})

    @app.post("/v1/completions")
    async def completions(body: Completion) -> Response:
        check(body)
        params = body.sampling_params(front.defaults)
        if len(body.prompts) * params.n > _MOST_REPLIES:
            raise RequestError(f"One request can have {_MOST_REPLIES} replies (prompts × n). Split it up.", "prompt")
        special = body.add_special_tokens is not False
        replies = []
        for prompt in body.prompts:
            if isinstance(prompt, str):
                prompt = await asyncio.to_thread(front.tokenizer.encode, prompt, add_special_tokens=special)
            replies += front.prepare(prompt, params, cut_to_fit=body.max_tokens is None)
        return Answer(dispatcher, body, replies, CompletionWriter(names[0], body, replies, params.logprobs or 0))

    @app.post("/v1/chat/completions")
    async def chat(body: Chat) -> Response:
        check(body)
        params = body.sampling_params(front.defaults)

        def tokenize() -> list[int]:
            continuing = bool(body.continue_final_message)
            text = front.tokenizer.render_chat(
                body.messages,
                add_generation_prompt=not continuing
                if body.add_generation_prompt is None
                else body.add_generation_prompt,
                continue_final_message=continuing,
                template_arguments=body.chat_template_kwargs,
            )
            return front.tokenizer.encode(text, add_special_tokens=bool(body.add_special_tokens))

        replies = front.prepare(await asyncio.to_thread(tokenize), params, cut_to_fit=False)
        return Answer(dispatcher, body, replies, ChatWriter(names[0], body, replies, params.logprobs or 0))

    return app


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(error_body(error.detail, error.status_code), error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = next((part for part in first["loc"][1:] if isinstance(part, str)), None)
        cause = first.get("ctx", {}).get("error")
        plain = f"{field}: {first['msg']}." if field else "The body must be a JSON object, sent as application/json."
        error = cause if isinstance(cause, RequestError) else RequestError(plain, field)
    # A message may quote input that is not valid Unicode.
    message, field = (
        text and text.encode(errors="replace").decode() for text in (str(error), getattr(error, "field", None))
    )
    return json_response(error_body(message or "", 400, field), 400)
