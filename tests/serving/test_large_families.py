"""The large architectures on each family's kernels: interpreted in fp16, or on the GPU in bf16 with graphs."""

import pytest
import torch

from support import inprocess, oracle
from support.checkpoints import random_prompts
from support.plugins import AMD, ON_GPU
from support.tiny import MODELS, Tiny

# One model for each kind of attention and of quantization. The kernel tests cross formats with families.
CASES = [(name, model) for name in AMD for model in ("qwen3_next", "deepseek_v3_fp8")]
CASES += [("cdna2", "kimi_k25_int4"), ("cdna3", "mistral4_fp8"), ("cdna4", "qwen3_next_fp8"), ("rdna2", "qwen3_moe")]
CASES += [pytest.param("hopper", model, marks=pytest.mark.gpu) for model in MODELS]


def to_fp8(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


def with_fp8_inputs(model):
    """transformers in FP8: the inputs of the quantized products are rounded, as the checkpoint intends."""
    for name, module in model.named_modules():
        if name.endswith(("proj", "_with_mqa", "_qkvz")) and "kv_b" not in name and module.in_features % 128 == 0:
            module.register_forward_pre_hook(lambda _, inputs: (to_fp8(inputs[0]),))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: (to_fp8(inputs[0]), *inputs[1:]))


@pytest.mark.parametrize(("name", "model"), CASES)
def test_matches_transformers(name, model, tmp_path):
    tiny = Tiny(model, tmp_path)
    prompts, tokens = (random_prompts(1, 9, 33, 70, 150), 16) if ON_GPU else (random_prompts(2, 37), 3)
    options = {"max_num_batched_tokens": 16 if ON_GPU else 32, "max_num_seqs": 8, "num_gpu_blocks_override": 160}
    runner, runs = inprocess.greedy(tiny.folder, prompts, tokens, plugin=name, enable_prefix_caching=ON_GPU, **options)
    chosen = [operation.chosen for operation in runner.plan.operations.values()]
    assert {each.plugin for each in chosen} == {name}
    assert bool(runner.graphs) == ON_GPU
    alter = with_fp8_inputs if any(each.kernel.rounds_inputs for each in chosen) else None
    oracle.assert_within_rounding(tiny, runner.plan.dtype, runs, routed=True, alter=alter)


@pytest.mark.parametrize(("name", "model"), [("cdna3", "mistral4"), ("hopper", "qwen3_moe")])
def test_an_fp8_cache_costs_no_more_than_on_the_reference(name, model, tmp_path):
    tiny = Tiny(model, tmp_path)
    prompts, tokens = (random_prompts(9, 33, 150), 16) if ON_GPU else (random_prompts(5, 20), 3)
    options = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 160}
    ours, reference = (
        oracle.errors(tiny.load(), inprocess.greedy(tiny.folder, prompts, tokens, plugin=each, **options)[1]).median()
        for each in (name, "reference")
    )
    assert ours <= 2 * reference
