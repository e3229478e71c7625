"""Tensor-parallel ranks each sample a share of a large batch, and the replies stay those of one rank."""

import re

import pytest

from engine import LLM, SamplingParams
from support import oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.matrix import in_ci
from support.mixed import check_mixed_batch
from support.plugins import install

WATCHING = """
    import os
    import sys

    from engine.model.reference.sampling import Sampler
    from engine.plugin import hookimpl

    api_version = 1


    class Watched(Sampler):
        priority, capturable, captures_prefill = 500, True, True

        def __call__(self, logits, batch):
            os.write(2, f"samples {len(logits)} rows\\n".encode())
            return super().__call__(logits, batch)


    engine_sampling = hookimpl(lambda spec: Watched(spec))

    if startup := sys.modules.get("engine.worker.startup"):
        from engine.worker.buckets import Buckets

        def pad_steps(runner, blocks, channel, original=startup._speculation_policy):
            policy = original(runner, blocks, channel)
            runner.buckets = Buckets.for_plan(runner.plan, prefill=False)
            os.write(2, b"pads its steps\\n")
            return policy

        startup.self_test = lambda plan: None
        if PADDED:
            startup._speculation_policy = pad_steps
"""
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"temperature": 1, "top_p": 0.8},
    {"temperature": 2, "top_k": 7, "min_p": 0.1},
]
CHANGED_LOGITS = [{"temperature": 1, "presence_penalty": 2, "repetition_penalty": 1.5}, {"logit_bias": {5: 4.0}}]
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}


def sample(llm, settings):
    """The requests end at different times, so the last rank has some of the rows, and then none."""
    prompts = [{"prompt_token_ids": prompt * 2} for prompt in random_prompts(*[1] * 22)]
    each = [
        SamplingParams(seed=index, max_tokens=4 + index, ignore_eos=True, logprobs=3, **settings[index % len(settings)])
        for index in range(len(prompts))
    ]
    return list(map(oracle.as_run, llm.generate(prompts, each, use_tqdm=False)))


@pytest.mark.parametrize("how", in_ci(["padded", "eager", "padded, with drafts", "eager, in stages"], "padded"))
def test_three_ranks_give_one_ranks_tokens_and_transformers_logprobs(how, tmp_path, monkeypatch, capfd):
    folder = write_checkpoint(tmp_path / "model", "Llama", vocab_size=1001)
    model, batches = oracle.load(folder), (SETTINGS, SETTINGS + CHANGED_LOGITS)
    options = {"device": "cpu", "max_num_batched_tokens": 48, "num_gpu_blocks_override": 200}
    options["max_num_seqs"] = 40 if "stages" in how else 24  # each stage's step has half of them
    with LLM(folder, **options) as llm:
        alone = [run for settings in batches for run in sample(llm, settings)]

    install(tmp_path, "watching", WATCHING.replace("PADDED", str("padded" in how)))
    monkeypatch.syspath_prepend(tmp_path)
    options |= {"tensor_parallel_size": 3, "pipeline_parallel_size": 2 if "stages" in how else 1}
    with LLM(folder, speculative_config=NGRAM if "drafts" in how else None, **options) as llm:
        assert ("pads its steps" in capfd.readouterr().err) == ("padded" in how)
        runs = [run for settings in batches for run in sample(llm, settings)]
        sampled = {int(count) for count in re.findall(r"samples (\d+) rows", capfd.readouterr().err)}
        check_mixed_batch(llm, model, copies=6 if "stages" in how else 3)
    assert [reply for _, reply, _ in runs] == [reply for _, reply, _ in alone]
    assert oracle.errors(model, runs).max() < 2e-4
    assert 8 in sampled
    assert max(sampled) <= (24 if "drafts" in how else 15)
