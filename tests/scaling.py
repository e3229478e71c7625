"""Times the host's work, on a CPU and without running a model: `python tests/scaling.py`."""

import http.client
import itertools
import json
import logging
import statistics
import tempfile
import threading
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

from engine.cli.client.endpoint import Endpoint
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source
from engine.utils.console import log
from engine.utils.process import quieten_collector
from support.checkpoints import END, write_checkpoint
from support.hosting import call_of, decoding, host, reply_of, seconds
from support.servers import serve


def decode_steps(folder):
    print("One decode step, median of 300, in microseconds\n  batch context  queued  worker   frontend")
    loads = [(1, 1000, 0), (25, 1000, 0), (256, 1000, 0), (25, 100_000, 0), (25, 1000, 8000)]
    times = {load: [] for load in loads}
    with ExitStack() as stack:
        hosts = [stack.enter_context(decoding(folder, batch=b, context=c, queued=q)) for b, c, q in loads]
        for _ in range(10):  # in turns, so that a change in the machine's speed meets all alike
            for load, running in zip(loads, hosts, strict=True):
                for _ in range(30):
                    began, message, middle = time.perf_counter(), running.work(), time.perf_counter()
                    running.stream(message)
                    times[load].append((middle - began, time.perf_counter() - middle))
    for (batch, context, queued), pairs in times.items():
        worker, frontend = (1e6 * statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"{batch:7} {context:7} {queued:7} {worker:7.0f} {frontend:7.0f}")


def ten_times(folder):
    tokenizer = Tokenizer(Source(str(folder)))

    def prompts(length, count):
        with host(folder, tokens=2**20) as running:

            def job():
                for index in range(count):
                    running.submit([index % 256] * length, 4)
                running.finish()

            yield job

    def reply(tokens, **how):
        yield lambda: reply_of(tokenizer, tokens, **how)

    jobs = {
        "Prompt tokens": (100_000, lambda size: prompts(size, 1)),
        "Queued requests": (800, lambda size: prompts(100, size)),
        "Reply tokens": (20_000, lambda size: reply(tokenizer.encode("word" * (size // 4)))),
        "Reply of stray bytes": (20_000, lambda size: reply(tokenizer.encode("\x80")[1:] * size)),
        "Reply of end tokens": (20_000, lambda size: reply([END] * size)),
        "Argument bytes, streamed": (50_000, lambda size: reply(tokenizer.encode(call_of(size)[0]), tools=True)),
        "Argument bytes, whole": (
            50_000,
            lambda size: reply(tokenizer.encode(call_of(size)[0]), tools=True, stream=False),
        ),
    }
    print(f"\n{'Ten times the size':26}     size  seconds     MiB")
    for name, (usual, make) in jobs.items():
        for size in (usual, 10 * usual):
            (spent,), (peak,) = map(seconds, make(size)), map(peak_bytes, make(size))
            print(f"{name:26}{size:9} {spent:8.3f} {peak / 2**20:7.1f}")


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def beside_a_stream(folder):
    bodies = {
        "Nothing": None,
        "30 MB of text, refused": {"prompt": "word " * 6_000_000},
        "A million token ids, refused": {"prompt": [100] * 1_000_000},
        "A million bytes, cut to 100": {"prompt": "word " * 200_000, "truncate_prompt_tokens": 100},
        "A prompt of 10,000 tokens": {"prompt": [100] * 10_000},
        "Its logprobs, streamed": {"prompt": [100] * 10_000, "prompt_logprobs": 20, "stream": True},
    }
    longer = json.dumps({"max_position_embeddings": 131_072})
    print(f"\n{'Sent beside a stream':30} status  seconds  longest pause, ms")
    with serve(
        folder, "--device", "cpu", "--max-num-batched-tokens", 64, "--hf-overrides", longer, echo=False
    ) as server:
        for name, body in bodies.items():
            status, spent, pause = _disturb(server.http.base_url, body and json.dumps(body | {"max_tokens": 1}))
            print(f"{name:30} {status:6} {spent:8.2f} {1000 * pause:18.0f}")


def _disturb(url, body):
    status, arrivals = [], []

    def send():
        if body:
            connection = http.client.HTTPConnection(url.host, url.port)
            connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
            (response := connection.getresponse()).read()
        else:
            time.sleep(1)
        status.append(response.status if body else 0)

    endless = json.dumps({"prompt": [1], "max_tokens": 100_000, "ignore_eos": True, "stream": True}).encode()
    for _ in Endpoint(str(url), None).stream("/completions", endless):
        arrivals.append(time.perf_counter())
        if len(arrivals) == 1:
            threading.Thread(target=send).start()
        if status:
            break
    return status[0], arrivals[-1] - arrivals[0], max(b - a for a, b in itertools.pairwise(arrivals))


if __name__ == "__main__":
    log.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        model = write_checkpoint(Path(temporary), "Qwen3")
        quieten_collector()  # as both processes of a server do
        decode_steps(model)
        ten_times(model)
        beside_a_stream(model)
