"""The guards, around a route that echoes its body."""

import asyncio
import json
import random
import socket

import httpx
import pytest
from fastapi import FastAPI, Request, Response

from engine.config.options import ServerOptions
from engine.server.listener import bind
from engine.server.middleware import DEEPEST_JSON, Guards
from engine.server.nesting import Nesting
from engine.server.run import with_cors


class Guarded:
    def __init__(self, **options):
        app, settings = FastAPI(), ServerOptions(**options)
        self.reached, self.replies, self.hold = 0, 0, None

        @app.api_route("/v1/echo", methods=["GET", "POST"])
        @app.get("/health")
        async def echo(request: Request):
            self.reached += 1
            if self.hold:
                await self.hold.wait()
            return Response(await request.body())

        self.guards = Guards(app, settings, lambda: self.replies)
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(with_cors(self.guards, settings)))

    def send(self, method="POST", path="/v1/echo", **request):
        return self.client.request(method, f"http://server{path}", **request)

    def __call__(self, *route, **request):
        return asyncio.run(self.send(*route, **request))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer one"}, 200),
        ({"authorization": "bearer two"}, 200),
        ({"x-api-key": "two"}, 200),
        ({"x-api-key": "placeholder", "authorization": "Bearer one"}, 200),
        ({}, 401),
        ({"authorization": "Bearer "}, 401),
        ({"authorization": "Basic one"}, 401),
        ({"authorization": "Bearer on"}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_keys(headers, status):
    server = Guarded(api_key=["one", "two"])
    assert server(headers=headers).status_code == status
    assert server.reached == (status == 200)


def test_only_health_is_open_with_or_without_the_root_path():
    server = Guarded(api_key=["one"], root_path="llm/")
    for prefix in ("", "/llm"):
        assert server("GET", f"{prefix}/health").status_code == 200
        assert server("GET", f"{prefix}/v1/echo", headers={"x-api-key": "one"}).status_code == 200
        for path in ("/v1/echo", "/docs", "/openapi.json", "/healthy", "/health/more", "/llm/llm/health"):
            assert server("GET", prefix + path).status_code == 401


def test_a_large_body_is_refused_without_being_read():
    server, sent = Guarded(max_body_bytes=1000), []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 100

    assert server(content=b"1" * 1000).content == b"1" * 1000
    assert server(content=endless(), headers={"content-length": "1001"}).status_code == 413
    assert not sent
    assert "--max-body-bytes" in server(content=endless()).json()["error"]["message"]
    assert (len(sent), server.reached, server.guards.open_requests) == (11, 1, 0)


def test_a_stalled_upload_gives_up_its_place(monkeypatch):
    monkeypatch.setattr("engine.server.middleware._SECONDS_FOR_A_PIECE", 0.05)
    server = Guarded(max_num_queued_reqs=1)

    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    assert server(content=stalling()).status_code == 408
    assert server(content=b"{}").status_code == 200


@pytest.mark.parametrize(("piece", "status"), [(1, 408), (4096, 200)])
def test_an_upload_may_be_slow_but_not_trickle(monkeypatch, piece, status):
    monkeypatch.setattr("engine.server.middleware._SECONDS_FOR_A_PIECE", 0.5)

    async def pieces():
        for _ in range(40):
            yield b" " * piece
            await asyncio.sleep(0.02)

    assert Guarded()(content=pieces()).status_code == status


def test_a_client_that_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr("engine.server.listener._SECONDS_UNREAD", 1)
    with bind(ServerOptions(port=0)) as listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            accepted.settimeout(20)
            with pytest.raises(OSError, match="Connection timed out"):
                accepted.sendall(bytes(2**26))


def test_deep_json_is_refused():
    server, deepest = Guarded(), "[" * DEEPEST_JSON + "]" * DEEPEST_JSON
    assert server(content=deepest).status_code == 200
    assert server(json={"prompt": '\\"' + "[{" * 1000}).status_code == 200
    assert "nests" in server(content=f"[{deepest}]").json()["error"]["message"]
    assert "UTF-8" in server(content="[]".encode("utf-16")).json()["error"]["message"]


def test_depth_is_right_in_any_pieces():
    generator = random.Random(0)

    def make(depth):
        text = "".join(generator.choices('\\\\""[]{}aé\n', k=generator.randrange(6)))
        if not depth:
            return text
        inner = [make(0), make(depth - 1), make(generator.randrange(min(depth, 2)))]
        return inner if generator.random() < 0.5 else {f"{index}{text}": each for index, each in enumerate(inner)}

    for depth in [*range(12)] * 20:
        body, nesting = json.dumps(make(depth), ensure_ascii=depth % 2).encode(), Nesting()
        while body:
            cut = generator.randrange(9)
            nesting.add(body[:cut])
            body = body[cut:]
        assert nesting.deepest == depth


def test_a_full_queue_refuses_at_once_and_recovers():
    server = Guarded(max_num_queued_reqs=2)

    async def crowd():
        server.hold = asyncio.Event()
        held = asyncio.gather(server.send(), server.send())
        while server.reached < 2:
            await asyncio.sleep(0)
        refused = await server.send()
        server.hold.set()
        return [*await held, refused, await server.send()]

    answers = asyncio.run(crowd())
    assert [answer.status_code for answer in answers] == [200, 200, 429, 200]
    assert answers[2].headers["retry-after"] == "1"
    server.replies = 2  # as from one request with two prompts
    assert (server().status_code, server("GET", "/health").status_code) == (429, 200)


def test_cors_is_off_unless_an_origin_is_named():
    def allowed(server, origin):
        preflight = server("OPTIONS", headers={"origin": origin, "access-control-request-method": "POST"})
        answers = preflight, server(headers={"origin": origin})
        return [answer.headers.get("access-control-allow-origin") for answer in answers]

    assert allowed(Guarded(), "https://a.example") == [None, None]
    server = Guarded(allowed_origins=["https://a.example"], api_key=["one"])
    assert allowed(server, "https://a.example") == ["https://a.example"] * 2
    assert allowed(server, "https://b.example") == [None, None]
