"""A client of any OpenAI server. It is http.client because that costs far less a token than httpx does."""

import argparse
import contextlib
import http.client
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from engine.utils.errors import EngineError

_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 10, 600
_LONGEST_ERROR = 500


def add_key_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", metavar="KEY", help="Default: OPENAI_API_KEY, if set.")


class Endpoint:
    """One server's API. It is thread-safe: each request has its own connection."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            if not self._host or parts.scheme not in ("http", "https") or parts.username:
                raise ValueError
        except ValueError:
            raise EngineError("The URL is not valid. Write it as in http://localhost:8000/v1.") from None
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        path = parts.path.rstrip("/")
        self._path = path if "/v1" in path else f"{path}/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        key = (key or os.environ.get("OPENAI_API_KEY", "")).strip()
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})

    def first_model(self) -> str:
        with self._request("GET", "/models", None) as response:
            return str(msgspec.json.decode(response.read())["data"][0]["id"])

    def stream(self, route: str, body: bytes) -> Iterator[dict[str, Any]]:
        """Yields each event that has choices or usage. Closing this hangs up."""
        with self._request("POST", route, body) as response:
            rest, finished = b"", False
            while data := response.read1(2**16):
                *lines, rest = (rest + data).split(b"\n")
                for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if payload == b"[DONE]":
                        return
                    event = msgspec.json.decode(payload)
                    if event.get("error"):
                        raise EngineError(f"The server failed: {_message(payload)}")
                    finished |= any(choice.get("finish_reason") for choice in event.get("choices") or ())
                    yield event
            if not finished:
                raise EngineError(f"{self.url} ended its stream before the reply was whole. See the server's log.")

    @contextlib.contextmanager
    def _request(self, method: str, route: str, body: bytes | None) -> Iterator[http.client.HTTPResponse]:
        try:
            with contextlib.closing(self._kind(self._host, self._port, timeout=_SECONDS_TO_CONNECT)) as connection:
                connection.connect()
                connection.sock.settimeout(_SECONDS_OF_SILENCE)
                connection.request(method, self._path + route, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        fix = " Pass it with --api-key." * (response.status == 401)
                        raise EngineError(f"{self.url} answered {response.status}: {_message(response.read())}{fix}")
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"No answer from {self.url}: {error}. Check the URL, and that it is ready.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EngineError(f"{self.url} does not answer as OpenAI's API does. Check the URL.") from None


def _message(body: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return body.decode(errors="replace").strip()[:_LONGEST_ERROR]
