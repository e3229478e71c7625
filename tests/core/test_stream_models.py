"""Qwen3.8-Flash-Next, Qwen4 and GLM-5.3-Flash, against transformers."""

import functools
import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING

from engine import EngineError
from engine.config.options import Options
from engine.layers import Config, Parallel
from engine.planner.build import build_model
from engine.platform.registry import Registry
from engine.worker import memory
from engine_models import ngram_embedding
from engine_ops.ngram.table import HostTable
from support import frontier, inprocess, stream_models
from support.checkpoints import random_prompts
from support.drafting import Bench
from support.matrix import in_ci
from support.predictors import rewrite
from support.stream_models import GLM_5_3_FLASH, QWEN_3_8_FLASH_NEXT, TINY

BOTH = ("qwen4_exp", "glm5_next")
SMALL = {"device": "cpu", "max_num_seqs": 4, "num_gpu_blocks_override": 100, "block_size": 4}
BOUNDARY = TINY["qwen4_exp"]["text_config"]["eos_token_id"]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def make(name):
        if TINY[name]["model_type"] not in CONFIG_MAPPING:
            pytest.skip("this transformers is older than the model")
        return stream_models.make(name, tmp_path_factory.mktemp(name))

    return make


@pytest.mark.parametrize("name", in_ci(TINY, *BOTH))
def test_alone_batched_chunked_cached_and_preempted(make, name):
    frontier.check_scheduling(make(name))


@pytest.mark.parametrize("name", in_ci([*BOTH, "qwen4_exp_other", "glm5_next_other"], *BOTH))
def test_rejected_drafts(make, name):
    frontier.check_drafts(make(name))


@pytest.mark.parametrize("name", ["qwen4_exp_fp8", "qwen4_exp_other", "qwen4", "glm5_next_fp8", "glm5_next_other"])
def test_other_forms_and_ngrams_that_stop_at_an_end_token(make, name, monkeypatch):
    monkeypatch.setattr(ngram_embedding, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(ngram_embedding, "HostTable", functools.partial(HostTable, chunk_bytes=1500))
    (prompt,) = random_prompts(40)
    prompt[6] = prompt[15] = prompt[17] = prompt[18] = prompt[39] = BOUNDARY  # chunks end at 7 and 14
    _, runs = inprocess.greedy(make(name).folder, [prompt], 3, max_num_batched_tokens=7, **SMALL)
    frontier.assert_exact(make(name), runs)


@pytest.mark.parametrize("name", BOTH)
def test_mtp_logits_match_plain_pytorch(name, tmp_path):
    source = stream_models.make(name, tmp_path)
    drafter = stream_models.add_predictor(name, source, tmp_path / "layer")
    prompts = random_prompts(29, 2)
    plain = Bench(source.folder, **SMALL).run(prompts, 7)
    bench = Bench(source.folder, "mtp", 2, max_num_batched_tokens=15, **SMALL)
    bench.dictate(plain, "some")
    frontier.assert_exact(source, bench.run(prompts, 7))
    bench.assert_accepted("some")
    assert max(len(drafts) for _, _, drafts, _ in bench.proposals) == 2
    errors = [(got - drafter(text[:start], drafts)).abs().max() for text, start, drafts, got in bench.proposals]
    assert torch.stack(errors).max() <= 2e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ple_layer_ids": [4]}, "ple_layer_ids must be from 1 to 3"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids"),
        ({"ple_embed_dim": 50}, "4 n-gram heads do not divide"),
        ({"ngram_vocab_size_base": 98}, "do not follow from ngram_vocab_size_base"),
        ({"split_ngram_parts": 4}, "shard_0.weight is"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(make, change, message):
    with pytest.raises(EngineError, match=message):
        inprocess.start(make("qwen4_exp").folder, hf_overrides={"text_config": change}, **SMALL)


def test_a_table_in_one_tensor(make, tmp_path):
    source = make("qwen4_exp")
    folder = shutil.copytree(source.folder, tmp_path / "model")
    tensors = stream_models.tensors_of(folder)
    shards = sorted(name for name in tensors if ".shard_" in name)
    tensors[shards[0].replace("shard_0.", "")] = torch.cat([tensors.pop(name) for name in shards])
    rewrite(folder, tensors)
    frontier.assert_exact(source, inprocess.greedy(folder, random_prompts(20), 2, **SMALL)[1])


@pytest.mark.parametrize(("config", "billions"), [(QWEN_3_8_FLASH_NEXT, "177"), (GLM_5_3_FLASH, "313")])
def test_published_sizes(config, billions):
    frontier.assert_full_size_plan(config, "cdna3", billions)


@pytest.mark.parametrize(
    ("quantization", "gigabytes"),
    [(None, 102.4), ({"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}, 51.2)],
)
def test_the_table_is_shared_out_and_is_not_on_the_gpu(quantization, gigabytes):
    config = Config(
        QWEN_3_8_FLASH_NEXT | {"num_hidden_layers": 2, "num_experts": 10, "quantization_config": quantization}
    )
    registry, dtype = Registry.load(), torch.bfloat16
    for rank in range(3):
        built = build_model(Options(model=""), config, registry, dtype, dtype, parallel=Parallel(rank, 3))
        assert sum(layer.host_bytes for layer in built.context.layers) / 1e9 == pytest.approx(gigabytes / 3, abs=0.01)
        assert sum(layer.nbytes for layer in built.context.layers) < 2e9


def test_a_host_without_room_for_the_table_is_refused_before_loading(make, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: (2**30, 1000))
    with pytest.raises(EngineError, match="stay in the host's memory, which has room for 1000 B"):
        inprocess.start(make("qwen4_exp").folder, **SMALL)
