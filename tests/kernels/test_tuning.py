import json
import re
from unittest import mock

import pytest
import torch

from engine import testing
from engine.config.options import parse_options
from engine.model.ops import batches
from engine.planner.ranking import rank
from engine.planner.selftest.pool import Pool
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.planner.tuning import run as tuning
from engine.planner.tuning import table
from engine.platform.placement import Placement
from engine.platform.registry import Registry
from engine.plugin import LinearSpec, Random
from engine.utils.errors import EngineError
from support.checking import check, model_folder, run
from support.clocks import MadeUpPool
from support.matrix import in_ci
from support.plugins import DEVICE, FAMILIES, family, target_for
from support.published import QWEN3_8B
from support.servers import serve

SPEC = LinearSpec(
    in_features=4096,
    out_features=4096,
    dtype=torch.bfloat16,
    input_dtype=torch.bfloat16,
    output_dtype=torch.bfloat16,
    residual=True,
)
# As release 0.1 writes it. Every later one must read it.
FORMAT_1 = """{"version": 1, "arch": "gfx942", "compute_units": 80, "entries": [{"kernel": "cdna3/linear",
    "spec": {"type": "LinearSpec", "in_features": 4096, "out_features": 4096, "dtype": "torch.bfloat16",
        "input_dtype": "torch.bfloat16", "output_dtype": "torch.bfloat16", "weight_format": {"kind": "dense",
        "group": 0, "block_rows": 1, "zero_points": false, "scattered": false, "fp8_inputs": false}, "bias": false,
        "norm": null, "gated": false, "residual": true},
    "choices": {"matvec": "warps=8 stages=1 rows=2 columns=4096"}}]}"""
MI300X, _, MI308X, _ = family("cdna3").family.cards


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table.path_for(MI308X).parent.mkdir(parents=True)
    return table.path_for(MI308X)


def ranked(card):
    return rank(SPEC, card, [Registry.load().plugins["cdna3"]])


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
def test_a_table_reaches_the_compiled_kernel_of_its_own_card_alone(stored, tmp_path):
    stored.write_text(FORMAT_1)
    assert [each.label for each in ranked(MI308X).candidates] == [
        "cdna3/linear (tuned)",
        "cdna3/linear",
        "reference/linear",
    ]
    assert [each.label for each in ranked(MI300X).candidates] == ["cdna3/linear", "reference/linear"]
    folder = model_folder(tmp_path, QWEN3_8B | {"num_hidden_layers": 1})
    findings = check(folder, "mi308x", "--max-num-batched-tokens", 1)
    (tile,) = (each["tile"] for each in findings["kernels"] if "4096 → 4096" in each["operation"])
    assert (tile["ROWS"], tile["COLUMNS"], tile["num_warps"]) == (2, 4096, 8)

    table.write(MI308X, table.read(MI308X))
    assert json.loads(stored.read_text())["entries"][0]["choices"] == json.loads(FORMAT_1)["entries"][0]["choices"]


def test_an_entry_with_a_norm_serves_the_gemm_whose_norm_has_moved_into_the_reduce(stored):
    stored.write_text(FORMAT_1.replace('"norm": null', '"norm": {"epsilon": 1e-6}'))
    assert ranked(MI308X).chosen.label == "cdna3/linear (tuned)"


def test_an_entry_outlives_the_absence_of_its_plugin(stored):
    foreign = {"kernel": "gone/thing", "spec": {"type": "GoneSpec", "size": 3}, "choices": {"block": "4"}}
    stored.write_text(FORMAT_1.replace('"entries": [', f'"entries": [{json.dumps(foreign)}, '), encoding="utf-16")
    tuned = table.Tuned.read(MI308X, Registry.load())
    tuned.put("cdna3/linear", SPEC, {})
    table.write(MI308X, tuned.table)
    assert json.loads(stored.read_text())["entries"] == [foreign]


def test_the_self_test_finds_a_tuned_kernel_among_those_of_other_families(stored):
    stored.write_text(FORMAT_1)
    with Pool(1, {"TRITON_INTERPRET": "0"}) as pool:
        (verdict,) = pool.run([Trial(MI308X, "cpu", SPEC, ranked(MI308X).chosen.label, 1, "compile")])
    assert not verdict.failure
    assert [dict(build.tile)["COLUMNS"] for build in verdict.builds] == [4096]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade the engine"),
        ("]}", "", "Delete it"),
        ("torch.bfloat16", "torch.nn", "not a dtype"),
        (": 80", ": 304", "was made on gfx942 with 304"),
    ],
)
def test_an_unusable_table_is_passed_over(stored, old, new, message):
    stored.write_text(FORMAT_1.replace(old, new))
    with pytest.raises(EngineError, match=message):
        table.Tuned.read(MI308X, Registry.load())
    assert ranked(MI308X).chosen.label == "cdna3/linear"


@pytest.mark.parametrize(
    ("old", "new"), [("matvec", "gone"), ("rows=2", "rows=3"), ("rows=2", "rows"), ("rows", "tall")]
)
def test_an_unusable_choice_is_refused_with_its_reason(stored, old, new):
    stored.write_text(FORMAT_1.replace(f'"{old}"', f'"{new}"').replace(f" {old}", f" {new}"))
    operation = ranked(MI308X)
    assert operation.chosen.label == "cdna3/linear"
    assert "Run `engine tune` again" in operation.refusals[0].reason


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3", "rdna2"))
def test_every_offered_choice_makes_another_kernel(name):
    plugins = [Registry.load().plugins[name]]
    for case in testing.cases(torch.float16):
        kernel = rank(case.spec, family(name).family.cards[0], plugins).chosen.kernel
        if case.name.startswith(("linear", "experts", "attention", "latent attention", "delta rule")):
            assert kernel.tunables(), case.name
        for setting in kernel.tunables():
            made = [kernel.with_tuning({setting.name: choice}).describe() for choice in setting.choices]
            assert len({kernel.describe(), *made}) == len(made) + 1 > 1, (case.name, setting.name)


