"""Decode context parallelism gives transformers' logprobs, as one rank does."""

import pytest
import torch

from engine import LLM, EngineError, SamplingParams
from engine.config.options import Options
from engine.config.parallel import resolve_hosts
from engine.layers import Config
from engine.planner.plan import make_plan, parallel_for
from engine.platform.placement import Placement
from engine.platform.registry import Registry
from support import oracle, published
from support.checkpoints import random_prompts, write_checkpoint
from support.drafters import LAYERS, Eagle3
from support.matrix import in_ci
from support.mixed import assert_prompt_logprobs
from support.predictors import Predicting
from support.tiny import Tiny

TP, PP, DP, DCP = (f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "decode_context"))
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}}
HOST_TIER = {"kv_offloading_size": 0.01}
ONE_KV_HEAD = {"num_key_value_heads": 1}
FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
CASES = [
    ("deepseek_v3", FOUR_HEADS, {TP: 2, DCP: 2} | MTP | HOST_TIER),
    ("deepseek_v3", FOUR_HEADS, {DP: 2, TP: 2, DCP: 2, "enable_expert_parallel": True}),
    ("mistral4", {}, {TP: 3, DCP: 3} | NGRAM),
    ("qwen3_moe", {"num_attention_heads": 8}, {TP: 4, DCP: 2}),
    ("qwen3_next", ONE_KV_HEAD, {TP: 2, DCP: 2} | MTP | HOST_TIER),
    ("gpt_oss", ONE_KV_HEAD, {TP: 2, PP: 2, DCP: 2}),
]


@pytest.mark.parametrize(("name", "shape", "layout"), in_ci(CASES, CASES[0]), ids=str)
def test_uneven_loads_give_one_ranks_logprobs(name, shape, layout, tmp_path, capfd):
    tiny = (Predicting if MTP.items() <= layout.items() else Tiny)(name, tmp_path, **shape)
    model, prompts = tiny.load(), random_prompts(50, 1, 17, 30, 44)
    blocks = 20 // layout[DCP]  # about 80 tokens, so that requests are preempted
    options = {"max_num_batched_tokens": 24, "block_size": 4, "num_gpu_blocks_override": blocks}
    each = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5) for count in (9, 30, 9, 20, 5)]
    with LLM(tiny.folder, device="cpu", skip_tokenizer_init=True, **options, **layout) as llm:
        runs = list(map(oracle.as_run, llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], each)))
        runs += oracle.greedy(llm, prompts[:1], 2) + oracle.greedy(llm, prompts[:1], 2)
        (scored,) = llm.generate({"prompt_token_ids": prompts[0]}, SamplingParams(max_tokens=1, prompt_logprobs=2))
        stats = llm._frontend.stats
    assert f"KV cache: {blocks * 4 * layout[DCP]} tokens" in capfd.readouterr().err
    assert stats.prefix_hits
    assert stats.preemptions or DP in layout
    oracle.assert_exact(model, runs)
    assert_prompt_logprobs(model, scored, 2)


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "shape"), [("deepseek_v3", FOUR_HEADS), ("qwen3_moe", ONE_KV_HEAD)], ids=str)
def test_an_fp8_cache_gives_what_it_gives_unsharded(name, shape, tmp_path):
    folder, runs = Tiny(name, tmp_path, **shape).folder, []
    for ranks in (1, 2):
        with LLM(folder, device="cpu", skip_tokenizer_init=True, kv_cache_dtype="fp8", **{TP: 2, DCP: ranks}) as llm:
            wanted = SamplingParams(max_tokens=1, prompt_logprobs=0)
            (scored,) = llm.generate({"prompt_token_ids": random_prompts(20)[0]}, wanted)
        runs.append([each.logprob for place in scored.prompt_logprobs[1:] for each in place.values()])
    assert runs[1] == pytest.approx(runs[0], abs=1e-3)


@pytest.mark.matrix
def test_a_drafter_with_a_checkpoint_shards_its_cache_too(tmp_path):
    (tmp_path / "eagle").mkdir()
    target = write_checkpoint(
        tmp_path / "target", "Qwen3", num_hidden_layers=LAYERS, num_attention_heads=4, **ONE_KV_HEAD
    )
    eagle = Eagle3(tmp_path / "eagle", target, "authors")
    drafting = {"method": "eagle3", "model": str(eagle.folder), "num_speculative_tokens": 2}
    with LLM(target, device="cpu", skip_tokenizer_init=True, speculative_config=drafting, **{TP: 4, DCP: 2}) as llm:
        runs = oracle.greedy(llm, random_prompts(40, 3), 8)
        assert llm._frontend.stats.drafts
    oracle.assert_exact(oracle.load(target), runs)


def plan_for(config, rank=0, **layout):
    registry, options = Registry.load(), resolve_hosts(Options(model="", **layout))
    family = registry.plugins["cdna3"]
    placement = Placement(family.family.cards[0], torch.device("meta"), family)
    config = Config(config | {"num_hidden_layers": 4})
    return make_plan(options, config, registry, placement, parallel=parallel_for(options, rank))


def test_a_block_holds_eight_times_the_tokens_in_the_same_bytes():
    whole, sharded = (plan_for(published.DEEPSEEK_R1, **{TP: 8, DCP: ranks}) for ranks in (1, 8))
    assert (sharded.page_size, sharded.block_bytes) == (8 * whole.page_size, whole.block_bytes)
    assert (sharded.why_eager, sharded.token_budget) == (None, whole.token_budget)
    assert plan_for(published.QWEN3_30B, **{TP: 8, DCP: 2}).why_eager_prefill is None


INDEXED = {"architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}


@pytest.mark.parametrize(
    ("config", "layout", "advice"),
    [
        (published.DEEPSEEK_R1, {DCP: 8}, "Use --tensor-parallel-size 8,"),
        (published.DEEPSEEK_R1, {TP: 6, DCP: 2}, "use --tensor-parallel-size 4 --decode-context-parallel-size 2"),
        (published.QWEN3_30B, {TP: 8, DCP: 8}, "use --tensor-parallel-size 8 --decode-context-parallel-size 2"),
        (published.QWEN3_8B, {TP: 8, DCP: 2}, "use --tensor-parallel-size 16 --decode-context-parallel-size 2"),
        (published.QWEN3_8B | {"num_key_value_heads": 32}, {TP: 2, DCP: 2}, "No two ranks hold the same KV head"),
        (published.DEEPSEEK_R1 | INDEXED, {TP: 8, DCP: 8}, "cannot shard its cache"),
    ],
)
def test_a_layout_that_cannot_work_names_one_that_does(config, layout, advice):
    with pytest.raises(EngineError, match=advice):
        plan_for(config, **layout)
