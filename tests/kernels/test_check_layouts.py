"""`engine check`'s comparison of layouts, and the layouts that make room for long contexts."""

import pytest

from engine.cli.checking import layouts
from engine.cli.checking.setup import Setup
from engine.config.options import Options
from engine.platform.registry import Registry
from support import published
from support.checking import assert_sound, check, model_folder

SPREAD = "--data-parallel-size 8 --enable-expert-parallel"


def test_r1_on_eight_gpus_trades_one_requests_speed_for_cache():
    options = Options(model="", tensor_parallel_size=8, max_model_len=65536)
    found = {
        each.flags: each for each in layouts.compare(Setup(options, "mi300x", published.DEEPSEEK_R1), Registry.load())
    }
    plain, spread = found["--tensor-parallel-size 8"], found[SPREAD]
    assert plain.kv_tokens // 65536 == 20
    assert found["--tensor-parallel-size 8 --decode-context-parallel-size 8"].kv_tokens > 7 * plain.kv_tokens
    assert spread.kv_tokens > 5 * plain.kv_tokens
    assert spread.one_request < plain.one_request / 3
    assert spread.full_cache > 5 * plain.full_cache
    assert list(found.values()) == sorted(found.values(), key=lambda each: -each.kv_tokens)


@pytest.mark.matrix
def test_r1_passes_with_spread_experts(tmp_path):
    flags = [*SPREAD.split(), "--max-model-len", 65536, "--kv-offloading-size", 100]
    findings = check(model_folder(tmp_path, published.DEEPSEEK_R1), "mi300x", *flags)
    assert_sound(findings, "cdna3")
    assert (findings["gpus"], findings["layouts"]) == (8, [])
    assert findings["host_kv_tokens"] == 100 * 2**30 // (61 * 576 * 2 * 16) * 16


@pytest.mark.matrix
def test_r1_passes_with_context_parallelism(tmp_path):
    findings = check(model_folder(tmp_path, published.DEEPSEEK_R1), "mi300x", "-tp", 8, "-dcp", 8)
    assert_sound(findings, "cdna3")
    assert findings["kv_tokens"] > 7 * 21 * 65536
