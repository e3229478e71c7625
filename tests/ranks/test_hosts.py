"""Two "hosts": separate launches on loopback."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support import oracle
from support.checkpoints import random_prompts
from support.servers import ENGINE, run_engine, serve
from support.tiny import Tiny

FLAGS = ["--device", "cpu", "--skip-tokenizer-init"]


@pytest.fixture
def port():
    """A port that stays bound, so that no other process is given it. A server can still listen on it."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@contextmanager
def launched(command):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_with_flags(tiny, port):
    flags = [*FLAGS, "-tp", 2, "--nnodes", 2, "--master-port", port]
    with launched([*ENGINE, "serve", tiny, *flags, "--node-rank", 1]) as second:
        with serve(tiny, *flags) as server:
            runs = server.greedy(random_prompts(3, 40), 6)
        assert second.wait(60) == 0
    oracle.assert_exact(oracle.load(tiny), runs)


@pytest.mark.matrix
def test_experts_spread_over_two_hosts(tmp_path, port):
    tiny = Tiny("deepseek_v3", tmp_path)
    flags = [*FLAGS, "-dp", 2, "--enable-expert-parallel", "--nnodes", 2, "--master-port", port]
    with launched([*ENGINE, "serve", tiny.folder, *flags, "--node-rank", 1]), serve(tiny.folder, *flags) as server:
        runs = server.greedy(random_prompts(3, 40, 9), 6)
    oracle.assert_exact(tiny.load(), runs)


@pytest.mark.matrix
def test_a_cache_sharded_over_two_hosts(tmp_path, port):
    tiny = Tiny("deepseek_v3", tmp_path, num_attention_heads=4, num_key_value_heads=4)
    flags = [*FLAGS, "-tp", 2, "-dcp", 2, "--nnodes", 2, "--master-port", port]
    with launched([*ENGINE, "serve", tiny.folder, *flags, "--node-rank", 1]), serve(tiny.folder, *flags) as server:
        runs = server.greedy(random_prompts(3, 40, 9), 6)
    oracle.assert_exact(tiny.load(), runs)


@pytest.mark.matrix
def test_under_torchrun(tiny, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={port}")
    with (
        launched([*torchrun, "--node-rank=1", "-m", "engine", "serve", tiny, *FLAGS, "-pp", 2]),
        serve(tiny, *FLAGS, "-pp", 2, engine=[*torchrun, "--node-rank=0", "-m", "engine"]) as server,
    ):
        runs = server.greedy(random_prompts(3, 40), 6)
    oracle.assert_exact(oracle.load(tiny), runs)


def test_hosts_that_disagree_both_say_so(tiny, port):
    command = ["serve", tiny, *FLAGS, "-tp", 2, "--port", 0, "--nnodes", 2, "--master-port", port]
    with launched([*ENGINE, *command, "--node-rank", 1, "--block-size", 8]) as second:
        first = run_engine(*command)
        assert (first.returncode, second.wait(60)) == (1, 1)
        for log in (first.stderr, second.stderr.read()):
            assert "Host 1 has --block-size 8, and host 0 has 16" in log


def test_a_host_that_never_comes(tiny, port):
    flags = ["-tp", 2, "--port", 0, "--nnodes", 2, "--master-port", port, "--distributed-timeout-seconds", 1]
    assert "No host with --node-rank 1 came" in run_engine("serve", tiny, *FLAGS, *flags).stderr


@pytest.mark.matrix
def test_two_hosts_with_one_number(tiny, port):
    command = ["serve", tiny, *FLAGS, "-dp", 3, "--port", 0, "--nnodes", 3, "--master-port", port]
    other = [*ENGINE, *command, "--node-rank", 1]
    with launched(other) as second, launched(other) as third:
        logs = [run_engine(*command).stderr, second.stderr.read(), third.stderr.read()]
    assert all("Two hosts have --node-rank 1" in log for log in logs)
