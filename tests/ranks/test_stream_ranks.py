"""Models with several residual streams, over ranks and stages."""

import pytest

from support import frontier, stream_models
from support.matrix import in_ci

LAYOUTS = [
    ("qwen4_exp", 2, 1),
    ("qwen4_exp", 1, 3),
    ("qwen4_exp_fp8", 3, 1),
    ("qwen4_exp_other", 2, 2),
    ("glm5_next", 2, 1),
    ("glm5_next", 1, 2),
    ("glm5_next_fp8", 4, 1),
    ("glm5_next_other", 2, 2),
]


@pytest.mark.parametrize(("name", "ranks", "stages"), in_ci(LAYOUTS, ("qwen4_exp", 2, 1), ("glm5_next", 1, 2)))
def test_ranks_and_stages(name, ranks, stages, tmp_path):
    frontier.check_ranks(stream_models.make(name, tmp_path), tensor_parallel_size=ranks, pipeline_parallel_size=stages)
