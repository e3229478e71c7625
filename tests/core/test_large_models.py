"""The MoE, latent and hybrid architectures on the reference plugin, and their full-size plans."""

import pytest
import torch

from engine import LLM, SamplingParams
from engine.config.options import Options
from engine.layers import Config
from engine.planner.plan import make_plan
from engine.platform.placement import Placement
from engine.platform.registry import Registry
from support import oracle, published
from support.checkpoints import random_prompts
from support.matrix import in_ci
from support.mixed import assert_prompt_logprobs
from support.plugins import FAMILIES
from support.tiny import MODELS, Tiny


def start(tiny, **options):
    return LLM(tiny.folder, device="cpu", skip_tokenizer_init=True, **options)


def cached(llm, prompt):
    return llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))[0].num_cached_tokens


IN_CI = ["deepseek_v3_fp8", "kimi_k25_int4", "qwen3_5_moe_fp8", "gpt_oss_mxfp4", "gemma4_moe"]


@pytest.mark.parametrize("name", in_ci(MODELS, *IN_CI))
def test_alone_batched_chunked_cached_and_preempted(name, tmp_path, capfd):
    tiny, prompts = Tiny(name, tmp_path), random_prompts(70, 1, 15, 17, 30)
    with start(tiny, max_num_batched_tokens=16, block_size=8, num_gpu_blocks_override=15) as llm:
        runs = oracle.greedy(llm, prompts[:1])
        assert cached(llm, prompts[0]) == 64
        runs += oracle.greedy(llm, prompts, tokens=30)
    assert "preempted" in capfd.readouterr().err
    oracle.assert_exact(tiny.load(), runs)


@pytest.mark.parametrize(("name", "reused"), [("deepseek_v3", [0, 144, 128]), ("qwen3_next", [0, 144, 0])])
def test_prompts_that_arrive_together_share_their_start(name, reused, tmp_path):
    tiny, (first, other) = Tiny(name, tmp_path), random_prompts(150, 20)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    with start(tiny) as llm:
        results = llm.generate([{"prompt_token_ids": each} for each in (first, first, first[:140] + other)], params)
    assert [result.num_cached_tokens for result in results] == reused
    oracle.assert_exact(tiny.load(), list(map(oracle.as_run, results)))


def test_a_hybrid_resumes_from_saved_states(tmp_path):
    tiny, (first, more, other) = Tiny("qwen3_next", tmp_path), random_prompts(70, 20, 9)
    with start(tiny) as llm:
        runs = oracle.greedy(llm, [first], tokens=200)
        later_turn = first + runs[0][1] + more
        for prompt, reused in [
            (first + more, 64),
            (first[:47] + other, 0),  # its pages are there, but no state was saved where it branches off
            (first[:33] + more, 32),  # the request before has saved one
            (first[:49] + other, 32),
            (first[:48] + more, 48),
            (later_turn, 256),
        ]:
            params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
            (result,) = llm.generate({"prompt_token_ids": prompt}, params)
            assert result.num_cached_tokens == reused
            runs.append(oracle.as_run(result))
        (scored,) = llm.generate({"prompt_token_ids": first + more}, SamplingParams(max_tokens=1, prompt_logprobs=2))
    oracle.assert_exact(tiny.load(), runs)
    assert_prompt_logprobs(tiny.load(), scored, 2)


def test_mistrals_softmax_scale_can_be_transformers(tmp_path):
    tiny = Tiny("mistral4", tmp_path)
    with start(tiny, hf_overrides={"yarn_softmax_scale": True}) as llm:
        oracle.assert_exact(tiny.load(sharpened=True), oracle.greedy(llm, random_prompts(40)))


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_an_fp8_cache_is_a_quarter_the_size_and_close(name, tmp_path, capfd):
    tiny = Tiny(name, tmp_path)
    with start(tiny, kv_cache_dtype="fp8", kv_cache_memory_bytes=2**20) as llm:
        errors = oracle.errors(tiny.load(), oracle.greedy(llm, random_prompts(5, 60)))
    assert 1e-3 < errors.median() < 0.1
    entry_bytes = 2 * (128 if name == "qwen3_moe" else 80)
    assert f"KV cache: {2**20 // (16 * entry_bytes) * 16} tokens" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "kimi_k25_int4", "qwen3_next"])
def test_dummy_weights(name, tmp_path):
    with start(Tiny(name, tmp_path), load_format="dummy") as llm:
        ((_, _, steps),) = oracle.greedy(llm, random_prompts(5))
    assert all(-10 < value < 0 for step in steps for value in step.values())


@pytest.mark.parametrize(
    ("config", "billions", "most_bytes_each"),
    [
        (published.QWEN3_8B, "8.19", 2),
        (published.QWEN3_30B, "30.5", 2),
        (published.QWEN3_NEXT, "79.7", 2),
        (published.DEEPSEEK_R1, "671", 1.01),
        (published.MISTRAL_SMALL_4, "118.97", 1.02),
        (published.KIMI_K27, "1026.41", 0.58),
        (published.QWEN3_5_27B, "26.9", 2),
        (published.QWEN3_5_35B, "34.7", 2),
        (published.GLM_4_5_AIR, "107", 2),
        (published.GLM_4_7_FLASH, "29.9", 2),
        (published.MINIMAX_M2, "228.7", 1.01),
        (published.MINISTRAL_3_3B, "3.43", 2),
        (published.GPT_OSS_20B, "20.9", 0.66),
        (published.GEMMA_3_27B, "27.0", 2),
        (published.GEMMA_4_26B, "25.2", 2.01),
        (published.GEMMA_4_31B, "30.7", 2.01),
    ],
)
@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3", "rdna2"))
def test_full_size_plans(name, config, billions, most_bytes_each):
    registry = Registry.load()
    plugin = registry.plugins[name]
    placement = Placement(plugin.family.cards[0], torch.device("meta"), plugin)
    plan = make_plan(Options(model="", kv_cache_dtype="fp8"), Config(config), registry, placement)
    parameters = sum(layer.parameters for layer in plan.layers)
    assert f"{parameters / 1e9:.{len(billions.partition('.')[2])}f}" == billions
    assert plan.weight_bytes <= most_bytes_each * parameters
    assert {operation.chosen.plugin for operation in plan.operations.values()} == {name}
    assert plan.why_eager is None
