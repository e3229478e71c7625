import json
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from support.matrix import in_ci
from support.servers import run_engine, serve

FLAGS = ("--device", "cpu", "--skip-tokenizer-init")


def test_a_dead_worker_fails_open_requests_and_the_server(tiny):
    with serve(tiny, *FLAGS) as server:
        request = {"prompt": [1], "max_tokens": 500, "n": 500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=request) as live:
            lines = live.iter_lines()
            next(lines)
            server.worker.kill()
            *_, error, done = filter(None, lines)
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(20) == 1
        assert "worker process was killed" in server.log


@pytest.mark.parametrize("how", in_ci([signal.SIGTERM, signal.SIGINT, signal.SIGKILL], signal.SIGINT))
def test_no_orphan(tiny, how):
    with serve(tiny, *FLAGS) as server, ExitStack() as streams:
        assert "tokenizer" in server.http.post("/v1/completions", json={"prompt": "text"}).json()["error"]["message"]
        worker, deadline = server.worker, time.monotonic() + 30
        if how == signal.SIGKILL:  # while decoding; the other two would wait for the request
            request = {"prompt": [1], "max_tokens": 500, "n": 500, "ignore_eos": True, "stream": True}
            lines = streams.enter_context(server.http.stream("POST", "/v1/completions", json=request)).iter_lines()
            next(lines)
            deadline = time.monotonic() + 30
        server.process.send_signal(how)
        server.process.wait(30)
        with pytest.raises(psutil.NoSuchProcess):
            while time.monotonic() < deadline:
                if worker.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(worker.pid)
                time.sleep(0.05)
        assert "Traceback" not in server.log
    if how == signal.SIGKILL:
        with serve(tiny, *FLAGS, "--port", server.http.base_url.port) as again:
            assert again.http.base_url == server.http.base_url
            assert len(again.greedy([[1]], 2)[0][1]) == 2


def test_a_port_in_use_is_reported_before_loading(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_engine("serve", tiny, "--port", taken.getsockname()[1])
    assert done.returncode == 1
    assert done.stderr.startswith("engine: Cannot listen")


def test_an_unknown_flag_is_refused(tiny):
    done = run_engine("serve", tiny, "--max-num-seq", 3)
    assert done.returncode == 2
    assert "--max-num-seq" in done.stderr


def test_bench(tiny):
    workloads = [flag for name in ("single", "prefill", "first-token") for flag in ("--workload", name)]
    done = run_engine("bench", tiny, "--device", "cpu", "--repeats", 1, "--json", *workloads)
    results = json.loads(done.stdout)
    assert results["single"]["tokens_per_second"] == pytest.approx(256 / results["single"]["seconds"][0], rel=0.01)
    assert results["prefill"] is None  # longer than this model's context
