"""`engine bench`'s closed loop and its arithmetic, against an engine whose pace is known."""

import random
from types import SimpleNamespace

import pytest

from engine.cli import bench


class PacedReply:
    def __init__(self, prompt, params):
        self.prompt, self.tokens = prompt, 0
        self.request = SimpleNamespace(max_tokens=params.max_tokens)
        self.output = SimpleNamespace(finish_reason=None, finished=lambda: self.tokens == params.max_tokens)


class PacedEngine:
    """Gives each open request a token every 10 ms, by a clock of its own."""

    vocab_size = 100
    adapters = SimpleNamespace(named={})

    def __init__(self):
        self.now, self.replies, self.batch_sizes = 0, [], []

    def prepare(self, prompt, params, cut_to_fit):
        return [PacedReply(prompt, params)]

    def submit(self, replies):
        self.replies += replies

    def receive(self):
        self.now += 0.01
        running = [reply for reply in self.replies if not reply.output.finished()]
        self.batch_sizes.append(len(running))
        for reply in running:
            reply.tokens += 1
        return running


@pytest.mark.parametrize("name", ["chat-4", "first-token"])
def test_a_workload_keeps_its_clients_busy_and_counts_its_tokens(name, monkeypatch):
    engine, workload = PacedEngine(), bench.WORKLOADS[name]
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: engine.now))
    timing = bench.time_run(engine, workload, random.Random(0))
    assert len(engine.replies) == 20
    assert engine.batch_sizes[0] == workload.clients
    assert engine.batch_sizes == sorted(engine.batch_sizes, reverse=True)
    tokens = sum(reply.tokens if name == "chat-4" else len(reply.prompt) for reply in engine.replies)
    assert timing == pytest.approx((engine.now, tokens / engine.now, 10, 10 if name == "chat-4" else 0))
