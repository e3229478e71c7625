"""Every way of spreading a model gives transformers' logprobs, as one rank does."""

import pytest

from engine import LLM, EngineError
from support import oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.matrix import in_ci
from support.mixed import check_mixed_batch
from support.predictors import Predicting
from support.tiny import MODELS, Tiny

TP, PP, DP = (f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data"))
EP = {"enable_expert_parallel": True}


def check(folder, model, layout, *, mixed=False):
    options = {"max_num_batched_tokens": 24, "block_size": 8, "num_gpu_blocks_override": 12}
    with LLM(folder, device="cpu", skip_tokenizer_init=not mixed, **options, **layout) as llm:
        prompts = random_prompts(50, 1, 17, 30)
        oracle.assert_exact(model, oracle.greedy(llm, prompts, 8) + oracle.greedy(llm, prompts[:1], 2))
        if mixed:
            stats, replicas = llm._frontend.stats, layout.get(DP, 1)
            assert (stats.prompt_tokens, stats.generated_tokens) == (148, 34)
            assert (stats.blocks, stats.block_size) == (12 * replicas, 8)
            check_mixed_batch(llm, model)


# Three ranks divide nothing evenly, so every model gets those.
LAYOUTS = [(name, {TP: 3}) for name in MODELS] + [("qwen3_next", {TP: 8}), ("qwen3_next", {PP: 3})]
LAYOUTS += [("qwen3_next_fp8", {TP: 2} | EP), ("mistral4_fp8", {TP: 2} | EP), ("kimi_k25_int4", {TP: 2, PP: 2})]
RECENT = ("qwen3_5", "qwen3_5_moe_fp8", "glm4_moe", "glm4_moe_lite", "minimax_m2", "ministral3")
LAYOUTS += [(name, {TP: 2}) for name in RECENT]
# With eight ranks, some hold only a copy of a head, which must not count in MiniMax's QK norm.
LAYOUTS += [("minimax_m2", {TP: 8}), ("minimax_m2_fp8", {TP: 2, PP: 2} | EP), ("ministral3", {PP: 2})]
LAYOUTS += [("gpt_oss_mxfp4", {TP: 2} | EP), ("gemma4_moe", {TP: 2} | EP), ("gemma4", {TP: 2, PP: 2})]
EACH_WAY = [("qwen3_next_fp8", {TP: 3}), ("deepseek_v3_fp8", {TP: 3}), ("mistral4_fp8", {TP: 2} | EP)]
EACH_WAY += [("qwen3_next", {PP: 3})]


@pytest.mark.parametrize(("name", "layout"), in_ci(LAYOUTS, *EACH_WAY), ids=str)
def test_the_large_architectures(name, layout, tmp_path):
    tiny = Tiny(name, tmp_path)
    check(tiny.folder, tiny.load(), layout)


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "ranks"), [("qwen3_5_moe_fp8", 3), ("glm4_moe", 2)])
def test_an_mtp_layer_drafts_on_several_ranks(name, ranks, tmp_path):
    tiny = Predicting(name, tmp_path)
    check(tiny.folder, tiny.load(), {TP: ranks, "speculative_config": {"method": "mtp", "num_speculative_tokens": 2}})


@pytest.mark.parametrize(("width", "ranks"), in_ci([(1536, 8), (640, 2), (640, 4)], (640, 4)))
def test_a_shard_cuts_a_quantization_block(width, ranks, tmp_path):
    tiny = Tiny("deepseek_v3_fp8", tmp_path, moe_intermediate_size=width)
    check(tiny.folder, tiny.load(), {TP: ranks})


MIXED = [{TP: 2, PP: 2}, {DP: 2, TP: 2}]


@pytest.mark.parametrize("layout", in_ci([{TP: 6}, *MIXED], *MIXED), ids=str)
def test_shapes_that_do_not_divide(layout, tmp_path):
    shape = {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1001}
    folder = write_checkpoint(tmp_path, "Llama", **shape, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    check(folder, oracle.load(folder), layout, mixed=layout[TP] == 2)


def test_a_layout_that_cannot_work_names_one_that_does(tiny):
    with pytest.raises(EngineError, match="Use --pipeline-parallel-size 2"):
        LLM(tiny, device="cpu", skip_tokenizer_init=True, pipeline_parallel_size=3)
    with pytest.raises(EngineError, match="Use a multiple of 2"):
        LLM(tiny, nnodes=2, tensor_parallel_size=3)
