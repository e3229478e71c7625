import pytest
import torch

from engine import LLM
from engine.worker.distributed import collectives
from support import oracle
from support.checkpoints import random_prompts
from support.tiny import Tiny

pytestmark = pytest.mark.gpu
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 160, "skip_tokenizer_init": True}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("kimi_k25_int4", {"tensor_parallel_size": 2}),
        ("qwen3_next", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3_next", {"pipeline_parallel_size": 2}),
    ],
    ids=["tensor", "expert", "pipeline"],
)
def test_two_ranks_share_the_gpu_over_gloo(name, layout, tmp_path, capfd):
    tiny = Tiny(name, tmp_path)
    with LLM(tiny.folder, distributed_backend="gloo", **SMALL, **layout) as llm:
        runs = oracle.greedy(llm, random_prompts(1, 9, 33, 70), 16)
    log = capfd.readouterr().err
    assert "FAILED" not in log
    assert ("Captured" in log) == ("pipeline_parallel_size" in layout)
    oracle.assert_within_rounding(tiny, torch.bfloat16, runs, routed=True)


def test_a_one_rank_nccl_group_is_captured():
    collectives.stay_on_loopback()
    group = collectives.Collectives("nccl", torch.distributed.HashStore(), rank=0, tensor_size=1, stages=1)
    try:
        assert group.count_ranks(torch.device("cuda")) == 1
        values, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            doubled = 2 * values
            group.all_reduce(doubled)
            (gathered,) = group.all_gather(doubled)
        values.fill_(3)
        graph.replay()
        assert gathered.tolist() == [6] * 4
        del graph
    finally:
        torch.distributed.destroy_process_group()
