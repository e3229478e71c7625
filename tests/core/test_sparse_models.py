"""DeepSeek-V3.2, GLM-5 and MiniMax-M3 against transformers, and their full-size plans."""

import re
from unittest import mock

import pytest
import torch

from engine import EngineError
from engine.config.options import merged
from engine.layers import Config
from engine_models.glm5 import IndexerSharing
from support import frontier, inprocess, oracle, published, tiny
from support import sparse_models as models
from support.checkpoints import random_prompts
from support.drafting import Bench, graphed
from support.matrix import in_ci
from support.plugins import ON_GPU, SLOW_ON_CPU
from support.predictors import Predicting
from support.sparse_models import TINY

CDNA = ["cdna2", "cdna3", "cdna4"]
TP, PP = "tensor_parallel_size", "pipeline_parallel_size"


def described(name, folder, *quantization, **changes):
    return frontier.Described(TINY[name], folder, *quantization, zero_centred=name == "minimax_m3", **changes)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    made = {}

    def source(name):
        if name not in made:
            made[name] = described(name, tmp_path_factory.mktemp(name))
        return made[name]

    return source


@pytest.mark.parametrize("name", TINY)
def test_alone_batched_chunked_cached_and_preempted(name, make):
    frontier.check_scheduling(make(name))


@pytest.mark.parametrize("name", in_ci(TINY, "glm_moe_dsa"))
def test_rejected_drafts(name, make):
    frontier.check_drafts(make(name))


def blocks(**changes):
    return {"text_config": {"sparse_attention_config": changes}}


SHAPES = {
    "one key, two heads": ("deepseek_v32", {"index_topk": 1, "index_n_heads": 2}),
    "RoPE on all of a key": ("deepseek_v32", {"index_topk": 77, "index_head_dim": 16}),
    "a pattern": ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSFS"}),
    "a period": ("glm_moe_dsa", {"indexer_types": None, "index_topk_freq": 3, "index_skip_topk_offset": 1}),
    "no local block": ("minimax_m3", blocks(sparse_local_block=0, sparse_block_size=5)),
    "two local blocks": ("minimax_m3", blocks(sparse_local_block=2, sparse_block_size=32)),
}


@pytest.mark.parametrize("shape", in_ci(SHAPES))
def test_other_shapes_and_budgets(shape, tmp_path):
    name, changes = SHAPES[shape]
    frontier.check_scheduling(described(name, tmp_path, **changes), block_size=5, chunk=41)


LAYOUTS = [(name, layout) for name in TINY for layout in ({TP: 2}, {TP: 3}, {PP: 2})]
LAYOUTS += [("glm_moe_dsa", {TP: 2, PP: 2})]


@pytest.mark.parametrize(("name", "layout"), in_ci(LAYOUTS, ("glm_moe_dsa", {PP: 2})), ids=str)
def test_ranks_and_stages(name, layout, make):
    frontier.check_ranks(make(name), **layout)


def predicting(name, folder):
    """With an MTP layer, which has an indexer of its own."""
    family, changes = {
        "deepseek_v32": ("deepseek", {}),
        "glm_moe_dsa": ("glm4", {"indexer_types": None, "index_topk_pattern": "FS", "rms_norm_eps": 1e-6}),
    }[name]
    config = merged(TINY[name], changes | {"num_hidden_layers": 2})
    with mock.patch.dict(tiny.MODELS, {family: (config, None, None)}):
        return Predicting(family, folder)


@pytest.mark.parametrize("name", in_ci(["deepseek_v32", "glm_moe_dsa"], "glm_moe_dsa"))
def test_an_mtp_layer_drafts_as_in_pytorch(name, tmp_path):
    source, prompts = predicting(name, tmp_path), random_prompts(45, 18)
    options = {"device": "cpu", "max_num_batched_tokens": 29, "max_num_seqs": 3, "num_gpu_blocks_override": 20}
    frontier.break_ties_by_position(source.load())
    bench, drafter = Bench(source.folder, "mtp", 3, **options), source.drafter()
    bench.dictate(Bench(source.folder, **options).run(prompts, 8), "some")
    frontier.assert_exact(source, bench.run(prompts, 8))
    bench.assert_accepted("some")
    assert max(len(drafts) for _, _, drafts, _ in bench.proposals) == 3
    errors = [(got - drafter(text[:start], drafts)[-1]).abs().max() for text, start, drafts, got in bench.proposals]
    assert torch.stack(errors).max() <= 2e-4


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW_ON_CPU) for name in TINY])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_kernels_in_graphs(name, make, tmp_path, monkeypatch):
    source, method = (make(name), "ngram") if name == "minimax_m3" else (predicting(name, tmp_path), "mtp")
    options = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 64}
    options["max_model_len"] = 512
    prompts, tokens = (random_prompts(3, 70, 300), 24) if ON_GPU else (random_prompts(3, 38), 6)
    family = {} if ON_GPU else {"plugin": "cdna3"}
    bench, phases = graphed(monkeypatch, Bench(source.folder, method, 2, **options, **family))
    assert "reference" not in {each.chosen.plugin for each in bench.runner.plan.operations.values()}
    bench.dictate(Bench(source.folder, device="cpu", **options).run(prompts, tokens), "some")
    frontier.assert_exact(source, bench.run(prompts, tokens))
    assert not phases["eager"]
    assert phases["mixed"]
    assert bench.beside_prompts["drafted"]
    assert phases["verify"]


