"""Qwen3.8-Flash-Next and GLM-5.3-Flash on the families' kernels."""

import pytest
import torch

from engine_ops.ngram.table import HostTable
from support import frontier, inprocess, stream_models
from support.checkpoints import random_prompts
from support.drafting import Bench, graphed, replies
from support.families import assert_matches_transformers
from support.plugins import ON_GPU

BOTH = ("qwen4_exp", "glm5_next")
SMALL = {"max_num_seqs": 2, "num_gpu_blocks_override": 40, "max_num_batched_tokens": 19, "dtype": "float32"}
WHERE = pytest.mark.gpu if ON_GPU else pytest.mark.matrix


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *(pytest.param(name, model, marks=pytest.mark.matrix) for name in ("cdna3", "rdna2") for model in BOTH),
        *(pytest.param("hopper", model, marks=pytest.mark.gpu) for model in (*BOTH, "qwen4_exp_fp8")),
    ],
)
def test_matches_transformers(name, model, tmp_path):
    assert_matches_transformers(name, stream_models.make(model, tmp_path))


@WHERE
@pytest.mark.parametrize("model", [*BOTH, "qwen4_exp_other", "glm5_next_other"])
def test_chunks_and_rejected_drafts_in_fp32(model, tmp_path, monkeypatch):
    source, prompts = stream_models.make(model, tmp_path), random_prompts(29, 4)
    plain = inprocess.greedy(source.folder, prompts, 5, device="cpu", **SMALL)[1]
    bench = Bench(source.folder, "ngram", 2, plugin="hopper" if ON_GPU else "cdna3", **SMALL)
    if ON_GPU:
        bench, _ = graphed(monkeypatch, bench)
    bench.dictate(plain, "some")
    runs = bench.run(prompts, 5)
    bench.assert_accepted("some")
    assert replies(runs) == replies(plain)
    frontier.assert_exact(source, runs)


@pytest.mark.gpu
def test_the_table_is_pinned_and_takes_no_gpu_memory():
    before = torch.cuda.memory_allocated()
    table = HostTable(range(2**16), 160, torch.bfloat16, torch.device("cuda"), 2**22)
    assert all(chunk.is_pinned() for chunk in table.chunks)
    assert torch.cuda.memory_allocated() - before < 2**12
