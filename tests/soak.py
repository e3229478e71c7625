"""Mixed traffic against a tiny model on loopback: `python tests/soak.py [REQUESTS]`. It exits with 1 on any fault.

Each valid request must get the answer that it got alone, among hang-ups, stalled readers and invalid bodies, on a
cache so small that requests are preempted all the time.
"""

import argparse
import http.client
import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from support.checkpoints import write_checkpoint
from support.servers import serve

FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-num-seqs", 16, "--max-num-batched-tokens", 64]
FLAGS += ["--block-size", 8, "--num-gpu-blocks-override", 80]
MANNERS = {"plain": 76, "hangs up": 10, "stalls": 2, "breaks off its upload": 2, "invalid": 10}
CLIENTS, REPEATS, TOLERANCE = 32, 10, 2e-4
MOST_GROWTH = 16 * 2**20  # of either process, in the second half of a run

_SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear", "grey"]}}, "required": ["sky"]}
_TOOL = {"type": "function", "function": {"name": "look", "parameters": _SCHEMA}}
_EXTRAS = [
    *[{}] * 4,
    {"top_k": 20, "top_p": 0.9},
    {"presence_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ["e", "th"]},
    {"logit_bias": {"256": 4}, "min_tokens": 3},
    {"guided_regex": "[a-f]{3}-[0-9]+"},
    {"guided_json": _SCHEMA},
    {"priority": -1},
    {"cache_salt": "other"},
]
_SPOILERS = [{"temperature": -1}, {"use_beam_search": True}, {"stop_token_ids": [999]}, {"guided_regex": "("}]
_SPOILERS += [{"min_tokens": 10**6}, {"seed": "one"}, {"metadata": json.loads("[" * 200 + "]" * 200)}]
_READ = {"text", "content", "arguments", "name", "finish_reason", "stop_reason", "token_ids", "token_logprobs"}
_READ |= {"logprob", "status", "completion_tokens", "output_tokens"}


def make_request(generator, stems):
    """A route and a body. Prompts share their starts."""
    text = generator.choice(stems)[: generator.randint(1, 200)] + str(generator.random())[: generator.randint(0, 12)]
    body = {"temperature": generator.choice([0, 0.8]), "seed": generator.getrandbits(32), **generator.choice(_EXTRAS)}
    tokens, messages = generator.randint(3, 40), [{"role": "user", "content": text}]
    route = generator.choices(["completions", "chat/completions", "responses", "messages"], [4, 4, 1, 1])[0]
    if route == "responses":
        return route, body | {"input": text, "max_output_tokens": tokens}
    if route == "messages":
        return route, body | {"messages": messages, "max_tokens": tokens}
    body |= {"max_tokens": tokens, "n": generator.choice([1, 1, 1, 2]), "return_token_ids": True}
    if route == "completions":
        return route, body | {"prompt": text, "logprobs": generator.choice([None, 2]), "echo": generator.random() < 0.2}
    if generator.random() < 0.1 and not any(key.startswith("guided") for key in body):
        body |= {"tools": [_TOOL], "tool_choice": _TOOL, "messages": [{"role": "user", "content": text[:20]}]}
    return route, {"messages": messages, "logprobs": generator.random() < 0.3} | body


def bulky_request(stems):
    """Its reply has megabytes, so that a reader that stalls does fill the socket."""
    body = {"prompt": stems[0], "n": 16, "seed": 1, "max_tokens": 8, "prompt_logprobs": 20, "return_token_ids": True}
    return "completions", body


def gist(route, raw, stream):
    """What a reply says, however it was cut into events: for each choice and field, the text or the list."""
    events = [json.loads(line[6:]) for line in raw.split(b"\n") if line.startswith(b"data: {")] if stream else []
    said = {}

    def read(value, choice=0, key=""):
        if isinstance(value, dict):
            for name, inner in value.items():
                if name == "error" and inner:
                    raise RuntimeError(inner)
                if name not in ("top_logprobs", "prompt_logprobs"):
                    read(inner, value.get("index", choice) if key == "choices" else choice, name)
        elif isinstance(value, list):
            for inner in value:
                read(inner, choice, key)
        elif key in _READ and value not in (None, ""):
            said.setdefault((choice, key), []).extend(value if isinstance(value, str) else [value])

    if route == "responses":
        read(events[-1]["response"] if stream else json.loads(raw))
    else:
        read([event for event in events if event.get("type") != "message_start"] if stream else json.loads(raw))
    return said


def same(got, alone):
    def close(a, b):
        return abs(a - b) <= TOLERANCE if isinstance(a, float) else a == b

    return got.keys() == alone.keys() and all(
        len(got[key]) == len(alone[key]) and all(map(close, got[key], alone[key])) for key in alone
    )


class Client:
    def __init__(self, server, stall_seconds):
        self._url, self._stall_seconds = server.http.base_url, stall_seconds

    def send(self, route, body, manner, generator):
        """Returns the status and the gist; neither if the client did not wait for them."""
        stream = manner == "stalls" or generator.random() < 0.5
        if stream and route.endswith("completions"):
            body = body | {"stream_options": {"include_usage": True}}
        spoilt = generator.choice([*_SPOILERS, None]) if manner == "invalid" else {}
        data = json.dumps(body | {"stream": stream} | (spoilt or {})).encode()[: -1 if spoilt is None else None]
        with closing(http.client.HTTPConnection(self._url.host, self._url.port, timeout=300)) as connection:
            connection.connect()
            if manner == "stalls":
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            headers = {"content-type": "application/json", "content-length": str(len(data))}
            broken = manner == "breaks off its upload"
            connection.request("POST", f"/v1/{route}", data[: len(data) // 2] if broken else data, headers)
            if manner == "hangs up" and stream and generator.random() < 0.7:
                connection.getresponse().read(generator.randint(0, 600))
            elif manner == "hangs up" or broken:
                time.sleep(generator.random() * 0.2)
            else:
                time.sleep(self._stall_seconds * (manner == "stalls"))
                response = connection.getresponse()
                raw = response.read()
                return response.status, gist(route, raw, stream) if response.status == 200 else raw
        return None, None


def soak(server, count, *, seed=0, stall_seconds=3):
    """Returns the figures, and the faults."""
    generator, client = random.Random(seed), Client(server, stall_seconds)
    stems = ["".join(generator.choices("abcdefgh ", k=200)) for _ in range(8)]
    requests = [bulky_request(stems), *(make_request(generator, stems) for _ in range(count // REPEATS))]
    alone = [
        client.send(route, body | {"cache_salt": f"alone {index}"}, "plain", generator)
        for index, (route, body) in enumerate(requests)
    ]
    faults = [f"alone: {each} got {answer}" for each, answer in zip(requests, alone, strict=True) if answer[0] != 200]
    processes, before = {"frontend": psutil.Process(server.process.pid), "worker": server.worker}, server.metrics()
    memory, outcomes = {name: [] for name in processes}, Counter()

    def one(number):
        own = random.Random(f"{seed} {number}")
        (manner,) = own.choices(list(MANNERS), MANNERS.values())
        index = 0 if manner == "stalls" and own.random() < 0.25 else own.randrange(1, len(requests))
        try:
            status, said = client.send(*requests[index], manner, own)
        except (OSError, RuntimeError, ValueError, http.client.HTTPException) as error:
            status, said = "failed", error
        wanted = {"invalid": 400, "plain": 200, "stalls": 200}.get(manner)
        if status != wanted or (status == 200 and not same(said, alone[index][1])):
            faults.append(f"{manner}: {requests[index]} got {status} {said}, and alone {alone[index]}")
        return f"{manner}: {status or 'no status'}"

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as threads:
        for done, outcome in enumerate(threads.map(one, range(count)), 1):
            outcomes[outcome] += 1
            for name, process in processes.items() if done % (count // 10) == 0 else ():
                memory[name].append(process.memory_info().rss)
    seconds, deadline = time.monotonic() - began, time.monotonic() + 10
    while any((left := _left(server)).values()) and time.monotonic() < deadline:
        time.sleep(0.05)
    faults += [f"{name} ends at {value}" for name, value in left.items() if value]
    faults += [server.log] * ("Traceback" in server.log)
    after, totals = server.metrics(), ("generation_tokens", "prefix_cache_hits", "num_preemptions")
    figures = {"requests": count, "seconds": round(seconds), "outcomes": dict(sorted(outcomes.items())), **left}
    figures |= {name: int(after[f"{name}_total"] - before[f"{name}_total"]) for name in totals}
    return figures | {"memory": memory}, faults


def _left(server):
    gauges, now = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"), server.metrics()
    return {name: now[name] for name in gauges} | server.http.get("/load").json()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.requests < REPEATS:
        parser.error(f"Give at least {REPEATS} requests.")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(write_checkpoint(Path(folder), "Qwen3"), *FLAGS, echo=False) as server,
    ):
        figures, faults = soak(server, arguments.requests, seed=arguments.seed)
    for name, sizes in figures.pop("memory").items():
        figures[f"MiB of the {name}, at each tenth"] = [round(size / 2**20) for size in sizes]
        faults += [f"The {name} keeps growing."] * (sizes[-1] - max(sizes[:5]) > MOST_GROWTH)
    print(*(f"{name}: {value}" for name, value in figures.items()), *faults[:10], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
