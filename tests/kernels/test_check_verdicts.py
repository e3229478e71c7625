"""`engine check` refuses what `engine serve` would, and its advice and its last line are true."""

import json
import shutil
from unittest import mock

import pytest

from engine.cli.checking import findings as checking
from engine.cli.checking import report
from engine.cli.checking.builds import Compiled
from engine.cli.flags import engine_options, server_options
from engine.cli.main import parse
from engine.server.run import serve
from engine.utils.errors import EngineError
from support import published
from support.checking import model_folder, run
from support.plugins import install

GIB = 2**30
SMALL = published.QWEN3_8B | {"num_hidden_layers": 1}


@pytest.fixture
def check(monkeypatch):
    """`engine check` in this process, without its compiling children."""
    import triton  # noqa: F401 (so that other tests get it as they would have)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(checking, "compile_ranks", lambda *_: Compiled({}, {}))

    def check(folder, card, *flags):
        _, arguments = parse(["check", str(folder), "--gpu", card, *map(str, flags)])
        return checking.check(engine_options(arguments), server_options(arguments), card)

    return check


def refusal_of_serve(folder, *flags):
    _, arguments = parse(["serve", str(folder), "--port", "0", *flags])
    with (
        mock.patch("engine.frontend.frontend.EngineClient"),
        mock.patch("signal.signal"),
        mock.patch("engine.server.run._make_server", side_effect=AssertionError("it would serve")),
        pytest.raises(EngineError) as refused,
    ):
        serve(engine_options(arguments), server_options(arguments))
    return str(refused.value)


@pytest.mark.parametrize("only_config", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        ("--tool-call-parser", "hermez"),
        ("--reasoning-parser", "qwen9", "--skip-tokenizer-init"),
        ("--chat-template", "missing.jinja"),
        ("--chat-template", "{% if %}"),
        ("--chat-template", "{{ messages }}", "--enable-auto-tool-choice"),
        ("--default-chat-template-kwargs", '{"tokenize": true}'),
        ("--override-generation-config", '{"temperature": -1}'),
        ("--tokenizer", "./missing"),
        ("--ssl-certfile", "missing.pem"),
        ("--nnodes", "3", "--tensor-parallel-size", "2"),
    ],
    ids=" ".join,
)
def test_it_refuses_what_serve_does_in_the_same_words(check, tiny, tmp_path, flags, only_config):
    with pytest.raises(EngineError) as refused:
        check(model_folder(tmp_path, SMALL) if only_config else tiny, "mi300x", *flags)
    assert str(refused.value) == refusal_of_serve(tiny, *flags)


def test_weights_without_a_tokenizer_are_refused(check, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(EngineError) as refused:
        check(folder, "mi300x")
    assert str(refused.value) == refusal_of_serve(folder)


def test_weights_that_do_not_match_the_config_are_refused(check, tiny):
    assert check(tiny, "mi300x").unchecked == []
    layers = json.loads((tiny / "config.json").read_text())["num_hidden_layers"]
    with pytest.raises(EngineError, match=r"do not match config\.json"):
        check(tiny, "mi300x", "--hf-overrides", json.dumps({"num_hidden_layers": layers + 1}))


def test_it_says_what_a_lone_config_leaves_unchecked(check, tmp_path):
    findings = check(model_folder(tmp_path, SMALL), "mi300x", "--enable-auto-tool-choice")
    assert "so not checked: the tokenizer and the weights." in report.as_text(findings)


@pytest.mark.parametrize(
    ("replicas", "advice"),
    [
        (8, "--tensor-parallel-size 4 --data-parallel-size 2"),
        pytest.param(2, "--tensor-parallel-size 4 --data-parallel-size 1 (4 GPUs)", marks=pytest.mark.matrix),
    ],
)
def test_advice_gives_up_replicas_before_it_adds_gpus(check, tmp_path, replicas, advice):
    folder = model_folder(tmp_path, published.QWEN3_NEXT)
    lines = report.as_text(check(folder, "mi210", "-dp", replicas)).splitlines()
    assert f"on {replicas} × MI210" in lines[0]
    assert lines[-2:] == [f"  {advice}", "  an INT4 checkpoint of this model"]
    assert check(folder, "mi210", *advice.split()[:4]).problem is None


def test_no_quantized_checkpoint_is_advised_if_none_would_fit(check, tmp_path):
    findings = check(model_folder(tmp_path, SMALL | {"vocab_size": 2**21}), "rx6800")
    assert (findings.fits, findings.quantized) == (False, None)


def test_a_v620_is_taken_to_have_30_gib(check, tmp_path):
    folder = model_folder(tmp_path, published.QWEN3_8B)
    assert not check(folder, "v620", "--kv-cache-memory-bytes", 13 * GIB).fits
    assert check(folder, "w6800", "--kv-cache-memory-bytes", 13 * GIB).fits


def test_an_apu_leaves_memory_to_its_host(check, tmp_path):
    findings = check(model_folder(tmp_path, published.QWEN3_8B), "mi300a", "--gpu-memory-utilization", 1)
    assert 100 * GIB < findings.kv_bytes + findings.fullest.weight_bytes < 0.9 * 128 * GIB
    assert "MI300A's memory is also its host's" in report.as_text(findings)


@pytest.mark.usefixtures("one_core")
def test_it_fails_if_no_kernel_compiles(tmp_path):
    source = """
        import msgspec
        from engine_cdna2 import plugin as cdna2
        from engine_kernels import TritonPlugin

        api_version = 1
        card = msgspec.structs.replace(cdna2.family.cards[0], name="MI50", arch="gfx906")
        vega = TritonPlugin(msgspec.structs.replace(cdna2.family, archs=("gfx906",), cards=(card,)), cdna2.tiles)
        for name in ("family", "toolchain", "sampling"):
            globals()[f"engine_{name}"] = getattr(vega, f"engine_{name}")
    """
    folder, env = model_folder(tmp_path, SMALL), install(tmp_path, "vega", source)
    done = run("-m", "engine", "check", folder, "--gpu", "mi50", "--max-num-batched-tokens", 1, env=env)
    assert (done.returncode, "OK" in done.stdout) == (1, False)
    assert "FAILED. No kernel compiles for gfx906. The first to fail was vega/" in done.stdout
