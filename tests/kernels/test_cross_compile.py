import pytest

from support import published
from support.compiling import compile_for
from support.plugins import AMD
from support.published import QWEN3_8B

MULTIPLY = {"cdna2": "v_mfma", "cdna3": "v_mfma", "cdna4": "v_mfma", "rdna2": "v_dot2"}
KERNELS = {
    *("matvec", "matmul", "prepare_input", "finish_product", "decode", "merge_splits"),
    *("turn_and_store", "prefill", "summarize", "pick"),
}


@pytest.mark.parametrize("name", AMD)
def test_qwen3_8b_fits_lds_without_scratch(name):
    result = compile_for(name, QWEN3_8B)
    builds = result["builds"]
    assert result["plugins"] == [name]
    assert {build["name"] for build in builds} == KERNELS
    assert [(b["name"], b["scratch_bytes"]) for b in builds if b["scratch_bytes"]] == []
    assert [(b["name"], b["lds_bytes"]) for b in builds if b["lds_bytes"] > result["card"]["lds_bytes"]] == []
    for build in builds:
        assert result["card"]["arch"] in build["assembly"]
        assert build["registers"]
        if build["name"] in ("matmul", "decode", "prefill"):
            assert MULTIPLY[name] in build["assembly"], build["name"]


@pytest.mark.parametrize("size", [64, 256, 576])
@pytest.mark.parametrize("name", AMD)
def test_any_head_size_fits_lds(name, size):
    config = QWEN3_8B | {"head_dim": size, "num_hidden_layers": 1}
    result = compile_for(name, config, max_num_batched_tokens=2, block_size=24)
    assert {"decode", "prefill"} <= {build["name"] for build in result["builds"]}
    assert max(build["lds_bytes"] for build in result["builds"]) <= result["card"]["lds_bytes"]


@pytest.mark.parametrize(
    ("name", "config", "instruction"),
    [
        ("cdna2", published.KIMI_K27, "v_mfma_f32_16x16x16bf16"),
        ("cdna3", published.DEEPSEEK_R1, "_fp8_fp8"),
        ("cdna4", published.MISTRAL_SMALL_4, "_f8f6f4"),
        ("rdna2", published.QWEN3_NEXT, "v_dot2"),
    ],
)
def test_the_large_models_fit_too(name, config, instruction):
    result = compile_for(name, config, kv_cache_dtype="fp8", max_num_batched_tokens=16)
    for build in result["builds"]:
        assert (build["name"], build["scratch_bytes"]) == (build["name"], 0)
        assert build["lds_bytes"] <= result["card"]["lds_bytes"], build["name"]
    grouped = [build["assembly"] for build in result["builds"] if build["name"] == "grouped"]
    assert [instruction in assembly for assembly in grouped] == [True, True]
