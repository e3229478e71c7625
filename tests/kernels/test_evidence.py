"""Each of the five models on each AMD family. `scripts/evidence.py` turns the outcomes into the manual's table."""

import time
from pathlib import Path

import pytest

from support import published
from support.checking import assert_sound, check, model_folder, run
from support.families import assert_matches_transformers
from support.plugins import AMD, ON_GPU, target_for
from support.tiny import Tiny

CARDS = {"cdna2": "MI210", "cdna3": "MI300X", "cdna4": "MI355X", "rdna2": "V620"}
# The published figures, a tiny checkpoint of that kind, and GPUs that hold it on each family.
MODELS = {
    "Qwen3-8B": (published.QWEN3_8B, None, (1, 1, 1, 1)),
    "Qwen3-Next-80B-A3B": (published.QWEN3_NEXT, "qwen3_next", (4, 2, 1, 8)),
    "Mistral Small 4": (published.MISTRAL_SMALL_4, "mistral4_fp8", (4, 1, 1, 8)),
    "DeepSeek-R1": (published.DEEPSEEK_R1, "deepseek_v3_fp8", (16, 8, 4, 32)),
    "Kimi K2.7": (published.KIMI_K27, "kimi_k25_int4", (16, 8, 4, 32)),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", AMD)
@pytest.mark.parametrize("model", MODELS)
def test_compiles(model, name, tmp_path, record_property):
    config, _, gpus = MODELS[model]
    count, began = gpus[AMD.index(name)], time.monotonic()
    record_property("evidence", (model, name, "compiled", f"{count} × {CARDS[name]}"))
    flags = ("-tp", min(count, 8), "-pp", max(count // 8, 1), "--max-model-len", 32768)
    findings = check(model_folder(tmp_path, config), CARDS[name], *flags, env={"TRITON_CACHE_DIR": str(tmp_path)})
    record_property("seconds", round(time.monotonic() - began))
    assert_sound(findings, name)


@pytest.mark.matrix
@pytest.mark.parametrize("name", AMD)
@pytest.mark.parametrize("model", MODELS)
def test_matches_transformers(model, name, tiny, tmp_path, record_property):
    card, kind = target_for(name), MODELS[model][1]
    level = "interpreted" if not ON_GPU else "run on AMD" if card.arch.startswith("gfx") else "run on Hopper"
    record_property("evidence", (model, name, level, card.name if ON_GPU else ""))
    assert_matches_transformers(name, Tiny(kind, tmp_path) if kind else tiny, routed=bool(kind))


def test_the_manuals_table_is_made_from_the_recorded_outcomes():
    assert run(Path(__file__).parents[2] / "scripts" / "evidence.py", "--verify").returncode == 0
