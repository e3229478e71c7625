"""Errors in the shape that a route's clients expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from engine.utils.console import log
from engine.utils.errors import RequestError

Json = dict[str, Any]

_MOST_LOGGED = 256
_logged: set[str] = set()
_OPENAI = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


def log_once(message: str) -> None:
    """Logs what a client caused. Each message appears once, and their number is bounded."""
    if message not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(message)
        log.warning("%s", message)


def queue_full(most: int) -> HTTPException:
    message = f"The queue is full, with {most} requests. Try again shortly, or raise --max-num-queued-reqs."
    return HTTPException(429, message, {"retry-after": "1"})


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def error_body(path: str, message: str, status: int, field: str | None = None) -> Json:
    # A message may quote input that is not valid Unicode.
    message, field = message.encode(errors="replace").decode(), field and field.encode(errors="replace").decode()
    if "/v1/messages" in path:
        return {"type": "error", "error": {"type": _ANTHROPIC.get(status, "invalid_request_error"), "message": message}}
    return {
        "error": {"message": message, "type": _OPENAI.get(status, "BadRequestError"), "param": field, "code": status}
    }


async def handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return json_response(error_body(path, error.detail, error.status_code), error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = _syntax_error(error) or _first_problem(error.errors())
    return json_response(error_body(path, str(error), 400, getattr(error, "field", None)), 400)


def _syntax_error(error: RequestValidationError) -> RequestError | None:
    if not isinstance(cause := error.__cause__, json.JSONDecodeError):
        return None
    return RequestError(
        f"The body is not valid JSON, at line {cause.lineno}, column {cause.colno}: {cause.msg}. JSON has no comments, "
        "no comma before a closing bracket, and only straight double quotes."
    )


def _first_problem(problems: Sequence[Any]) -> RequestError:
    causes = (problem.get("ctx", {}).get("error") for problem in problems)
    if own := next((cause for cause in causes if isinstance(cause, RequestError)), None):
        return own
    # Of a union's alternatives, the one that got furthest is what the client meant.
    problem = max((p for p in problems if p["loc"][:2] == problems[0]["loc"][:2]), key=lambda p: len(p["loc"]))
    place = problem["loc"][1:]
    if not place or not isinstance(place[0], str):
        return RequestError("The body must be a JSON object, sent as application/json.")
    steps = [str(step) for step in place if step != "str" and "[" not in str(step)]  # without the names of types
    return RequestError(f"{'.'.join(steps)}: {problem['msg']}.", place[0])
