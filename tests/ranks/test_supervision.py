import subprocess
import sys
import time

import psutil
import pytest

from support.matrix import in_ci
from support.plugins import install
from support.servers import ENGINE, run_engine, serve

FLAGS = ["--device", "cpu", "--skip-tokenizer-init", "-tp", "2"]
LONG = {"prompt": [1], "max_tokens": 500, "n": 500, "ignore_eos": True}


def misbehaving(folder, function, misdeed):
    """A plugin that makes rank 1 do this before it calls a function of torch.distributed."""
    source = f"""
        import time
        import torch.distributed as dist

        api_version = 1
        original = dist.{function}

        def changed(*arguments, **more):
            if dist.get_rank() == 1:
                {misdeed}
            return original(*arguments, **more)

        dist.{function} = changed
    """
    return install(folder, "misbehaving", source)


def assert_gone_in_5_seconds(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 5
    while any(map(running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_idle_ranks_sleep_on_loopback_and_a_dead_one_ends_the_server(tiny):
    with serve(tiny, *FLAGS) as server:
        server.greedy([[1]], 2)
        everyone = [psutil.Process(server.process.pid), *server.workers]
        addresses = {each.laddr.ip for process in everyone for each in process.net_connections("tcp")}
        assert addresses - {"::ffff:127.0.0.1"} == {"127.0.0.1"}
        before = [sum(process.cpu_times()[:2]) for process in everyone]
        time.sleep(10)
        assert all(sum(each.cpu_times()[:2]) - used < 0.2 for each, used in zip(everyone, before, strict=True))

        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as live:
            lines = live.iter_lines()
            next(lines)
            everyone[2].kill()
            *_, error, _ = filter(None, lines)
        assert "Rank 1 was killed" in error
        assert server.process.wait(60) == 1
        assert (server.log.count("Rank"), server.log.count("Traceback")) == (1, 0)
        assert_gone_in_5_seconds(everyone)


def test_a_paused_rank_fails_requests_and_health(tiny):
    with serve(tiny, *FLAGS, "--distributed-timeout-seconds", 8) as server:
        workers = server.workers
        workers[1].suspend()
        answer = server.http.post("/v1/completions", json={"prompt": [1]})
        assert (answer.status_code, answer.json()["error"]["message"][:7]) == (503, "Rank 1 ")
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(60) == 1
        assert_gone_in_5_seconds(workers)


@pytest.mark.matrix
def test_a_rank_that_misses_the_first_all_reduce_is_named(tiny, tmp_path):
    source = """
        import time
        from engine.worker.channel import WorkerChannel

        api_version = 1
        original = WorkerChannel.time_limit

        def time_limit(self, activity, seconds):
            import torch.distributed as dist

            if activity == "the first all-reduce" and dist.get_rank() == 1:
                time.sleep(999)
            return original(self, activity, seconds)

        WorkerChannel.time_limit = time_limit
    """
    flags = [*FLAGS, "--port", 0, "--distributed-timeout-seconds", 8]
    done = run_engine("serve", tiny, *flags, env=install(tmp_path, "late", source))
    assert done.returncode == 1
    assert "Rank 1 did not join the first all-reduce in 8 s" in done.stderr
    assert "NCCL_P2P_DISABLE=1" in done.stderr


def test_the_first_real_error_is_shown_once_with_its_rank(tiny, tmp_path):
    done = run_engine("serve", tiny, *FLAGS, "--port", 0, env=misbehaving(tmp_path, "all_reduce", "{}['oops']"))
    assert done.returncode == 1
    assert "Rank 1 failed" in done.stderr
    assert (done.stderr.count("Traceback"), done.stderr.count("KeyError: 'oops'")) == (1, 1)


@pytest.mark.matrix
def test_a_slow_start_is_no_failure(tiny, tmp_path):
    env = install(tmp_path, "slow", "import time\napi_version = 1\ntime.sleep(12)")
    with serve(tiny, *FLAGS, "--distributed-timeout-seconds", 8, env=env) as server:
        assert len(server.greedy([[1]], 2)[0][1]) == 2


@pytest.mark.parametrize("when", in_ci(["Plan for", "Ready in"], "Ready in"))
def test_no_rank_outlives_a_killed_parent(tiny, when):
    with subprocess.Popen([*ENGINE, "serve", tiny, *FLAGS, "--port", "0"], stderr=subprocess.PIPE, text=True) as parent:
        next(line for line in parent.stderr if when in line)
        workers = psutil.Process(parent.pid).children()
        parent.kill()
        assert len(workers) == 2
        assert_gone_in_5_seconds(workers)


def test_a_plain_script(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from engine import LLM, SamplingParams\n"
        f"llm = LLM({str(tiny)!r}, device='cpu', tensor_parallel_size=2)\n"
        "print(len(llm.generate('a', SamplingParams(top_p=0.9, ignore_eos=True))[0].outputs[0].token_ids))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "16\n"
