"""A kernel, a family and a model that were written for release 0.1 run unchanged."""

from pathlib import Path

import pytest
import torch

from engine import LLM
from support import inprocess, oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.matrix import in_ci
from support.plugins import install

OLD_MODEL = {"architectures": ["OldLlama"]}


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    install(tmp_path, "old", Path(__file__).with_name("plugin_0_1.py").read_text())
    with (tmp_path / "plugin_old-1.0.dist-info" / "entry_points.txt").open("a") as file:
        file.write("mi50 = plugin_old:family\n")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("ranks", in_ci([1, 2], 2))
def test_the_model_serves_on_the_kernel(tmp_path, capfd, ranks):
    folder = write_checkpoint(tmp_path / "model", "Llama")
    options = {"hf_overrides": OLD_MODEL, "tensor_parallel_size": ranks, "max_num_batched_tokens": 32}
    with LLM(folder, device="cpu", skip_tokenizer_init=True, **options) as llm:
        runs = oracle.greedy(llm, random_prompts(1, 9, 70))
    log = capfd.readouterr().err
    assert "Plan for OldLlama" in log
    assert "old/attention on rows, then" in log
    assert "FAILED" not in log
    oracle.assert_exact(oracle.load(folder), runs)


def test_the_kernel_is_never_given_a_window(tmp_path):
    folder = write_checkpoint(
        tmp_path / "model", "Qwen2", use_sliding_window=True, sliding_window=24, max_window_layers=1
    )
    runner, runs = inprocess.greedy(folder, random_prompts(70), 4, device="cpu")
    attentions = {spec.window: each for spec, each in runner.plan.operations.items() if hasattr(spec, "window")}
    assert attentions[None].chosen.plugin == "old"
    assert "old" not in {candidate.plugin for candidate in attentions[24].candidates}
    assert [refusal.reason for refusal in attentions[24].refusals] == ["its `features` do not cover window=24"]
    oracle.assert_exact(oracle.load(folder), runs)


def test_the_family_serves(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "Llama")
    runner, runs = inprocess.greedy(
        folder, random_prompts(2, 19), 2, plugin="mi50", hf_overrides=OLD_MODEL, num_gpu_blocks_override=8
    )
    assert {each.chosen.plugin for each in runner.plan.operations.values()} == {"mi50", "old"}
    oracle.assert_within_rounding(folder, torch.float16, runs)
