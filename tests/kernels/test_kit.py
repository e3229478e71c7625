"""The conformance kit: the bundled families pass it, and a wrong plugin does not."""

import ast
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from engine import testing
from engine.plugin import CacheSpec, PagedAttentionSpec
from support.checking import assert_sound, check, model_folder, run
from support.matrix import in_ci
from support.plugins import AMD, FAMILIES, ON_GPU, gated_product, install, target_for
from support.published import QWEN3_8B

pytestmark = pytest.mark.usefixtures("one_core")
EXAMPLE = Path(__file__).parents[2] / "examples" / "cdna1"


def assert_all_pass(outcomes):
    assert outcomes
    assert [each for each in outcomes if each.result != "passed"] == []


@pytest.mark.skipif(ON_GPU, reason="the GPU runs them")
def test_the_first_case_of_each_operation_interpreted():
    """The operations' own tests have the other shapes and families."""
    cases = {type(case.spec): case for case in reversed(testing.cases(torch.float16))}
    assert_all_pass(testing.examine("cdna3", ["interpreted"], list(cases.values())))


@pytest.mark.matrix
@pytest.mark.skipif(ON_GPU, reason="the GPU runs them")
@pytest.mark.parametrize("name", AMD)
@pytest.mark.timeout(1800)  # every arch of the family
def test_interpreted(name, record_property):
    record_property("evidence", ("The kit", name, "interpreted", ""))
    assert_all_pass(testing.examine(name, ["interpreted"]))


@pytest.mark.matrix
@pytest.mark.parametrize("name", AMD)
@pytest.mark.timeout(3600)
def test_compiled(name, record_property):
    record_property("evidence", ("The kit", name, "compiled", ""))
    assert_all_pass(testing.examine(name, ["compiled"]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_run(name, record_property):
    card = target_for(name)
    level = "run on AMD" if card.arch.startswith("gfx") else "run on Hopper"
    if name != "hopper":
        record_property("evidence", ("The kit", name, level, card.name))
    assert_all_pass(testing.examine(name, ["run"]))


@pytest.mark.parametrize("size", in_ci([64, 256, 512, 576], 512))
@pytest.mark.parametrize("name", in_ci(AMD, "rdna2"))
def test_any_head_size_fits_lds(name, size):
    cache = CacheSpec(vectors=16, size=size, page_size=24, dtype=torch.float16)
    sizes = {"heads": 32, "kv_heads": 8, "head_size": size, "rotary_size": size}
    case = testing.Case(str(size), PagedAttentionSpec(**sizes, scale=1, dtype=torch.float16, cache=cache))
    outcomes = testing.examine(name, ["compiled"], [case])
    assert outcomes
    for outcome in outcomes:
        assert outcome.result == "passed" or (size == 576 and "scratch" in outcome.detail)  # slow, but it runs


def test_a_wrong_plugin_fails(tmp_path):
    source = (
        gated_product("out[-1, -1] += out[-1].abs().max() / 10")
        .replace("if spec.gated else", "if spec.gated and spec.weight_format.kind == 'dense' else")
        .replace(".T).chunk", ".T + packed.bias).chunk")
    )
    done = run(
        "-m",
        "engine",
        "plugins",
        "--test",
        "third",
        "--level",
        "interpreted",
        "--level",
        "compiled",
        env=install(tmp_path, "third", source),
    )
    assert done.returncode == 1
    assert "FAILED, interpreted: linear, norm, bias and gate: third/product at 1 tokens: its result" in done.stdout
    assert "interpreted (CPU): 1 failed, " in done.stdout
    assert "compiled: skipped. It has no toolchain" in done.stdout


def test_a_plugin_that_refuses_every_case_fails_with_its_reasons(tmp_path):
    source = """
        from engine.plugin import Refusal, hookimpl

        api_version = 1
        engine_quantization = hookimpl(lambda target, spec: Refusal("picky", "it needs gfx1250"))
    """
    env = install(tmp_path, "third", source)
    done = run("-m", "engine", "plugins", "--test", "third", "--level", "interpreted", env=env)
    assert done.returncode == 1
    assert "of the cases: it needs gfx1250\n" in done.stdout
    assert "FAILED: it refused every case" in done.stdout


@pytest.mark.matrix
def test_a_family_that_reads_fp8_in_the_wrong_flavour_fails(tmp_path, monkeypatch):
    source = """
        from engine.plugin import hookimpl
        from engine_cdna3 import plugin

        api_version = 1
        engine_family, engine_toolchain = plugin.engine_family, plugin.engine_toolchain

        @hookimpl
        def engine_quantization(target, spec):
            kernel = plugin.engine_quantization(target, spec)
            right = kernel.pack

            def pack(weights):  # forgets to double the scales
                packed = right(weights)
                return packed._replace(matrix=(packed.matrix[0], *weights.matrix.tensors[1:]))

            kernel.pack = pack
            return kernel
    """
    install(tmp_path, "third", source)
    monkeypatch.syspath_prepend(tmp_path)
    chosen = [case for case in testing.cases(torch.bfloat16) if case.name in ("linear, block FP8", "linear, int4")]
    outcomes = testing.examine("third", ["run" if ON_GPU else "interpreted"], chosen)
    assert [each.result for each in outcomes] == ["failed", "passed"]


@pytest.mark.matrix
@pytest.mark.install
def test_the_example_installs_is_picked_and_passes(tmp_path, monkeypatch):
    site = tmp_path / "site"
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    done = run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert done.returncode == 0, done.stderr
    env = {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    findings = check(
        model_folder(tmp_path, QWEN3_8B), "mi100", "--dtype", "float16", "--max-num-batched-tokens", 16, env=env
    )
    assert_sound(findings, "cdna1")
    (own,) = (each for each in findings["kernels"] if each["name"] == "logits")
    assert own["matrix_instructions"] == ["v_mfma_f32_16x16x16f16"]

    monkeypatch.syspath_prepend(site)
    chosen = [case for case in testing.cases(torch.float16) if case.name in ("linear, logits", "attention, head norm")]
    assert_all_pass(testing.examine("cdna1", ["run" if ON_GPU else "interpreted"], chosen))


def test_the_examples_import_only_the_public_api():
    nodes = [node for path in EXAMPLE.parent.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {name for name in modules if name.partition(".")[0] in ("engine", "engine_kernels", "engine_models")}
    assert ours == {"engine.plugin", "engine.layers", "engine_kernels"}


def test_json_names_what_a_report_needs():
    done = run("-m", "engine", "plugins", "--test", "reference", "--level", "compiled", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["versions"]["torch"]) == (0, True, torch.__version__)
    assert {(each["level"], each["result"]) for each in report["outcomes"]} == {("compiled", "skipped")}
