"""The large architectures on each family's kernels: interpreted in fp16, or on the GPU in bf16 with graphs."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import inprocess, oracle
from support.checkpoints import random_prompts
from support.families import assert_matches_transformers
from support.plugins import ON_GPU, SLOW_ON_CPU
from support.tiny import MODELS, Tiny

# One model for each kind of attention and of quantization. The kernel tests cross formats with families.
# test_evidence.py has every family with each of the published models.
CASES = [("cdna2", "qwen3_next"), ("cdna3", "deepseek_v3_fp8"), ("cdna2", "kimi_k25_int4")]
CASES += [("cdna3", "gpt_oss_mxfp4"), ("rdna2", "gemma4_moe")]
MORE = [("rdna2", "deepseek_v3_fp8"), ("cdna3", "mistral4_fp8"), ("cdna4", "qwen3_next_fp8"), ("rdna2", "qwen3_moe")]
CASES += [pytest.param(*case, marks=SLOW_ON_CPU) for case in (*MORE, ("rdna2", "minimax_m2"))]
RECENT = ("qwen3_5_moe_fp8", "glm4_moe", "glm4_moe_lite", "minimax_m2_fp8", "ministral3_fp8")
RECENT += ("gpt_oss", "gemma3", "gemma4")
CASES += [pytest.param(name, model, marks=pytest.mark.matrix) for name in ("cdna3", "rdna2") for model in RECENT]
CASES += [pytest.param("hopper", model, marks=pytest.mark.gpu) for model in MODELS]


@pytest.mark.parametrize(("name", "model"), CASES)
def test_matches_transformers(name, model, tmp_path):
    assert_matches_transformers(name, Tiny(model, tmp_path))


@pytest.mark.parametrize(("name", "model"), [("cdna3", "mistral4"), ("hopper", "qwen3_moe")])
def test_an_fp8_cache_costs_no_more_than_on_the_reference(name, model, tmp_path):
    tiny = Tiny(model, tmp_path)
    prompts, tokens = (random_prompts(9, 33, 150), 16) if ON_GPU else (random_prompts(5, 20), 3)
    options = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 160}
    ours, reference = (
        oracle.errors(tiny.load(), inprocess.greedy(tiny.folder, prompts, tokens, plugin=each, **options)[1]).median()
        for each in (name, "reference")
    )
    assert ours <= 2 * reference


def test_gemma_stays_finite_in_fp16_with_a_residual_beyond_its_range(tmp_path):
    tiny = Tiny("gemma3", tmp_path)
    for file in tmp_path.glob("*/*.safetensors"):
        tensors = load_file(file)
        grown = {name: each * 2**17 for name, each in tensors.items() if "post_" in name and "language" in name}
        save_file(tensors | grown, file, {"format": "pt"})
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "num_gpu_blocks_override": 160}
    runner, runs = inprocess.greedy(tiny.folder, random_prompts(30), 2, plugin="rdna2", **options)
    assert runner.plan.dtype == torch.float16
    assert not tiny.load(torch.float16)(torch.tensor([runs[0][0]])).logits.isfinite().any()
    assert oracle.errors(tiny.load(), runs).max() < 0.05
