"""Third-party plugins: good, wrong, crashing and broken."""

import json
from types import SimpleNamespace

import pytest

from engine import LLM
from engine.model.reference.sampling import Sampler
from engine.planner.ranking import rank
from engine.platform.machine import cpu
from engine.platform.registry import Plugin
from engine.plugin import Refusal, SamplingSpec, hookimpl
from support import oracle
from support.checkpoints import random_prompts
from support.plugins import FAMILIES, gated_product, install
from support.servers import run_engine


def serve_with(tiny, capfd):
    with LLM(tiny, device="cpu", skip_tokenizer_init=True) as llm:
        runs = oracle.greedy(llm, random_prompts(9))
    log = capfd.readouterr().err
    oracle.assert_exact(oracle.load(tiny), runs)
    return log


def test_a_correct_kernel_is_used_and_tested_once(tiny, tmp_path, monkeypatch, capfd):
    install(tmp_path, "third", gated_product("pass"))
    monkeypatch.syspath_prepend(tmp_path)
    first, second = serve_with(tiny, capfd), serve_with(tiny, capfd)
    assert "third/product, then reference/linear" in first
    assert "FAILED" not in first
    assert "testing kernels" in first
    assert "testing kernels" not in second


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        ("out.mul_(1.01)", "differs from the reference"),
        ("os.abort()", "crashed (Aborted)"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_failing_kernel_is_demoted(tiny, tmp_path, monkeypatch, capfd, misdeed, reason):
    install(tmp_path, "third", gated_product(misdeed))
    monkeypatch.syspath_prepend(tmp_path)
    (line,) = [line for line in serve_with(tiny, capfd).splitlines() if "SELF-TEST FAILED: third/product" in line]
    assert reason in line
    assert "using reference/linear" in line


def test_the_list_of_plugins_gives_the_reason_for_each_that_is_skipped(tmp_path):
    install(tmp_path, "future", "api_version = 99")
    install(
        tmp_path, "typo", "from engine.plugin import hookimpl\napi_version = 1\n@hookimpl\ndef engine_atention(): ..."
    )
    env = install(tmp_path, "broken", "import not_installed")
    listed = {row["name"]: row for row in json.loads(run_engine("plugins", "--json", env=env).stdout)}
    assert [listed[name]["archs"] for name in FAMILIES] == [["gfx90a"], ["gfx942"], ["gfx950"], ["gfx1030"], ["sm_90"]]
    assert sum(row["picked"] for row in listed.values()) == 1
    assert "hook API 99" in listed["future"]["skipped"]
    assert "engine_atention" in listed["typo"]["skipped"]
    assert "not_installed" in listed["broken"]["skipped"]


def test_ranking_is_by_priority_and_keeps_refusals():
    def plugin(name, answer):
        return Plugin(name, SimpleNamespace(api_version=1, engine_sampling=hookimpl(lambda spec: answer(spec))))

    def with_priority(priority):
        return type("Ranked", (Sampler,), {"priority": priority})

    plugins = [
        plugin("low", with_priority(1)),
        plugin("high", with_priority(9)),
        plugin("unwilling", lambda spec: Refusal("draw", "too few tokens")),
        plugin("raising", lambda spec: 1 / 0),
        plugin("confused", lambda spec: "yes"),
    ]
    for order in (plugins, plugins[::-1]):
        operation = rank(SamplingSpec(vocab_size=5), cpu(), order)
        assert [candidate.plugin for candidate in operation.candidates] == ["high", "low", "reference"]
        assert Refusal("unwilling/draw", "too few tokens") in operation.refusals
        assert len(operation.refusals) == 3
