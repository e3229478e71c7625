"""One guarded server, as its operator sees it: keys, metrics, `engine chat` and `engine bench serve`."""

import io
import json
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time

import httpx
import openai
import pytest

from engine import EngineError
from engine.cli.client.endpoint import Endpoint
from engine.cli.main import parse
from engine.scheduler.stats import Stats
from engine.server.metrics import StatsLogger
from engine.utils.console import log
from support import paced
from support.checkpoints import VOCAB
from support.servers import serve

KEY, LONGEST = "key-of-the-tests", 400
ENDLESS = {"prompt": [1], "max_tokens": 400, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(f"device: cpu\nroot-path: /llm\noverride-generation-config: {{max_new_tokens: {LONGEST}}}")
    flags = "--config", config, "--disable-fastapi-docs", "--max-num-seqs", 4, "--max-body-bytes", "1M"
    with serve(tiny, *flags, env={"VLLM_API_KEY": KEY}) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


def command(*words):
    module, arguments = parse(list(map(str, words)))
    module.run(arguments)


def scrape_when(server, *, running):
    deadline = time.monotonic() + 60
    while (now := server.metrics())["num_requests_running"] != running:
        assert time.monotonic() < deadline, now
        time.sleep(0.02)
    return now


def test_the_key_guards_the_routes_and_stays_in_the_frontend(server):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        server.client.models.list()
    assert server.client.with_options(api_key=KEY).models.list().data[0].id == "model"
    paths = ("/health", "/llm/health", "/load", "/llm/v1/models")
    assert [server.http.get(path, headers={"x-api-key": ""}).status_code for path in paths] == [200, 200, 401, 401]
    assert server.http.get("/openapi.json").status_code == 404
    assert KEY not in server.log + str(server.worker.environ())


def test_limits_from_the_options(server):
    assert server.http.post("/v1/completions", json={"prompt": "a" * 5_000_000}).status_code == 413
    answer = server.http.post("/v1/completions", json=ENDLESS | {"max_tokens": 500, "stream": False}).json()
    assert answer["usage"]["completion_tokens"] == LONGEST


def test_metrics_count_what_the_clients_got(server):
    before, began = scrape_when(server, running=0), time.monotonic()
    for _ in range(2):
        server.http.post("/v1/completions", json={"prompt": [7] * 40, "max_tokens": 10, "ignore_eos": True})
    seconds, after = time.monotonic() - began, server.metrics()
    grown = {name: after[name] - before[name] for name in after}
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_success_totallength": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 18,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_bucket2560.0": 2,
        "e2e_request_latency_seconds_bucket7680.0": 2,
        "request_prompt_tokens_bucket20.0": 0,
        "request_prompt_tokens_bucket50.0": 2,
        "request_generation_tokens_bucket10.0": 2,
    }
    assert {name: grown[name] for name in expected} == expected
    parts = grown["time_to_first_token_seconds_sum"] + grown["inter_token_latency_seconds_sum"]
    assert 0 < grown["e2e_request_latency_seconds_sum"] == pytest.approx(parts)
    assert parts < seconds
    assert after["cache_config_info"] == 1


def test_gauges_rise_and_return_when_a_client_hangs_up(server):
    before = scrape_when(server, running=0)
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 100}):
        busy = scrape_when(server, running=4)
        assert 0 < busy["kv_cache_usage_perc"] < 1 < busy["num_requests_waiting"] <= 96
        assert server.http.get("/load").json() == {"server_load": 1}
    after = scrape_when(server, running=0)
    assert after["kv_cache_usage_perc"] == after["num_requests_waiting"] == 0
    assert (
        sum(after[name] - before[name] for name in ("request_success_totalabort", "request_success_totallength")) == 100
    )
    assert server.http.get("/load").json() == {"server_load": 0}


