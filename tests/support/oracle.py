"""transformers, as the judge of our tokens and logprobs. A run is (prompt, reply, [{token: logprob}])."""

import functools

import torch
from transformers import AutoModelForCausalLM

from engine import SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(folder, dtype=torch.float32, device="cpu"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


@torch.inference_mode()
def logprobs(model, prompt, reply):
    """[len(reply), vocabulary]: the distribution from which each token of the reply was drawn."""
    logits = model(input_ids=torch.tensor([prompt + reply[:-1]], device=model.device), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


def as_run(result):
    (output,) = result.outputs
    steps = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
    return result.prompt_token_ids, output.token_ids, steps


def greedy(llm, prompts, tokens=12):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=10)
    runs = list(map(as_run, llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)))
    assert [(prompt, len(reply)) for prompt, reply, _ in runs] == [(prompt, tokens) for prompt in prompts]
    return runs


def _reported(runs):
    return torch.tensor([value for _, _, steps in runs for step in steps for value in step.values()])


def _at_reported(model, runs):
    tables = [(logprobs(model, prompt, reply), steps) for prompt, reply, steps in runs]
    return torch.cat([row[list(step)] for table, steps in tables for row, step in zip(table, steps, strict=True)])


def errors(model, runs):
    return (_reported(runs) - _at_reported(model, runs)).abs()


def assert_exact(model, runs):
    for prompt, reply, _ in runs:
        assert reply == logprobs(model, prompt, reply).argmax(-1).tolist()
    assert errors(model, runs).max() <= 2e-4


def assert_within_rounding(source, dtype, runs, *, routed=False, alter=None):
    """On the same tokens, our error against fp32 is at most twice that of transformers in this dtype.

    Rounding can flip a router's choice, so `routed` compares medians. `alter` changes the rounded model.
    """
    loader = getattr(source, "load", functools.partial(load, source))
    expected, rounded = _at_reported(loader(torch.float32, DEVICE), runs), loader(dtype, DEVICE)
    if alter:
        alter(rounded)
    ours, theirs = (_reported(runs) - expected).abs(), (_at_reported(rounded, runs) - expected).abs()
    for summary in [torch.median] if routed else [torch.mean, torch.max]:
        print(f"{summary.__name__} error {summary(ours):.2g}, transformers {summary(theirs):.2g}")
        assert summary(ours) <= 2 * summary(theirs)
