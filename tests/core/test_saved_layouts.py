"""The tensors that a checkpoint holds decide its layout: whatever transformers saves, loads."""

import pytest
from transformers import AutoModelForCausalLM

from engine import EngineError
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.tiny import MODELS, Tiny

UNQUANTIZED = [name for name, (_, quantize, _) in MODELS.items() if not quantize]


def run(folder, **options):
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "num_gpu_blocks_override": 8}
    return inprocess.greedy(folder, random_prompts(40), 3, device="cpu", **sizes, **options)[1]


@pytest.mark.parametrize("name", UNQUANTIZED)
def test_saved_under_the_publishers_names_and_under_transformers_own(name, tmp_path):
    model = Tiny(name, tmp_path).load()
    for original in (True, False):
        model.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        oracle.assert_exact(model, run(folder))


def test_experts_that_a_quantizer_unstacked(tmp_path):
    tiny = Tiny("mistral4_int4", tmp_path)
    oracle.assert_exact(tiny.load(), run(tiny.folder))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("original", [True, False])
def test_a_text_model_saved_without_its_wrapper(name, original, tmp_path):
    tiny = Tiny(name, tmp_path)
    AutoModelForCausalLM.from_pretrained(tiny.folder).save_pretrained(tmp_path / "text", save_original_format=original)
    oracle.assert_exact(tiny.load(), run(tmp_path / "text"))


def test_a_tied_model_saved_without_its_head(tmp_path):
    model = oracle.load(write_checkpoint(tmp_path / "whole", "Qwen3", tie_word_embeddings=True))
    model.model.save_pretrained(folder := tmp_path / "trunk")
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    oracle.assert_exact(model, run(folder))


@pytest.mark.parametrize("name", ["qwen3_5", "ministral3"])
def test_a_head_that_only_the_wrapper_ties(name, tmp_path):
    tiny = Tiny(name, tmp_path, tie_word_embeddings=True)
    oracle.assert_exact(tiny.load(), run(tiny.folder))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5_moe", {"output_gate_type": "sigmoid"}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("minimax_m2", {"attn_type_list": [0, 1]}),
        ("minimax_m2", {"sliding_window": 16}),
        ("glm4_moe", {"scoring_func": "softmax"}),
    ],
    ids=str,
)
def test_a_variant_that_would_give_wrong_results_is_refused(name, overrides, tmp_path):
    with pytest.raises(EngineError, match=next(iter(overrides))):
        run(Tiny(name, tmp_path).folder, hf_overrides=overrides)
