"""The Radeon families: the matrix instructions (WMMA) in their assembly, and their registers."""

import pytest
import torch

from engine import testing
from engine.plugin import CacheSpec, Norm, PagedAttentionSpec
from support import published
from support.checking import assert_sound, check, instructions, model_folder

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BF16 = "v_wmma_f32_16x16x16_bf16"


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("card", "plugin", "gemm"),
    [
        pytest.param("Radeon RX 7900 XTX", "rdna3", BF16, marks=pytest.mark.matrix),
        ("R9700", "rdna4", "v_wmma_f32_16x16x16_fp8_fp8"),
    ],
)
def test_an_fp8_model_uses_wmma(tmp_path, card, plugin, gemm):
    folder = model_folder(tmp_path, published.QWEN3_8B | {"num_hidden_layers": 1, "quantization_config": FP8})
    findings = check(folder, card, "--max-num-batched-tokens", 16)
    assert_sound(findings, plugin)
    assert any(gemm in each["matrix_instructions"] for each in findings["kernels"])
    assert all(BF16 in each for kernel in ("prefill", "decode") for each in instructions(findings, kernel))


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
def test_heads_of_256_with_an_fp8_cache_and_drafts_are_right_and_do_not_spill_on_rdna3():
    cache = CacheSpec(vectors=2, size=256, page_size=16, dtype=torch.float8_e4m3fn)
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 256, "rotary_size": 256, "window": 64, "drafts": 3}
    spec = PagedAttentionSpec(**sizes, scale=1 / 16, dtype=torch.bfloat16, cache=cache, head_norm=Norm(1e-6))
    outcomes = testing.examine("rdna3", ["interpreted", "compiled"], [testing.Case("wide", spec)])
    assert [each for each in outcomes if each.result != "passed"] == []


@pytest.mark.matrix
def test_wide_mla_heads_and_dense_experts_do_not_spill_on_rdna2(tmp_path):
    folder = model_folder(tmp_path, published.GLM_4_7_FLASH | {"num_hidden_layers": 2})
    assert_sound(check(folder, "v620", "-tp", 4, "--max-model-len", 8192), "rdna2")
