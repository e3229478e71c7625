"""Calls, which every rank runs between steps."""

import pytest

from engine import LLM, SamplingParams
from support import oracle
from support.checkpoints import random_prompts
from support.matrix import in_ci

LAYOUTS = {"one": {}, "stages": {"pipeline_parallel_size": 2}, "replicas": {"data_parallel_size": 2}}


def cached(llm, prompt):
    params = SamplingParams(max_tokens=1)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].num_cached_tokens


@pytest.mark.parametrize("layout", in_ci(LAYOUTS, "stages"))
def test_reset_prefix_cache(tiny, layout):
    (prompt,) = random_prompts(40)
    with LLM(tiny, device="cpu", **LAYOUTS[layout]) as llm:
        assert [cached(llm, prompt), cached(llm, prompt)] == [0, 32]
        assert llm.reset_prefix_cache()
        assert [cached(llm, prompt), cached(llm, prompt)] == [0, 32]
        oracle.assert_exact(oracle.load(tiny), oracle.greedy(llm, [prompt], 3))
