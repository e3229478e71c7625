"""Windowed models against transformers, with caches so small that each block is used many times."""

import random

import pytest

from engine.spec.cache_group import FULL, CacheGroup
from support import inprocess, oracle
from support.checkpoints import write_checkpoint

WINDOW = CacheGroup("window", 24)


@pytest.mark.parametrize("drafts", [{}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}])
@pytest.mark.parametrize(
    ("architecture", "config", "options"),
    [
        ("Mistral", {}, {"num_gpu_blocks_override": 6}),
        ("Qwen3", {"use_sliding_window": True, "max_window_layers": 1}, {"kv_cache_memory_bytes": 2**20}),
    ],
)
def test_a_prompt_may_be_far_longer_than_the_window_cache(tmp_path, architecture, config, options, drafts):
    write_checkpoint(tmp_path, architecture, sliding_window=24, max_position_embeddings=1024, **config)
    text = random.Random(0).choices(range(5), k=700)
    sizes = {"device": "cpu", "max_num_seqs": 2, "max_num_batched_tokens": 32, "enable_prefix_caching": True}
    runner, runs = inprocess.greedy(tmp_path, [text, text[:690], text[:9]], 20, **sizes, **options, **drafts)
    oracle.assert_exact(oracle.load(tmp_path), runs)
    assert runner.plan.block_bytes.keys() == ({WINDOW, FULL} if config else {WINDOW})