def test_the_throughput_line(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    line, now = StatsLogger(), time.monotonic()
    busy = Stats(running=2, used_blocks=1, blocks=4, generated_tokens=500, prefix_queries=10, prefix_hits=5)
    for seconds, stats in ((5, busy), (10, busy), (20, Stats(generated_tokens=500))):
        line.tick(stats, now + seconds)
    assert caplog.messages == [
        "Prompt 0.0 tokens/s, generation 50.0 tokens/s, 2 running, 0 waiting, KV cache 25.0%, prefix hits 50.0%"
    ]


def test_chat_keeps_the_conversation(server, monkeypatch, capsys):
    sent, stream = [], Endpoint.stream

    def briefly(self, route, body):
        sent.append(request := json.loads(body))
        return stream(self, route, json.dumps(request | {"max_tokens": 8, "temperature": 0}).encode())

    monkeypatch.setattr(Endpoint, "stream", briefly)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n/clear\nthree\n"))
    command("chat", "--url", server.http.base_url, "--api-key", KEY, "--system-prompt", "Be brief.", "--stats")
    client = server.client.with_options(api_key=KEY)
    answer = client.chat.completions.create(model="model", messages=sent[0]["messages"], max_tokens=8, temperature=0)
    text, printed = answer.choices[0].message.content, capsys.readouterr()
    assert [[message["content"] for message in request["messages"]] for request in sent] == [
        ["Be brief.", "one"],
        ["Be brief.", "one", text, "two"],
        ["Be brief.", "three"],
    ]
    assert "".join(filter(str.isprintable, text)) in "".join(filter(str.isprintable, printed.out))
    assert printed.err.count("tokens/s") == 3
    with pytest.raises(EngineError, match=r"401.*--api-key"):
        command("chat", "--url", server.http.base_url, "--api-key", "wrong", "-q", "hello")


def test_bench_serve_sends_prompts_of_a_set_length(server, tmp_path, capsys):
    flags = "--url", server.http.base_url, "--api-key", KEY, "--input-len", 30, "--output-len", 5, "--vocab-size", VOCAB
    command("bench", "serve", *flags, "--max-concurrency", 1, 3, "--json", "--plot", tmp_path / "curve.svg")
    levels = json.loads(capsys.readouterr().out)["levels"]
    counts = [(level["completed"], level["prompt_tokens"], level["output_tokens"]) for level in levels]
    assert counts == [(4, 120, 20), (12, 360, 60)]
    assert "Time to first token" in (tmp_path / "curve.svg").read_text()
    command("bench", "serve", *flags, "--max-concurrency", 2, "--input-len", 3, "--endpoint", "/v1/chat/completions")
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["2", "8"]
    with socket.socket() as closed, pytest.raises(EngineError, match="No answer from"):
        closed.bind(("127.0.0.1", 0))
        command("bench", "serve", "--port", closed.getsockname()[1], "--host", "127.0.0.1")


def test_bench_serve_takes_a_recipes_flags(server, tmp_path):
    recipe = """--backend vllm --model org/other --served-model-name model --dataset-name random --random-input-len 10
        --random-output-len 4 --random-range-ratio 0.5 --random-prefix-len 32 --num-prompts 11 --request-rate 20
        --burstiness inf --ignore-eos --trust-remote-code --seed 0 --save-result --result-filename a.json"""
    flags = "--url", server.http.base_url, "--api-key", KEY, "--vocab-size", VOCAB, "--result-dir", tmp_path
    command("bench", "serve", *recipe.split(), *flags)
    (level,) = json.loads((tmp_path / "a.json").read_text())["levels"]
    assert (level["completed"], level["cached_tokens"]) == (11, 11 * 32)
    assert level["seconds"] >= 0.5
    assert 11 * 37 < level["prompt_tokens"] < 11 * 47
    assert level["prompt_tokens"] != 11 * 42


@pytest.mark.parametrize("keeps_up", [False, pytest.param(True, marks=pytest.mark.matrix)])  # needs an idle machine
def test_bench_serve_measures_a_known_pace(capsys, keeps_up):
    with subprocess.Popen([sys.executable, paced.__file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            flags = "--url", f"127.0.0.1:{int(process.stdout.readline())}", "--model", "paced", "--input-len", 8
            command(
                "bench", "serve", *flags, "--output-len", 50, "--max-concurrency", 64, "--num-prompts", 64, "--json"
            )
            with pytest.raises(EngineError, match="before the reply was whole"):
                command("bench", "serve", *flags, "--output-len", 1, "--extra-body", '{"break_off": true}')
        finally:
            process.kill()
    (level,) = json.loads(capsys.readouterr().out)["levels"]
    assert level["output_tokens"] == 64 * 50
    first, each = (level[name]["mean"] / 1000 for name in ("time_to_first_token_ms", "time_per_output_token_ms"))
    # A busy machine makes tokens late, and never early.
    assert first >= paced.FIRST_SECONDS
    assert paced.FIRST_SECONDS + 49 * paced.BETWEEN_SECONDS - 1e-3 <= first + 49 * each <= level["seconds"]
    if keeps_up:
        assert first < 3 * paced.FIRST_SECONDS
        assert each == pytest.approx(paced.BETWEEN_SECONDS, rel=0.3)
        assert level["client_cpu_share"] * level["seconds"] / level["output_tokens"] < 1 / 5000


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_sigterm_drains_a_server_that_speaks_https(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1")
    subprocess.run([*request, "-keyout", key, "-out", certificate], capture_output=True, check=True)
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--shutdown-timeout", 4, "--max-num-seqs", 2
    with serve(tiny, "--device", "cpu", "--skip-tokenizer-init", *flags) as server:
        trusting = ssl.create_default_context(cafile=certificate)
        client = httpx.Client(base_url=server.http.base_url, verify=trusting, trust_env=False, timeout=60)
        address = "127.0.0.1", client.base_url.port
        stalled = trusting.wrap_socket(socket.create_connection(address), server_hostname=address[0])
        stalled.send(b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: 9\r\n\r\n{")
        with (
            client.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 40}) as short,
            client.stream("POST", "/v1/completions", json=ENDLESS | {"n": 500}) as long,
        ):
            for process in (server.worker, server.process):  # as systemd does
                process.send_signal(signal.SIGTERM)
            while client.get("/health").status_code != 503:
                time.sleep(0.02)
            assert client.post("/v1/completions", json=ENDLESS).status_code == 503
            (*_, ended, _), (*_, cut, done) = (filter(None, each.iter_lines()) for each in (short, long))
        assert '"finish_reason":"length"' in ended
        assert ("shut down" in cut, done) == (True, "data: [DONE]")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        stalled.close()
