import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, SamplingParams
from engine.layers import Attention, Decoder, GatedMlp
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama3": ("Llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "llama, tied, biased": ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "qwen2, yarn": ("Qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
    "qwen3, linear": ("Qwen3", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}}),
}


def start(folder, **options):
    return LLM(folder, device="cpu", skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    family, settings = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, family, shard_size="100KB", **settings)
    with start(folder, max_num_batched_tokens=48) as llm:
        oracle.assert_exact(oracle.load(folder), oracle.greedy(llm, random_prompts(1, 15, 16, 17, 150)))


def test_the_older_config_dialect_means_the_same(tmp_path):
    folder = write_checkpoint(tmp_path, "Qwen2", **VARIANTS["qwen2, yarn"][1])
    model = oracle.load(folder)
    scaling = {"type": "yarn", **YARN}
    edit_json(
        folder / "config.json",
        "rope_parameters",
        "dtype",
        rope_theta=10000,
        rope_scaling=scaling,
        torch_dtype="bfloat16",
    )
    with start(folder) as llm:
        oracle.assert_exact(model, oracle.greedy(llm, random_prompts(90)))


def test_chunks_prefix_hits_and_preemption_change_nothing(tiny, capfd):
    (stem,) = random_prompts(40, seed=1)
    prompts = [stem + rest for rest in random_prompts(*range(1, 17))]
    with start(tiny, max_num_batched_tokens=24, block_size=5, num_gpu_blocks_override=26) as llm:
        oracle.assert_exact(oracle.load(tiny), oracle.greedy(llm, prompts, tokens=40))
        again = llm.generate({"prompt_token_ids": prompts[-1]}, SamplingParams(max_tokens=1))
    assert again[0].num_cached_tokens >= 40
    assert "preempted" in capfd.readouterr().err


def test_the_last_feed_forward_takes_only_the_tokens_that_are_sampled_from(tiny, monkeypatch):
    sizes, whole = [], GatedMlp.add_update
    monkeypatch.setattr(GatedMlp, "add_update", lambda mlp, x, *rest: (sizes.append(len(x)), whole(mlp, x, *rest)))
    _, runs = inprocess.greedy(tiny, random_prompts(50, 7), 1, device="cpu", max_num_batched_tokens=32)
    assert sizes == [32, 25, 2]
    oracle.assert_exact(oracle.load(tiny), runs)


def test_only_the_last_attention_is_told_which_tokens_are_read(tiny, monkeypatch):
    hints, whole = [], Attention._attend

    def attend(layer, x, batch):
        result = whole(layer, x, batch)
        hints.append(None if batch.read_tokens is None else batch.read_tokens.tolist())
        if hints[-1] is not None:  # as a kernel may
            result[[token for token in range(len(x)) if token not in hints[-1]]] = 7
        return result

    monkeypatch.setattr(Attention, "_attend", attend)
    _, runs = inprocess.greedy(tiny, random_prompts(50, 7), 1, device="cpu", max_num_batched_tokens=32)
    assert hints == [None, [], None, [17, 24]]
    oracle.assert_exact(oracle.load(tiny), runs)


def test_a_model_need_not_override_run_for_tokens(tiny, monkeypatch):
    monkeypatch.delattr(Decoder, "run_for_tokens")
    _, runs = inprocess.greedy(tiny, random_prompts(50, 7), 3, device="cpu", max_num_batched_tokens=32)
    oracle.assert_exact(oracle.load(tiny), runs)


def test_a_stray_copy_of_the_weights_beside_the_index_is_left_alone(tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", shard_size="100KB")
    shard = next(iter(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()))
    save_file(
        {name: 2 * tensor for name, tensor in load_file(folder / shard).items()}, folder / "consolidated.safetensors"
    )
    with start(folder) as llm:
        oracle.assert_exact(oracle.load(folder), oracle.greedy(llm, random_prompts(9)))


def test_dummy_weights_need_only_the_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    with start(tmp_path, load_format="dummy") as llm:
        ((_, _, steps),) = oracle.greedy(llm, random_prompts(5))
    assert all(-10 < value < 0 for step in steps for value in step.values())


@pytest.mark.parametrize("ranks", [1, 2])
def test_fp16_survives_a_residual_beyond_its_range(tmp_path, ranks):
    def inflate(model):
        model.model.layers[0].mlp.down_proj.weight *= 4e4

    folder = write_checkpoint(tmp_path, "Qwen3", edit=inflate)
    (prompt,) = random_prompts(20)
    assert oracle.logprobs(oracle.load(folder, torch.float16), prompt, [0]).isnan().any()
    with start(folder, dtype="float16", tensor_parallel_size=ranks) as llm:
        oracle.assert_within_rounding(folder, torch.bfloat16, oracle.greedy(llm, [prompt]))
