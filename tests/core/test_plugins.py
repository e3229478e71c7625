"""Third-party plugins: good, wrong, crashing and broken."""

import json
from types import SimpleNamespace

import pytest

from engine import LLM, EngineError, testing
from engine.model.reference.sampling import Sampler
from engine.planner.ranking import rank
from engine.platform.machine import cpu
from engine.platform.registry import Plugin, Registry
from engine.plugin import Refusal, SamplingSpec, hookimpl
from support import oracle
from support.checking import model_folder
from support.checkpoints import TINY, random_prompts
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


def test_an_edit_to_another_module_of_a_plugin_is_tested_again(tiny, tmp_path, monkeypatch, capfd):
    install(tmp_path, "third", gated_product("import plugin_factor; out.mul_(plugin_factor.FACTOR)"))
    (tmp_path / "plugin_third-1.0.dist-info" / "top_level.txt").write_text("plugin_third\nplugin_factor\n")
    monkeypatch.syspath_prepend(tmp_path)
    for factor, fails in (("1", False), ("1.01", True)):
        (tmp_path / "plugin_factor.py").write_text(f"FACTOR = {factor}")
        assert ("SELF-TEST FAILED" in serve_with(tiny, capfd)) == fails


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
    archs = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1200", "sm_90"]
    assert [listed[name]["archs"][0] for name in FAMILIES] == archs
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


MISTAKES = {
    "an op that is a class": ("engine_ops", "[Op]", "was skipped: its engine_ops returned"),
    "a drafter that is text": ("engine_drafters", "['ngram']", "not an instance of DraftMethod"),
    "a format that is a dict": ("engine_weight_formats", "[{}]", "not an instance of QuantizationMethod"),
    "a second LinearSpec": ("engine_ops", "[Twin()]", "plugin reference already has an operation"),
}
PRELUDE = """
    from engine import layers
    from engine.plugin import LinearSpec, Op, Spec, hookimpl
    from engine_models.llama import build_llama

    api_version = 1

    class Twin(Op):
        name, spec_type, reference, example = "twin", LinearSpec, None, None

    class Orphan(Spec, frozen=True):
        pass

    class Own(layers.Layer):
        def load(self, reader, kernel):
            raise KeyError("lost")

    def with_layer(spec):
        return lambda config, context: (build_llama(config, context), Own(context, spec, []))[0]
"""


@pytest.mark.parametrize(("hook", "answer", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_declaration_skips_its_plugin_alone(tmp_path, monkeypatch, hook, answer, message):
    install(tmp_path, "third", f"{PRELUDE}\n    @hookimpl\n    def {hook}():\n        return {answer}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=f"Plugin third .*{message}"):
        testing.examine("third")
    assert Registry.load().skipped.keys() == {"third"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("lambda config, context: config.values['absent']", "Plugin third could not build Own: KeyError: 'absent'"),
        ("lambda config, context: None", "Plugin third could not build Own: it returned None"),
        ("with_layer(Orphan())", "Plugin third could not build Own. No installed plugin has an operation for .*Orphan"),
        ("with_layer(None)", "(?s)in plugin third.*KeyError: 'lost'"),
    ],
)
def test_a_mistake_in_a_model_names_its_plugin(tmp_path, monkeypatch, build, message):
    source = f"{PRELUDE}\n    @hookimpl\n    def engine_models():\n        return [layers.Architecture('Own', {build})]"
    install(tmp_path, "third", source)
    monkeypatch.syspath_prepend(tmp_path)
    folder = model_folder(tmp_path, TINY | {"architectures": ["Own"]})
    with pytest.raises(EngineError, match=message):
        LLM(folder, device="cpu", skip_tokenizer_init=True, load_format="dummy")
