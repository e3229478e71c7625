"""A model on a family's kernels against transformers: interpreted in fp16, or on the GPU with graphs."""

import re

import torch

from support import inprocess, oracle
from support.checkpoints import random_prompts
from support.plugins import ON_GPU


def to_fp8(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


def with_fp8_inputs(model):
    """transformers in FP8: the inputs of the quantized products are rounded, as the checkpoint intends."""
    for name, module in model.named_modules():
        quantized = name.endswith(("proj", "_with_mqa", "_qkvz", "_qkv", "_z")) and not re.search("kv_b|visual", name)
        if quantized and module.in_features % 128 == 0:
            module.register_forward_pre_hook(lambda _, inputs: (to_fp8(inputs[0]),))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: (to_fp8(inputs[0]), *inputs[1:]))


def assert_matches_transformers(name, source, *, routed=True):
    """`source` is a `Tiny`, or a folder."""
    prompts, tokens = (random_prompts(1, 9, 33, 70, 150), 16) if ON_GPU else (random_prompts(2, 37), 3)
    options = {"max_num_batched_tokens": 16 if ON_GPU else 32, "max_num_seqs": 8, "num_gpu_blocks_override": 160}
    runner, runs = inprocess.greedy(
        getattr(source, "folder", source), prompts, tokens, plugin=name, enable_prefix_caching=ON_GPU, **options
    )
    chosen = [operation.chosen for operation in runner.plan.operations.values()]
    assert {each.plugin for each in chosen} == {name}
    assert bool(runner.replays.graphs) == ON_GPU
    alter = with_fp8_inputs if any(each.kernel.rounds_inputs for each in chosen) else None
    oracle.assert_within_rounding(source, runner.plan.dtype, runs, routed=routed, alter=alter)
