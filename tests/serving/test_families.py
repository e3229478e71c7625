"""Each family's kernels behind `engine serve`: interpreted in fp16, or on the GPU in bf16 with graphs."""

import pytest
import torch

from support import oracle
from support.checkpoints import random_prompts
from support.plugins import FAMILIES, ON_GPU
from support.servers import serve


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers(tiny, name):
    dtype = torch.bfloat16 if ON_GPU and name != "rdna2" else torch.float16
    with serve(tiny, "--plugin", name, "--max-num-batched-tokens", 16, "--num-gpu-blocks-override", 40) as server:
        prompts = random_prompts(1, 15, 36)
        runs = server.greedy(prompts, 4) + server.greedy(prompts[-1:], 3)
        assert str(dtype).removeprefix("torch.") + "," in server.log
        assert server.log.count(f"  {name}/") == 7
        assert "FAILED" not in server.log
    oracle.assert_within_rounding(tiny, dtype, runs)
