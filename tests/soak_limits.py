"""Requests at each stated limit, and at their products, beside a live stream: `python tests/soak_limits.py`.

The server runs on loopback under a memory cap. It exits with 1 if a request fails, or the stream pauses for a second.
"""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from support.checkpoints import write_checkpoint
from support.servers import serve

VOCAB, CONTEXT = 65_536, 100_000
MOST_GROWTH = 2 * 2**30  # of each process's data
LONGEST_PAUSE = 1.0
FLAGS = ["--device", "cpu", "--max-num-seqs", 32, "--max-num-batched-tokens", 128]

_HI = [{"role": "user", "content": "Hi"}]
_BIAS = {"logit_bias": dict.fromkeys(range(VOCAB), 1)}
_STOPS = {"stop": [f"{index:04}" * 256 for index in range(256)]}
_BAD_WORDS = {"bad_words": [f"{index:04}" * 32 for index in range(1024)]}
_SCHEMA = {"guided_json": {"enum": [f"{index:060}" for index in range(4000)]}}
_TOOLS = [{"type": "function", "function": {"name": f"{index:0256}"}} for index in range(1024)]
_HUGE = "1,2,3," * 5_000_000
_ONE = {"prompt": "a", "max_tokens": 2}
REQUESTS = {
    "n": ("/v1/completions", _ONE | {"n": 1024}, 200),
    "prompts × n": ("/v1/completions", _ONE | {"prompt": ["a"] * 4, "n": 1024}, 200),
    "n × bias": ("/v1/completions", _ONE | _BIAS | {"n": 1024}, 200),
    "n × stop tokens": (
        "/v1/completions",
        _ONE | {"n": 1024, "stop_token_ids": list(range(1, VOCAB)), "min_tokens": 2},
        200,
    ),
    "n × allowed tokens": ("/v1/completions", _ONE | {"n": 1024, "allowed_token_ids": list(range(1, VOCAB))}, 200),
    "n × bias × stops × logprobs × schema × bad words": (
        "/v1/completions",
        _ONE | _BIAS | _STOPS | _SCHEMA | _BAD_WORDS | {"n": 1024, "logprobs": 20},
        200,
    ),
    "n × prompt logprobs": ("/v1/completions", _ONE | {"prompt": "a" * 40, "n": 128, "prompt_logprobs": 20}, 200),
    "n × a long reply × logprobs": (
        "/v1/completions",
        _ONE | {"n": 1024, "max_tokens": 90_000, "ignore_eos": True, "logprobs": 20},
        400,
    ),
    "n × a long prompt": ("/v1/completions", _ONE | {"prompt": "a" * 90_000, "n": 1024}, 400),
    "tools": ("/v1/chat/completions", {"messages": _HI, "tools": _TOOLS, "tool_choice": "required"}, 400),
    "a large body": ("/v1/completions", _ONE | {"prompt": _HUGE}, 400),
    "a large body, truncated": ("/v1/completions", _ONE | {"prompt": _HUGE, "truncate_prompt_tokens": 5}, 400),
    "a large body, counted": ("/tokenize", {"messages": [{"role": "user", "content": _HUGE}]}, 400),
    "many tokens, decoded": ("/detokenize", {"tokens": [1] * 2_000_000}, 400),
}


def write_model(folder):
    return write_checkpoint(folder, "Qwen3", vocab_size=VOCAB, max_position_embeddings=CONTEXT)


def soak_limits(server):
    """Returns each request's seconds and the neighbour's longest pause meanwhile, and the faults."""
    for process in (psutil.Process(server.process.pid), server.worker):
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MOST_GROWTH,) * 2)
    bodies = {name: json.dumps(body) for name, (_, body, _) in REQUESTS.items()}
    arrivals, done = [], threading.Event()

    def neighbour():
        body = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            for _ in stream.iter_raw():
                arrivals.append(time.monotonic())
                if done.is_set():
                    return

    (thread := threading.Thread(target=neighbour)).start()
    while not arrivals and thread.is_alive():
        time.sleep(0.01)
    figures, faults = {}, []
    try:
        for name, (route, _, wanted) in REQUESTS.items():
            first, began = len(arrivals) - 1, time.monotonic()
            answer = server.http.post(route, content=bodies[name], headers={"content-type": "application/json"})
            times = [*arrivals[first:], time.monotonic()]
            pause = max(map(float.__sub__, times[1:], times))
            figures[name] = round(times[-1] - began, 2), round(pause, 2)
            if answer.status_code != wanted or pause > LONGEST_PAUSE:
                faults.append(f"{name}: a pause of {pause:.2f} s, and {answer.status_code} {answer.text[:200]}")
    finally:
        done.set()
        thread.join()
    return figures, faults + [server.log] * ("Traceback" in server.log)


def main():
    with tempfile.TemporaryDirectory() as folder, serve(write_model(Path(folder)), *FLAGS, echo=False) as server:
        figures, faults = soak_limits(server)
    lines = [f"{name}: {seconds} s, with a longest pause of {pause} s" for name, (seconds, pause) in figures.items()]
    print(*lines, *faults, f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
