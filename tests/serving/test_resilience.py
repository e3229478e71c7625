"""No request, client or log harms the server, and it can be traced behind a proxy."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import msgspec
import psutil
import pytest
import uvicorn

from engine.config.options import ServerOptions
from engine.scheduler.request import Request
from engine.scheduler.step import Admission, Sampling, Step
from engine.server import shutdown
from engine.server.listener import bind, listen
from engine.worker.messages import Submit, pack_step, unpack_step
from support.servers import serve

HI = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--max-num-queued-reqs", 12, "--max-num-seqs", 1, "--sse-keep-alive-interval", 0.05]
    flags += ["--enable-log-requests", "--hf-overrides.max_position_embeddings", 60_000]
    flags += ["--override-generation-config.max_tokens", 3]
    with serve(tiny, "--device", "cpu", *flags, env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "1"}) as started:
        yield started


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_what_choices_share_is_sent_and_held_once():
    sampling = Sampling(logit_bias=dict.fromkeys(range(50_000), 1.0), banned=list(range(9999)))
    first = Request(id=0, prompt=[1] * 9999, max_tokens=1, grammar="a" * 9999, stop_tokens=frozenset(range(9999)))
    samplings = [msgspec.structs.replace(sampling, seed=seed) for seed in range(1024)]
    requests = [msgspec.structs.replace(first, id=own.seed, sampling=own) for own in samplings]
    requests.append(Request(id=-1, prompt=[2], max_tokens=1))
    sent = msgspec.msgpack.encode(Submit.pack(requests))
    assert len(sent) < 2**21
    received = list(msgspec.msgpack.decode(sent, type=Submit).unpack())
    assert received[-2:] == requests[-2:]
    assert received[-2].sampling.logit_bias is received[0].sampling.logit_bias
    step = Step(admissions=[Admission(0, own, [], []) for own in [*samplings[:20], Sampling()]])
    sent = msgspec.msgpack.encode(pack_step(step))
    assert len(sent) < 2**20
    assert unpack_step(msgspec.msgpack.decode(sent, type=Step)) == step


@pytest.mark.parametrize("route", ["/tokenize", "/v1/messages/count_tokens"])
def test_counting_tokens_has_a_limit(server, route):
    answer = server.http.post(route, json={"messages": [{"role": "user", "content": "1,2,3," * 2**20}]})
    assert (answer.status_code, "far more than" in answer.text) == (400, True)


def test_slow_schemas_hold_nobody_up_and_end_with_their_clients(server):
    def compilers():
        children = psutil.Process(server.process.pid).children()
        return [child for child in children if "engine.frontend.structured" in child.cmdline()]

    address = server.http.base_url.host, server.http.base_url.port
    clients = [socket.create_connection(address) for _ in range(8)]
    for index, client in enumerate(clients):
        schema = {"type": "object", "properties": {f"{index}k{key}": {} for key in range(10_000)}}
        body = json.dumps({"prompt": "a", "guided_json": schema}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
        client.sendall(head + b"content-length: %d\r\n\r\n" % len(body) + body)
    wait_until(lambda: len(compilers()) == 2)
    slow = compilers()
    assert server.http.post("/v1/completions", json={"prompt": "a", "guided_regex": "b"}).status_code == 200
    assert server.http.get("/load").json() == {"server_load": 8}
    for client in clients:
        client.close()
    wait_until(lambda: not any(child.is_running() for child in slow), 5)
    assert "Traceback" not in server.log


def test_the_queue_counts_choices_as_they_are_submitted(server):
    def send(_):
        request = server.http.build_request("POST", "/v1/completions", json=LONG | {"n": 32, "stream": True})
        return server.http.send(request, stream=True)

    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(send, range(6)))
    assert sorted(answer.status_code for answer in answers) == [200] + [429] * 5
    assert [server.http.request(*probe).status_code for probe in (("POST", "/ping"), ("HEAD", "/health"))] == [200] * 2
    for answer in answers:
        answer.close()
    wait_until(lambda: server.http.get("/load").json()["server_load"] == 0)


@pytest.mark.parametrize(("route", "event"), [("chat/completions", ": keep-alive"), ("messages", "event: ping")])
def test_a_stream_that_waits_is_kept_alive(server, route, event):
    with (
        server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}),
        server.http.stream("POST", f"/v1/{route}", json={"messages": HI, "max_tokens": 1, "stream": True}) as waiting,
    ):
        assert next(waiting.iter_lines()) == event


def test_a_request_can_be_traced_and_takes_the_operators_defaults(server):
    body = {"messages": HI, "ignore_eos": True}
    answer = server.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "trace-7"})
    assert (answer.headers["x-request-id"], answer.json()["id"]) == ("trace-7", "chatcmpl-trace-7")
    assert "Request trace-7: POST /v1/chat/completions, status 200" in server.log
    assert answer.json()["usage"]["completion_tokens"] == 3


def test_keep_alive_is_vllms_variable_and_garbage_is_logged_only_so_often(server):
    address = server.http.base_url.host, server.http.base_url.port
    with socket.create_connection(address, timeout=4) as client:  # uvicorn's own is 5 s
        client.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")
    for _ in range(30):
        with socket.create_connection(address) as client:
            client.sendall(b"garbage\r\n\r\n")
            client.recv(1)
    assert 0 < server.log.count("Invalid HTTP request") <= 10


def test_errors_name_their_cause_and_extremes_are_served(server):
    headers = {"content-type": "application/json"}
    answer = server.http.post("/v1/completions", content='{\n"prompt": "a",\n}', headers=headers)
    assert "not valid JSON, at line" in answer.json()["error"]["message"]
    for name in ("temperature", "top_p", "min_p", "repetition_penalty", "top_k"):
        for value in (1e-320, 1e-40, 1e30, 2**63):
            body = {"prompt": "abc", "temperature": 2e-5, "logprobs": 1, "logit_bias": {"64": 100}, name: value}
            assert server.http.post("/v1/completions", json=body).status_code in (200, 400), body


def test_half_a_header_is_dropped_on_a_unix_socket_too(tmp_path, monkeypatch):
    async def app(scope, receive, send):
        await asyncio.sleep(2.5)  # a request under way is not idle
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    monkeypatch.setattr(shutdown, "_SECONDS_FOR_HEADERS", 0.5)
    monkeypatch.chdir(tmp_path)
    settings = ServerOptions(uds="socket", disable_log_stats=True)
    bind(settings).close()  # leaves the file of a server that has ended
    config, guards = (
        uvicorn.Config(app, lifespan="off", log_config=None),
        SimpleNamespace(draining=False, open_requests=0),
    )
    running = shutdown.DrainingServer(config, guards, SimpleNamespace(failure=None, fail=print), settings)
    with bind(settings) as listener, ThreadPoolExecutor(1) as thread, socket.socket(socket.AF_UNIX) as idle:
        assert listen(listener, settings) == "unix:socket"
        thread.submit(running.run, [listener])
        try:
            idle.settimeout(10)
            idle.connect("socket")
            idle.sendall(b"GET / HT")
            with httpx.Client(transport=httpx.HTTPTransport(uds="socket"), trust_env=False) as client:
                assert client.get("http://server/").status_code == 204
            assert idle.recv(1) == b""
        finally:
            running.handle_exit(15, None)


@pytest.mark.parametrize("full_disk", [False, True])
def test_a_log_that_nobody_takes_blocks_nothing(full_disk):
    code = """if True:
        from engine.utils.console import log, progress
        from engine.utils.stderr import never_block_on_stderr
        never_block_on_stderr()
        with progress("Loading", 1):
            for _ in range(100):
                log.info("a" * 10_000)"""
    unread, stderr = os.pipe()
    with open(unread), open(stderr, "w") as pipe, open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.call([sys.executable, "-c", code], stderr=full if full_disk else pipe, timeout=60) == 0


def test_a_shutdown_ends_slow_work_and_tells_its_clients(tiny):
    schema = {"type": "object", "properties": {f"k{key}": {} for key in range(10_000)}}
    with serve(tiny, "--device", "cpu", "--shutdown-timeout", 0) as server, ThreadPoolExecutor(4) as clients:
        body = {"prompt": "a", "guided_json": schema}
        answers = [clients.submit(server.http.post, "/v1/completions", json=body) for _ in range(4)]
        wait_until(lambda: server.http.get("/load").json()["server_load"] == 4)
        time.sleep(0.5)
        server.process.terminate()
        assert [answer.result().status_code for answer in answers] == [503] * 4
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
