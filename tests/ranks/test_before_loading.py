"""What ranks settle before they read a weight. A plugin makes their CPUs pass for GPUs that can capture."""

import pytest

from engine import LLM, EngineError
from support import oracle
from support.checkpoints import random_prompts
from support.plugins import install

RESTARTED = "graphs: off (--enforce-eager)"
STAND_IN = """
        import os
        import sys

        import torch

        from engine.model.reference.linear import Linear
        from engine.plugin import hookimpl

        api_version = 1
        Own = type("Own", (Linear,), {"priority": 500})
        engine_quantization = hookimpl(lambda spec: Own(spec) if spec.gated else None)

        if startup := sys.modules.get("engine.worker.startup"):
            from engine.planner.plan import Plan
            from engine.worker.distributed.collectives import Collectives
            from engine.worker.replays import Replays

            def load_checkpoint(options, plan, *more, original=startup.load_checkpoint):
                used = any(each.chosen.plugin == "third" for each in plan.operations.values())
                os.write(2, f"rank {plan.parallel.rank} loads, with{'' if used else 'out'} the kernel\\n".encode())
                return original(options, plan, *more)

            startup.load_checkpoint, startup.self_test = load_checkpoint, lambda plan: None
            Plan.why_eager = property(lambda plan: "--enforce-eager" if plan.enforce_eager else plan.graph_fault)
            torch.cuda.mem_get_info = lambda _: (0, 0)
"""


@pytest.fixture
def start(tiny, tmp_path, monkeypatch, capfd):
    """Starts an engine whose ranks first run `fault`, checks its logprobs, and returns its log."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def run(fault=None, prompts=(9,), **options):
        if fault:
            install(tmp_path, "third", STAND_IN + fault)
        with LLM(tiny, device="cpu", skip_tokenizer_init=True, num_gpu_blocks_override=40, **options) as llm:
            runs = oracle.greedy(llm, random_prompts(*prompts))
        log = capfd.readouterr().err
        oracle.assert_exact(oracle.load(tiny), runs)
        return log

    return run


def test_a_crashed_capture_is_remembered_so_that_a_restart_loads_once(start):
    first = start("            Replays._record = lambda *_: os.abort()")
    assert RESTARTED in first
    assert first.count("rank 0 loads") == 2
    second = start()
    assert "GRAPHS ARE OFF: capture failed at an earlier start. The worker process crashed (Aborted)" in second
    assert second.count("rank 0 loads") == 1


def test_an_all_reduce_that_cannot_be_captured_shows_before_loading(start):
    log = start("            Replays._record = lambda *_: os.abort()", tensor_parallel_size=2)
    assert RESTARTED in log
    assert log.count("rank 0 loads") == 1


def test_one_ranks_failed_kernel_and_wrong_replay_hold_for_all(start):
    fault = """
            def self_test(plan):
                for operation in plan.operations.values():
                    if plan.parallel.rank == 1 and operation.chosen.plugin == "third":
                        operation.demote(operation.chosen.label, None, "wrong on this card")

            def record(replays, work):
                return lambda: (work(), torch.distributed.get_rank() and work.__self__._values[5].zero_())

            startup.self_test, Replays._record = self_test, record
    """
    log = start(fault, tensor_parallel_size=2)
    assert "not third/linear: rank 1 cannot use it" in log
    assert log.count("loads, without the kernel") == 2
    assert "graphs: off (a captured all-reduce gave wrong sums)" in log
    assert RESTARTED not in log


def test_a_wrong_all_to_all_costs_only_the_divided_sampling(start):
    fault = """
            Replays._record = lambda _, work: work
            Collectives.all_to_all = lambda _, out, parts: out.copy_(parts)
    """
    log = start(fault, prompts=[9] * 17, tensor_parallel_size=2)
    assert "An all-to-all gave wrong values" in log
    assert "graphs: off" not in log


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(
            """
            def all_reduce(self, partial, original=Collectives.all_reduce):
                original(self, partial.view(-1)[: 2**16])

            Collectives.all_reduce = all_reduce
            """,
            "An all-reduce of .* gave wrong sums",
            id="a backend that loses the end of a large message",
        ),
        pytest.param(
            """
            Replays._record = lambda _, work: work
            startup.load_checkpoint = lambda *_: 1 / 0
            """,
            "ZeroDivisionError",
            id="an error after the all-reduce was captured",
        ),
    ],
)
def test_other_failures_stop_the_start_and_are_not_put_down_to_graphs(start, capfd, fault, message):
    with pytest.raises(EngineError, match=message):
        start(fault, tensor_parallel_size=2)
    log = capfd.readouterr().err
    assert "loads" not in log
    assert RESTARTED not in log
