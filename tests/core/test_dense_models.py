"""Mistral, SmolLM3, Granite and the windowed Qwens, against transformers."""

import pytest
from transformers import AutoTokenizer

from engine import LLM, EngineError, SamplingParams
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.drafting import Bench
from support.matrix import in_ci

GRANITE_350M = "ibm-granite/granite-4.0-350m"
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
GRANITE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
    "position_embedding_type": "rope",
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 4,
    "rms_norm_eps": 0.1,  # large, so that it would show if it were not rescaled with the residual
}
SMOLLM3 = {"pad_token_id": None, "num_hidden_layers": 3, "no_rope_layer_interval": 2}
MODELS = {
    "mistral": ("Mistral", {"sliding_window": 21}),
    "mistral, no window": ("Mistral", {"sliding_window": None}),
    "ministral": ("Ministral", {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}),
    "smollm3": ("SmolLM3", SMOLLM3),
    "smollm3, windows": ("SmolLM3", SMOLLM3 | WINDOW),
    "granite": ("GraniteMoeHybrid", GRANITE),
    "granite, nope, tied": (
        "GraniteMoeHybrid",
        GRANITE | {"position_embedding_type": "nope", "tie_word_embeddings": True},
    ),
    "qwen2, windows": ("Qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3, windows": ("Qwen3", WINDOW | {"max_window_layers": 1}),
    "qwen3 moe, windows": (
        "Qwen3Moe",
        WINDOW | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
}
THE_THREE = ("mistral", "smollm3", "granite")


def write(folder, name, **changes):
    family, settings = MODELS[name]
    return write_checkpoint(folder, family, **settings | changes)


def start(folder, **options):
    return LLM(folder, device="cpu", skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("name", MODELS)
def test_chunked_and_with_drafts(name, tmp_path):
    folder = write(tmp_path, name)
    model, prompts = oracle.load(folder), random_prompts(1, 20, 70)
    options = {"device": "cpu", "max_num_batched_tokens": 24, "block_size": 8, "num_gpu_blocks_override": 64}
    _, runs = inprocess.greedy(folder, prompts, 14, **options)
    oracle.assert_exact(model, runs)
    bench = Bench(folder, "ngram", 3, **options)
    bench.dictate(runs, "some")
    oracle.assert_exact(model, bench.run(prompts, 14))
    bench.assert_accepted("some")


@pytest.mark.parametrize(
    ("name", "ranks"),
    in_ci(
        [(name, ranks) for name in (*THE_THREE, "qwen3, windows") for ranks in (1, 2)],
        ("qwen3, windows", 1),
        ("granite", 2),
    ),
)
def test_alone_and_after_prefix_hits(name, ranks, tmp_path):
    folder = write(tmp_path, name)
    first, more = random_prompts(70, 9)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=10)
    with start(folder, tensor_parallel_size=ranks, block_size=8, num_gpu_blocks_override=64) as llm:
        results = [llm.generate({"prompt_token_ids": prompt}, params)[0] for prompt in (first, first + more)]
    assert results[0].num_cached_tokens == 0
    assert results[1].num_cached_tokens >= 64
    oracle.assert_exact(oracle.load(folder), list(map(oracle.as_run, results)))


@pytest.mark.parametrize("name", ["smollm3, windows", "qwen2, windows", "mistral, no window"])
def test_a_config_without_lists_by_layer_means_the_same(name, tmp_path):
    folder = write(tmp_path, name, max_position_embeddings=8192)
    model = oracle.load(folder)
    edit_json(folder / "config.json", "layer_types", "no_rope_layers")
    runner, runs = inprocess.greedy(folder, random_prompts(50), 2, device="cpu")
    oracle.assert_exact(model, runs)
    windows = {layer.cache_group.window for layer in runner.plan.layers if layer.cache_group}
    assert windows == ({0} if name == "mistral, no window" else {0, 21})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite", {"layer_types": ["mamba", "attention"]}, "Granite has Mamba layers"),
        ("granite", {"num_local_experts": 4}, "Granite has experts"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have 3 entries"),
        ("qwen3, windows", {"sliding_window": 0}, "sliding window of model.layers.1.self_attn is 0"),
        ("mistral", {"architectures": ["LlamaForCausalLM"]}, "gives a Llama a sliding_window"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, changes, message, tmp_path):
    edit_json(write(tmp_path, name) / "config.json", **changes)
    with pytest.raises(EngineError, match=message):
        inprocess.start(tmp_path, device="cpu")


@pytest.mark.matrix
def test_granite_on_its_real_weights():
    chat = [{"role": "user", "content": "Name the largest planet, and say what it is made of."}]
    tokenizer = AutoTokenizer.from_pretrained(GRANITE_350M)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=10)
    with LLM(
        GRANITE_350M, device="cpu", max_model_len=256, max_num_batched_tokens=32, num_gpu_blocks_override=16
    ) as llm:
        (result,) = llm.chat(chat, params)
    assert result.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert "Jupiter" in result.outputs[0].text
    oracle.assert_exact(oracle.load(GRANITE_350M), [oracle.as_run(result)])