def shipped_kernel(name, plugin="cdna3"):
    (case,) = (case for case in testing.cases(torch.float16) if case.name == name)
    return rank(case.spec, family(plugin).family.cards[0], [Registry.load().plugins[plugin]]).chosen.kernel


def test_the_search_turns_the_newer_choices_off_and_an_older_table_never_had_them_on():
    for name, field in (("latent attention, drafts", "sliced"), ("linear, block FP8", "narrows")):
        assert any(f"{field}=0" in choice for choice in shipped_kernel(name).tunables()[field == "narrows"].choices)
    stored = {"latent_decode.0": "warps=2 stages=1 keys=32 programs_per_unit=2 flipped=1 queries=16 depth=1024"}
    assert "sliced=True" not in shipped_kernel("latent attention, RoPE on 16").with_tuning(stored).describe()


@pytest.mark.parametrize(
    ("plugin", "case", "setting"),
    [("cdna3", "experts, block FP8", "fp8_matmul.3"), ("rdna2", "experts, int4", "matmul.3")],
)
def test_a_stored_choice_for_the_last_tile_still_reaches_the_experts(plugin, case, setting):
    tuned = shipped_kernel(case, plugin).with_tuning({setting: "warps=4 stages=1 tokens=128 rows=32 depth=128"})
    assert "tokens=128, rows=32" in tuned.describe()


def test_a_tuned_kernel_is_right():
    (case,) = (case for case in testing.cases(torch.float16) if case.name == "attention, head norm")
    kernel = rank(case.spec, target_for("cdna3"), [Registry.load().plugins["cdna3"]]).chosen.kernel
    testing.compare(kernel.with_tuning({"decode": "keys=16 warps=2 flipped=1"}), DEVICE)


def test_ranks_whose_experts_are_tuned_apart_still_route_with_the_same_tiles():
    (case,) = (case for case in testing.cases(torch.float16) if case.name == "experts, a gated shared one")
    shipped = rank(case.spec, MI300X, [Registry.load().plugins["cdna3"]]).chosen.kernel
    tuned = shipped.with_tuning({"matvec": "warps=2"}).with_tuning({"matmul.0": "depth=32"})
    assert tuned.describe() != shipped.describe()
    for router in ("_router_gemv", "_router_gemm"):
        assert getattr(tuned, router).describe() == getattr(shipped, router).describe()


def made_up_verdict(trial):
    """Each doubling of the rows halves the time, and 16 rows give wrong results."""
    rows = int(re.search(r"rows=(\d+)", trial.choices[0][1])[1]) if trial.choices else 4
    return Verdict("wrong") if rows == 16 else Verdict(seconds=1e-4 / rows)


def test_the_search_keeps_the_fastest_right_choice_for_later_starts(stored, tmp_path, capsys):
    def place(machine, registry, **_):
        return Placement(MI308X, torch.device("cuda"), registry.plugins["cdna3"])

    options = parse_options({"model": str(model_folder(tmp_path, QWEN3_8B)), "max_num_batched_tokens": 1})
    with mock.patch.multiple(
        tuning, place=place, count_children=lambda *_: 1, Pool=lambda _: MadeUpPool(made_up_verdict)
    ):
        tuning.tune_model(options, rounds=3, only="4096 → 4096")
    assert re.search(r"matvec +1 tokens +25.0 → +12.5 µs .*rows=8 .*others failed", capsys.readouterr().out)
    assert "rows=8" in ranked(MI308X).chosen.kernel.describe()


@pytest.mark.parametrize("name", ["linear, logits", "experts, int4", "attention, head norm", "delta rule"])
def test_the_calls_that_are_timed_can_be_made(name, monkeypatch):
    monkeypatch.setattr(batches, "TIMED_CONTEXT", 20)
    monkeypatch.setattr(batches, "TIMED_DECODES", 2)
    (case,) = (case for case in testing.cases(torch.float16) if case.name == name)
    kernel = rank(case.spec, target_for("cdna3"), [Registry.load().plugins["cdna3"]]).chosen.kernel
    op = Registry.load().op_for(case.spec)
    for tokens in (1, 5):
        assert [call() for call in op.timed_calls(kernel, tokens, Random(DEVICE))[:2]]


def test_tuning_needs_a_gpu(tiny):
    done = run("-m", "engine", "tune", tiny, "--device", "cpu")
    assert (done.returncode, "none is in use" in done.stderr) == (1, True)


@pytest.mark.gpu
def test_tuning_finds_better_tiles_than_another_familys_and_a_start_uses_them(tmp_path):
    folder, env = model_folder(tmp_path, QWEN3_8B | {"num_hidden_layers": 1}), {"XDG_CACHE_HOME": str(tmp_path)}
    flags = ("--plugin", "rdna2", "--max-num-batched-tokens", 16, "--max-num-seqs", 2)
    done = run("-m", "engine", "tune", folder, *flags, "--only", "4096 → 4096", "--rounds", 1, env=env)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"matmul.0 .* ([\d.]+) → +([\d.]+) µs", done.stdout).groups())
    assert after < 0.97 * before
    with serve(
        folder, *flags, "--load-format", "dummy", "--skip-tokenizer-init", "--num-gpu-blocks-override", 9, env=env
    ) as server:
        assert server.log.count("rdna2/linear (tuned), then rdna2/linear") == 1
        assert "FAILED" not in server.log
