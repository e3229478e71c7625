"""examples/extension, installed by pip, goes through serving, the self-test, check, tune and the kit."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, testing
from engine.config.options import parse_options
from engine.planner.selftest.verdicts import Verdict
from engine.planner.tuning import run as tuning
from engine.platform.placement import Placement, find_card
from support import inprocess, oracle
from support.checking import check, run
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.clocks import MadeUpPool
from support.plugins import ON_GPU
from support.servers import serve

pytestmark = [pytest.mark.install, pytest.mark.usefixtures("one_core")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "extension"
GROUP = 32


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    source = shutil.copytree(EXAMPLE, folder / "source")
    if ON_GPU:  # a GPU machine may have no build backend
        (info := source / "engine_extension-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: engine-extension\nVersion: 0.1.0\n")
        (info / "entry_points.txt").write_text("[engine]\nextension = engine_extension\n")
        return source
    flags = ("--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site")
    done = run("-m", "pip", "install", *flags, source)
    assert done.returncode == 0, done.stderr
    return folder / "site"


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")]))


def quantize(weight):
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).log2().ceil().exp2()  # so that bf16 holds the dequantized weights exactly
    return (groups / scales[..., None]).round().flatten(1).to(torch.int8), scales


@pytest.fixture(scope="module")
def arcee(tmp_path_factory):
    """A checkpoint in the example's int8 format, and its 16-bit twin with the same values, for transformers."""

    def round_weights(model):
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                codes, scales = quantize(weight)
                weight.copy_(codes * scales.repeat_interleave(GROUP, 1))

    plain = write_checkpoint(tmp_path_factory.mktemp("plain"), "Arcee", edit=round_weights)
    packed = shutil.copytree(plain, tmp_path_factory.mktemp("packed"), dirs_exist_ok=True)
    tensors = load_file(packed / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale"] = quantize(tensors[name])
    save_file(tensors, packed / "model.safetensors")
    settings = {"quant_method": "grouped-int8", "bits": 8, "group_size": GROUP, "ignore": ["lm_head"]}
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, plain


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_its_model_format_and_drafter_match_transformers_without_triton(arcee, monkeypatch, ranks):
    packed, plain = arcee
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with serve(packed, "--device", "cpu", "--spec-method", "bigram", "--tensor-parallel-size", ranks) as server:
        runs = server.greedy([*random_prompts(1, 40), [5, 6, 7] * 9], 40)
        assert "reference/relu2" in server.log
        assert "grouped_int8/32" in server.log
        assert server.metrics()["spec_decode_num_draft_tokens_total"] > 0
    oracle.assert_exact(oracle.load(plain), runs)


def test_its_kernels_pass_the_self_test_and_serve(arcee, capfd):
    packed, plain = arcee
    options = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4, "num_gpu_blocks_override": 32}
    with LLM(packed, skip_tokenizer_init=True, **options) as llm:
        runs = oracle.greedy(llm, random_prompts(1, 9, 70), 6)  # so that some steps mix decode and prefill rows
    log = capfd.readouterr().err
    assert "decode: extension/int8 decode on int8; prefill: reference/attention on int8" in log
    assert "extension/relu2, then reference/relu2" in log
    assert "FAILED" not in log
    assert "graphs: on" in log or not ON_GPU
    # The cache is lossy: each key and value is off by up to 0.4% of its head's largest.
    assert 1e-4 < oracle.errors(oracle.load(plain), runs).mean() < 0.02


def test_the_kit_passes_all_of_it():
    outcomes = testing.examine("extension", ["interpreted", "run"] if not ON_GPU else ["run"])
    assert [each for each in outcomes if each.result == "failed"] == []
    wanted = {"relu2, 1,100 wide", "attention, head norm", "ArceeForCausalLM: relu2 200 wide"}
    if not ON_GPU:
        wanted |= {"model builds, ArceeForCausalLM", "weight format, grouped-int8, grouped_int8/32", "drafter, bigram"}
    assert wanted <= {each.case for each in outcomes if each.result == "passed"}


@pytest.mark.matrix
def test_check_compiles_its_kernels(arcee):
    findings = check(arcee[0], "mi300x", "--max-num-batched-tokens", 4, "--spec-method", "bigram")
    assert findings["ok"]
    assert "relu2" in {kernel["name"] for kernel in findings["kernels"]}
    assert any("no kernel for grouped_int8" in line for line in findings["fallbacks"])
    findings = check(arcee[1], "mi300x", "--max-num-batched-tokens", 1)
    assert {"relu2", "int8_decode"} <= {kernel["name"] for kernel in findings["kernels"]}


def test_tune_stores_its_setting_for_later_starts(arcee, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = parse_options({"model": str(arcee[0]), "dtype": "float16"})
    if ON_GPU:
        tuning.tune_model(options, rounds=1, only="relu2")
        assert json.loads(next(tmp_path.rglob("sm_90-*.json")).read_text())["version"] == 1
        return

    def place(machine, registry, **_):
        family, card = find_card(registry, "mi210")
        return Placement(card, torch.device("cuda"), family)

    pool = MadeUpPool(lambda trial: Verdict(seconds=1e-5 if ("block", "128") in trial.choices else 1e-4))
    with mock.patch.multiple(tuning, place=place, count_children=lambda *_: 1, Pool=lambda _: pool):
        tuning.tune_model(options, rounds=1, only="relu2")
    plan = inprocess.start(arcee[0], plugin="cdna2", num_gpu_blocks_override=4).runner.plan
    (operation,) = (each for each in plan.operations.values() if each.op.name == "relu2")
    assert (operation.label, operation.kernel.describe()) == ("extension/relu2 (tuned)", "blocks of 128")
