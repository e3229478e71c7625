"""DeepSeek-V4 on each family's kernels: interpreted, or on the GPU with graphs."""

import pytest

from support import deepseek_v4, frontier
from support.checkpoints import random_prompts
from support.drafting import Bench, graphed, replies
from support.families import assert_matches_transformers
from support.plugins import ON_GPU, SLOW_ON_CPU

pytestmark = SLOW_ON_CPU
FAMILY = {} if ON_GPU else {"plugin": "cdna3"}


@pytest.mark.parametrize(("name", "model"), [("rdna2", "OTHER"), ("cdna2", "FP4")])
def test_matches_transformers_in_16_bits(name, model, tmp_path):
    assert_matches_transformers(name, deepseek_v4.TinyV4(getattr(deepseek_v4, model), tmp_path))


def test_every_kind_of_step_is_replayed_and_exact(tmp_path, monkeypatch):
    """Without a GPU, a graph is its padded step, run again."""
    source = deepseek_v4.TinyV4(deepseek_v4.OTHER | {"index_topk": 4}, tmp_path)
    options = {"dtype": "float32", "block_size": 8, "num_gpu_blocks_override": 80, "max_model_len": 128}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 16}
    prompts = random_prompts(*([3, 90, 41] if ON_GPU else [2, 35]))
    tokens = 30 if ON_GPU else 8
    plain = Bench(source.folder, device="cpu", **options).run(prompts, tokens)
    bench, phases = graphed(monkeypatch, Bench(source.folder, "mtp", 2, **options, **FAMILY))
    bench.dictate(plain, "some")
    runs = bench.run(prompts, tokens)
    assert "reference" not in {operation.chosen.plugin for operation in bench.runner.plan.operations.values()}
    assert replies(runs) == replies(plain)
    frontier.assert_exact(source, runs)
    assert phases["prefill"]
    assert phases["verify"]
    assert bench.beside_prompts["drafted"]
    assert not phases["eager"]
