"""A client that hangs up leaves nothing behind, whatever its request was doing."""

import json
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from support.servers import serve

WATCHED = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "generation_tokens_total"


@pytest.fixture(scope="module")
def server(tiny):
    # Left alone, each of these requests would take minutes.
    longer = json.dumps({"max_position_embeddings": 200_000})
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 2, "--hf-overrides", longer
    with serve(tiny, "--device", "cpu", "--skip-tokenizer-init", *flags) as started:
        yield started


def ask(server, prompt_tokens, stream):
    connection = HTTPConnection(server.http.base_url.host, server.http.base_url.port)
    body = {"prompt": [1] * prompt_tokens, "max_tokens": 99_000, "ignore_eos": True, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
    return closing(connection)


def wait_for(server, running, waiting, generated=0):
    """Returns the share of the cache in use, and the tokens generated so far."""
    deadline = time.monotonic() + 60
    while True:
        now = list(map(server.metrics().get, WATCHED))
        if now[:2] == [running, waiting] and now[3] >= generated:
            return now[2:]
        assert time.monotonic() < deadline, now
        time.sleep(0.01)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_blocks_and_gauges_return_to_zero(server, phase, stream):
    _, before = wait_for(server, 0, 0)
    with ExitStack() as clients:
        clients.enter_context(ask(server, 1 if phase == "decode" else 99_000, stream))
        used, _ = wait_for(server, 1, 0, before + 2 * (phase == "decode"))
        assert used > 0
        if phase == "queued":
            with ask(server, 1, stream):
                wait_for(server, 1, 1)
            wait_for(server, 1, 0)
    used, after = wait_for(server, 0, 0)
    assert used == 0
    assert (after > before) == (phase == "decode")
    assert "Traceback" not in server.log
