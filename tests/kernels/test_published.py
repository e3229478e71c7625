"""`engine check` on the further published models. test_evidence.py has the first five."""

import pytest

from support import deepseek_v4, published, sparse_models, stream_models
from support.checking import CARDS, assert_compiles

# The published figures, and GPUs that hold them on each family. The largest models are tried on CDNA alone.
MODELS = {
    "DeepSeek-V3.2": (sparse_models.DEEPSEEK_V32, (16, 8, 4)),
    "DeepSeek-V4-Flash": (deepseek_v4.FLASH, (4, 2, 1, 8, 8, 8)),
    "DeepSeek-V4-Pro": (deepseek_v4.PRO, (24, 8, 4)),
    "GLM-4.5-Air": (published.GLM_4_5_AIR, (8, 2, 1, 16, 8, 16)),
    "GLM-4.7-Flash": (published.GLM_4_7_FLASH, (2, 1, 1, 4, 2, 4)),
    "GLM-5": (sparse_models.GLM_5, (32, 16, 8)),
    "GLM-5.2-FP8": (sparse_models.GLM_5_2, (16, 8, 4)),
    "GLM-5.3-Flash": (stream_models.GLM_5_3_FLASH, (16, 4, 4)),
    "Gemma 3 27B": (published.GEMMA_3_27B, (2, 1, 1, 4, 2, 4)),
    "Gemma 4 26B-A4B": (published.GEMMA_4_26B, (2, 1, 1, 4, 2, 4)),
    "Gemma 4 31B, NVFP4": (published.GEMMA_4_31B_NVFP4, (1, 1, 1, 2, 2, 2)),
    "MiniMax-M2.7": (published.MINIMAX_M2, (8, 2, 1, 16, 8, 16)),
    "MiniMax-M3": (sparse_models.MINIMAX_M3, (16, 8, 4)),
    "Ministral 3 3B": (published.MINISTRAL_3_3B, (1, 1, 1, 1, 1, 1)),
    "Qwen3.5-27B": (published.QWEN3_5_27B, (2, 1, 1, 4, 2, 4)),
    "Qwen3.5-35B-A3B": (published.QWEN3_5_35B, (2, 1, 1, 4, 2, 4)),
    "Qwen3.5-397B-A17B": (published.QWEN3_5_397B, (16, 8, 4, 40, 24, 40)),
    "Qwen3.6-27B, NVFP4": (published.QWEN3_6_27B_NVFP4, (1, 1, 1, 2, 1, 2)),
    "Qwen3.8-Flash-Next": (stream_models.QWEN_3_8_FLASH_NEXT, (8, 2, 2, 16, 8, 16)),
    "gpt-oss-120b": (published.GPT_OSS_120B, (2, 1, 1, 4, 2, 4)),
    "gpt-oss-20b": (published.GPT_OSS_20B, (1, 1, 1, 1, 1, 1)),
}


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize(
    ("model", "name", "count"),
    [(model, *each) for model, (_, gpus) in MODELS.items() for each in zip(CARDS, gpus, strict=False)],
)
def test_compiles(model, name, count, tmp_path, record_property):
    record_property("evidence", (model, name, "compiled", f"{count} × {CARDS[name]}"))
    findings = assert_compiles(MODELS[model][0], name, count, tmp_path)
    assert round(findings["host_bytes_per_replica"] / 1e9) == (102 if model == "Qwen3.8-Flash-Next" else 0)
