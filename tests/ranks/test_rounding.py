"""Only the update crosses ranks, in 16 bits, so more ranks add little rounding error."""

import pytest

from engine import LLM, SamplingParams
from support import oracle
from support.checkpoints import SMOLLM, random_prompts

TEXT = (
    "The river rises in the hills to the north, and for its first forty miles it is little more than a stream. "
    "Below the old mill it widens, and barges once carried wool and slate from there to the coast. When the railway "
    "came, the trade ended within ten years. Today the towpath is a footpath, herons fish from the broken locks, and "
    "the only boats belong to people who have nowhere in particular to be."
)


def mean_error(model, ranks):
    """Of the prompts' logprobs in bf16, against transformers in fp32. Every layout scores the same tokens."""
    options = {"max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 4, "num_gpu_blocks_override": 32}
    prompts = [TEXT, *({"prompt_token_ids": prompt} for prompt in random_prompts(60, 60))]
    with LLM(SMOLLM, device="cpu", dtype="bfloat16", tensor_parallel_size=ranks, **options) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=10))
    runs = []
    for result in results:
        steps = [{token: each.logprob for token, each in step.items()} for step in result.prompt_logprobs[1:]]
        runs.append((result.prompt_token_ids[:1], result.prompt_token_ids[1:], steps))
    return float(oracle.errors(model, runs).mean())


@pytest.mark.matrix
def test_eight_ranks_in_bf16_are_nearly_as_exact_as_one():
    model = oracle.load(SMOLLM)
    one, eight = mean_error(model, 1), mean_error(model, 8)
    print(f"mean error {one:.4f} on one rank, {eight:.4f} on eight")
    assert eight <= 1.3 * one
