"""Runs a file in OpenAI's batch format through the server's own routes, with no socket."""

import asyncio
import json
import os
import stat
import uuid
from typing import Any, BinaryIO

import msgspec
from starlette.types import ASGIApp, Message

from engine.config.options import Options, ServerOptions
from engine.frontend.frontend import Frontend
from engine.server.app import POST_ROUTES, make_app
from engine.server.dispatch import Dispatcher
from engine.server.middleware import Guards
from engine.server.openai.adapters import check_adapter_options
from engine.server.protocol.errors import Json
from engine.utils.console import log, progress
from engine.utils.errors import EngineError

_NO_QUEUE_LIMIT = 2**62  # the number of lines in flight is the limit


class _Line(msgspec.Struct):
    url: str
    body: dict[str, Any]
    method: str = "POST"


def run_batch(options: Options, settings: ServerOptions, text: str, output: BinaryIO) -> None:
    """Writes each line's result as it finishes. A bad line gets an error of its own."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    settings = msgspec.structs.replace(
        settings,
        served_model_name=settings.served_model_name or [options.model],
        api_key=[],
        max_num_queued_reqs=_NO_QUEUE_LIMIT,
    )
    check_adapter_options(options, settings)
    frontend = Frontend(options)
    try:
        if stat.S_ISREG(os.fstat(output.fileno()).st_mode):
            output.truncate(0)
        dispatcher = Dispatcher(frontend, settings.served_model_name[0])
        app = Guards(make_app(dispatcher, settings), settings, dispatcher.count_open)
        in_flight = 2 * options.max_num_seqs * options.data_parallel_size
        failed = asyncio.run(_run_all(app, dispatcher, lines, in_flight, output))
    finally:
        frontend.close()
    if dispatcher.failure:
        raise dispatcher.failure
    log.info("Wrote %d results, of which %d are errors", len(lines), failed)


async def _run_all(
    app: ASGIApp, dispatcher: Dispatcher, lines: list[tuple[int, str]], in_flight: int, output: BinaryIO
) -> int:
    """Returns the number of lines that failed."""
    dispatcher.start()
    waiting, failed = iter(lines), 0

    async def work() -> None:
        nonlocal failed
        for number, line in waiting:
            result = await _run_line(app, number, line)
            failed += result["error"] is not None
            try:
                output.write(json.dumps(result).encode() + b"\n")
                output.flush()
            except OSError as error:
                raise EngineError(f"Cannot write the results: {error.strerror}.") from None
            advance(1)

    with progress("Running the batch", len(lines)) as advance:
        await asyncio.gather(*(work() for _ in range(in_flight)))
    return failed


async def _run_line(app: ASGIApp, number: int, line: str) -> Json:
    request_id = uuid.uuid4().hex
    result: Json = {"id": f"batch_req_{request_id}", "custom_id": None, "response": None, "error": None}
    try:
        values = json.loads(line)
        result["custom_id"] = values.get("custom_id") if isinstance(values, dict) else None
        request = msgspec.convert(values, _Line)
        if request.method.upper() != "POST" or request.url not in POST_ROUTES:
            raise ValueError(f"it must be a POST to one of {', '.join(POST_ROUTES)}")
        if request.body.get("stream"):
            raise ValueError("a batch cannot stream; leave `stream` out")
        body = json.dumps(request.body).encode()
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return result | {"error": {"code": "invalid_line", "message": f"Line {number}: {cause}."}}
    try:
        status, answer = await _post(app, request.url, body, request_id)
    except Exception:  # one line's fault must not cost the others
        log.exception("Line %d failed", number)
        status, answer = 500, {"error": {"message": "An internal error; see the log."}}
    result["response"] = {"status_code": status, "request_id": request_id, "body": answer}
    if status != 200:
        result["error"] = {"code": str(status), "message": f"Line {number}: {answer['error']['message']}"}
    return result


async def _post(app: ASGIApp, path: str, body: bytes, request_id: str) -> tuple[int, Any]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
    await app(
        {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}, incoming.get, send
    )
    return sent[0]["status"], msgspec.json.decode(b"".join(message.get("body", b"") for message in sent[1:]))
