"""Each of the five models on each AMD family. `scripts/evidence.py` turns the outcomes into the manual's table."""

import importlib.util
import json
import time
from pathlib import Path

import pytest
import torch

from engine import testing
from support import published
from support.checking import CARDS, assert_compiles, run
from support.families import assert_matches_transformers
from support.plugins import ON_GPU, target_for
from support.tiny import Tiny

AMD = list(CARDS)
# The published figures, a tiny checkpoint of that kind, and GPUs that hold it on each family.
MODELS = {
    "Qwen3-8B": (published.QWEN3_8B, None, (1, 1, 1, 1, 1, 1)),
    "Qwen3-Next-80B-A3B": (published.QWEN3_NEXT, "qwen3_next", (4, 2, 1, 8, 4, 8)),
    "Mistral Small 4": (published.MISTRAL_SMALL_4, "mistral4_fp8", (4, 1, 1, 8, 4, 8)),
    "DeepSeek-R1": (published.DEEPSEEK_R1, "deepseek_v3_fp8", (16, 8, 4, 40, 24, 32)),
    "Kimi K2.7": (published.KIMI_K27, "kimi_k25_int4", (16, 8, 4, 32, 16, 32)),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", AMD)
@pytest.mark.parametrize("model", MODELS)
def test_compiles(model, name, tmp_path, record_property):
    config, _, gpus = MODELS[model]
    count, began = gpus[AMD.index(name)], time.monotonic()
    record_property("evidence", (model, name, "compiled", f"{count} × {CARDS[name]}"))
    assert_compiles(config, name, count, tmp_path, env={"TRITON_CACHE_DIR": str(tmp_path)})
    record_property("seconds", round(time.monotonic() - began))


@pytest.mark.matrix
@pytest.mark.parametrize("name", AMD)
@pytest.mark.parametrize("model", MODELS)
def test_matches_transformers(model, name, tiny, tmp_path, record_property):
    card, kind = target_for(name), MODELS[model][1]
    level = "interpreted" if not ON_GPU else "run on AMD" if card.arch.startswith("gfx") else "run on Hopper"
    record_property("evidence", (model, name, level, card.name if ON_GPU else ""))
    assert_matches_transformers(name, Tiny(kind, tmp_path) if kind else tiny, routed=bool(kind))


_spec = importlib.util.spec_from_file_location("evidence", Path(__file__).parents[2] / "scripts" / "evidence.py")
evidence = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(evidence)


def test_the_manuals_table_is_made_from_the_recorded_outcomes():
    assert run(evidence.__file__, "--verify").returncode == 0


def add_report(record, folder, card, failed=(), last_rows=(), **changes):
    rows = [
        {"case": case.name, "level": "run", "result": "failed" if case.name in failed else "passed"}
        for case in testing.cases(torch.bfloat16)
    ]
    report = {"version": 1, "quick": False, "complete": True, "plugin": "cdna3", "kit": {"rows": [*rows, *last_rows]}}
    (path := folder / "report.json").write_text(
        json.dumps(report | {"device": {"name": card, "arch": "gfx942"}} | changes)
    )
    evidence.add_card(record, path)
    return {model: families["cdna3"].get("run on AMD") for model, families in record.items()}


def test_every_model_is_given_cases_that_the_kit_has():
    names = [case.name for case in testing.cases(torch.bfloat16)]
    assert evidence.MODEL_CASES.keys() == MODELS.keys()
    prefixes = {prefix for each in evidence.MODEL_CASES.values() for prefix in each}
    assert [prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names)] == []


def test_reports_fill_the_amd_column_card_by_card(tmp_path):
    record = {"Qwen3-8B": {"cdna3": {"run on AMD": "MI300X"}}}
    add_report(record, tmp_path, "MI300X")
    column = add_report(record, tmp_path, "", failed=["delta rule"])  # some ROCm builds give no name
    assert column["The kit"] == "MI300X, gfx942 (**failed**)"
    assert column["Qwen3-Next-80B-A3B"] == "MI300X (kernels), gfx942 (**failed**)"
    assert column["Qwen3-8B"] == "MI300X, gfx942 (kernels)"
    assert add_report(record, tmp_path, "")["The kit"] == "MI300X, gfx942"


def test_a_report_from_hopper_is_no_run_on_amd(tmp_path):
    record = {}
    add_report(record, tmp_path, "", device={"name": "NVIDIA H200", "arch": "sm_90"})
    assert record == {"The kit": {"cdna3": {"run on Hopper": "NVIDIA H200"}}}


@pytest.mark.parametrize(
    "changes",
    [
        {"quick": True},
        {"complete": False},
        {"version": 2},
        {"last_rows": [{"error": "It ran out of time."}]},
        {"kit": {"rows": [{"case": "sampling", "level": "interpreted", "result": "passed"}]}},
    ],
)
def test_a_partial_report_is_no_evidence(tmp_path, changes):
    with pytest.raises(SystemExit, match="whole kit"):
        add_report({}, tmp_path, "MI300X", **changes)
