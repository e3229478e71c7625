"""DeepSeek-V4 on the reference plugin, against transformers, and its full-size plans."""

import functools
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from engine import EngineError
from engine.config.options import Options
from engine.frontend.chat.template import Conversation
from engine.frontend.text import load_text
from engine.model.checkpoint.source import Source
from engine.spec.cache_group import FULL, CacheGroup
from support import deepseek_v4, frontier, inprocess
from support.checkpoints import edit_json, random_prompts
from support.drafting import Bench
from support.matrix import in_ci
from support.plugins import AMD
from support.predictors import _tensors, rewrite

SMALL = {"device": "cpu", "max_num_seqs": 4, "num_gpu_blocks_override": 64}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return functools.cache(lambda name: deepseek_v4.TinyV4(getattr(deepseek_v4, name), tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "block_size"), in_ci([("TINY", 7), ("TINY", 1), ("TINY", 16), ("OTHER", 8), ("OTHER", 24)], ("TINY", 7))
)
def test_alone_batched_chunked_cached_and_preempted(make, name, block_size):
    frontier.check_scheduling(make(name), block_size=block_size)


@pytest.mark.parametrize("name", in_ci(["TINY", "OTHER"], "OTHER"))
def test_rejected_drafts(make, name):
    frontier.check_drafts(make(name))


@pytest.mark.parametrize("name", in_ci(["TINY", "OTHER", "FP4"], "TINY"))
def test_the_mtp_layers_draft_logits_are_those_of_plain_pytorch(make, name):
    source = make(name)
    stem, *rest = random_prompts(26, 1, 7)
    prompts = [stem + each for each in rest]
    plain = Bench(source.folder, **SMALL).run(prompts, 7)
    bench = Bench(source.folder, "mtp", 3, block_size=4, max_num_batched_tokens=15, **SMALL)
    bench.dictate(plain, "some")
    frontier.assert_exact(source, bench.run(prompts[:1], 7) + bench.run(prompts[1:], 7))
    assert bench.scheduler.stats.prefix_hits
    bench.assert_accepted("some")
    assert max(len(drafts) for _, _, drafts, _ in bench.proposals) == 3
    drafter = source.drafter()
    errors = [(got - drafter(text[:start], drafts)).abs().max() for text, start, drafts, got in bench.proposals]
    assert max(errors) <= 2e-4


def test_fp4_experts_and_e8m0_scales_stay_packed(make):
    source = make("FP4")
    runner, runs = inprocess.greedy(source.folder, random_prompts(140, 3), 3, **SMALL)
    frontier.assert_exact(source, runs)
    kinds = {getattr(spec, "down_format", getattr(spec, "weight_format", None)) for spec in runner.plan.operations}
    assert {form.kind for form in kinds if form} == {"mxfp4", "fp8", "dense"}


@pytest.mark.parametrize(
    ("name", "layout"),
    in_ci(
        [
            ("TINY", {"tensor_parallel_size": 2}),
            ("OTHER", {"pipeline_parallel_size": 2}),
            ("OTHER", {"tensor_parallel_size": 2}),  # ranks share one group of heads
            ("FP4", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
            ("FP4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
            ("TINY", {"pipeline_parallel_size": 3}),  # the stages have different cache groups
        ]
    ),
)
def test_ranks_and_stages(make, name, layout):
    frontier.check_ranks(make(name), **layout)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compress_ratios": [4, 0, 8]}, "compress_ratios"),
        ({"compress_ratios": [4, 0]}, "must have 3 entries"),
        ({"compress_ratios": None}, "neither compress_ratios nor layer_types"),
        ({"o_groups": 3}, "must divide"),
        ({"qk_rope_head_dim": 32}, "no larger than the others"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"expert_dtype": "int4", "quantization_config": {"quant_method": "fp8"}}, "expert_dtype"),
    ],
)
def test_a_config_that_cannot_be_served(make, changes, message):
    with pytest.raises(EngineError, match=message):
        inprocess.start(make("TINY").folder, hf_overrides=changes, **SMALL)


def test_a_table_that_names_a_missing_expert(make, tmp_path):
    folder = shutil.copytree(make("TINY").folder, tmp_path / "copy")
    tensors = _tensors(folder)
    rewrite(folder, tensors | {"layers.0.ffn.gate.tid2eid": tensors["layers.0.ffn.gate.tid2eid"] + 1})
    with pytest.raises(EngineError, match="tid2eid names an expert"):
        inprocess.start(folder, **SMALL)


def test_a_checkpoint_without_a_template_gets_ours(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(tiny / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", model_type="deepseek_v4")
    _, template = load_text(Options(model=str(tmp_path)), Source(str(tmp_path)))
    prompt = template.render(Conversation(messages=[{"role": "user", "content": "Hi"}]))
    assert (prompt, template.tools.name) == (
        "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>",
        "deepseek_v4",
    )


@pytest.mark.parametrize(
    ("name", "family", "billions"),
    in_ci(
        [("FLASH", each, "284") for each in AMD] + [("PRO", each, "1573") for each in AMD[:3]],
        ("FLASH", "cdna3", "284"),
    ),
)
def test_the_published_models_plan(name, family, billions):
    plan = frontier.assert_full_size_plan(getattr(deepseek_v4, name), family, billions)
    assert plan.weight_bytes < 0.56e9 * int(billions)
    if name == "FLASH":  # 21 layers have an entry and an index key for 4 tokens, and 20 an entry for 128
        assert plan.block_bytes[FULL] == 21 * 4 * (512 + 128) * torch.bfloat16.itemsize
        assert plan.block_bytes[CacheGroup("full", stride=128)] == 20 * 512 * torch.bfloat16.itemsize