def _is_quantized(name):
    """As published, the heads' weights are not."""
    return re.search(r"(proj(_with_mqa)?|\.w[123k]|wq_b)\.weight$", name) and not re.search("weights_proj|vision", name)


def block_fp8(name, weight):
    if not _is_quantized(name):
        return None
    stored, plain = tiny._block_fp8(f"{name}_proj.weight", weight)
    return dict(zip((name, f"{name}_scale_inv"), stored.values(), strict=True)), plain


def mxfp8(name, weight):
    if not _is_quantized(name):
        return None
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 200).log2().floor()
    codes = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
    stored = {name: codes.flatten(1), f"{name}_scale_inv": (exponents[..., 0] + 127).to(torch.uint8)}
    return stored, (codes.float() * exponents.exp2()).flatten(1)


def nvfp4(name, weight):
    if not _is_quantized(name):
        return None
    groups, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / 2000
    scales = (groups.abs().amax(2, keepdim=True) / 6 / overall).to(torch.float8_e4m3fn)
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = ((groups / scales.float() / overall)[..., None] - table).abs().argmin(-1)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    stored = {name: packed, f"{name}_scale": scales[..., 0].contiguous(), f"{name}_scale_2": overall}
    return stored, (table[codes] * scales.float() * overall).flatten(1)


FORMATS = {
    "block FP8": (block_fp8, published.BLOCK_FP8),
    "MXFP8": (mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "NVFP4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


@pytest.mark.parametrize(
    ("name", "form"), in_ci([(name, form) for name in TINY for form in FORMATS], ("glm_moe_dsa", "block FP8"))
)
def test_quantized_checkpoints(name, form, tmp_path):
    source = described(name, tmp_path, *FORMATS[form])
    runner, runs = inprocess.greedy(source.folder, random_prompts(60), 3, device="cpu", num_gpu_blocks_override=8)
    assert runner.plan.weight_bytes < 2 * sum(layer.parameters for layer in runner.plan.layers)
    frontier.assert_exact(source, runs)


@pytest.mark.parametrize("name", in_ci(TINY, "minimax_m3"))
def test_an_fp8_cache_is_close_and_leaves_the_index_keys_alone(name, make):
    options = {"device": "cpu", "kv_cache_dtype": "fp8", "num_gpu_blocks_override": 16}
    runner, runs = inprocess.greedy(make(name).folder, random_prompts(5, 60), 6, **options)
    assert 1e-3 < oracle.errors(make(name).load(), runs).median() < 0.2
    caches = {
        each.op.name: each.spec.cache.dtype for each in runner.plan.operations.values() if each.op.cache(each.spec)
    }
    assert (caches["indexer"], caches["sparse attention"]) == (torch.float32, torch.float8_e4m3fn)


FULL_SIZE = {
    "DeepSeek-V3.2": (models.DEEPSEEK_V32, "672"),
    "GLM-5.2": (models.GLM_5_2, "743"),
    "MiniMax-M3": (models.MINIMAX_M3, "426"),
}


@pytest.mark.parametrize("model", in_ci(FULL_SIZE, "GLM-5.2", "MiniMax-M3"))
@pytest.mark.parametrize("family", in_ci(CDNA, "cdna3"))
def test_full_size_plans(family, model):
    config, billions = FULL_SIZE[model]
    frontier.assert_full_size_plan(config, family, billions, kv_cache_dtype="fp8")


def test_glm_5_2_has_21_indexers():
    shared = Config(models.GLM_5_2).read(IndexerSharing).shared
    assert sorted(set(range(78)) - set(shared)) == [0, 1, *range(2, 78, 4)]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full", "full"]}, "layer 0 shares an indexer"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "needs 4 entries"),
        ("deepseek_v32", {"q_lora_rank": None}, "needs q_lora_rank"),
        ("deepseek_v32", {"index_head_dim": 8}, "RoPE on 16 does not fit"),
        ("minimax_m3", blocks(sparse_num_index_heads=3), "not one for each KV head"),
        ("minimax_m3", blocks(sparse_score_type="lse"), "sparse_score_type"),
        ("minimax_m3", blocks(sparse_disable_index_value=[0, 0, 0]), "sparse_disable_index_value"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(name, changes, message):
    with pytest.raises(EngineError, match=message):
        frontier.assert_full_size_plan(merged(TINY[name], changes), "cdna3", "0")
