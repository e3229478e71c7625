"""One batch of requests that each change the logits in another way, judged by transformers."""

import pytest
import torch

from engine import SamplingParams, StructuredOutputsParams
from support import oracle
from support.checkpoints import END, random_prompts


def assert_prompt_logprobs(model, result, alternatives, tolerance=2e-4):
    prompt = result.prompt_token_ids
    first, *rest = result.prompt_logprobs
    assert first is None
    for token, step, row in zip(prompt[1:], rest, oracle.logprobs(model, prompt[:1], prompt[1:]), strict=False):
        assert next(iter(step)) == token
        assert [each.logprob for each in step.values()] == pytest.approx(row[list(step)].tolist(), abs=tolerance)
        assert sorted(each.rank for each in step.values())[:alternatives] == list(range(1, alternatives + 1))
        for each in step.values():
            assert (row > each.logprob + tolerance).sum() < each.rank <= (row >= each.logprob - tolerance).sum()
    assert len(rest) == len(prompt) - 1


def check_mixed_batch(llm, model, tolerance=2e-4, copies=1):
    """Needs the tokenizer of single bytes."""
    letters, digits = (llm.get_tokenizer().encode(text) for text in ("abcdef", "0123456789"))
    pairs, bias = StructuredOutputsParams(regex="([a-f][0-9]){9}"), {5: 3.0, 77: 3.5, END: -100, digits[3]: 2.0}
    each = [
        {"ignore_eos": True},
        {"structured_outputs": pairs, "prompt_logprobs": 0},
        {"logit_bias": bias, "prompt_logprobs": 3},
        {"structured_outputs": pairs, "logit_bias": bias, "min_tokens": 20},
        {"logit_bias": {END: 100}, "min_tokens": 7},
        {"ignore_eos": True, "prompt_logprobs": 1},
    ]
    each = [SamplingParams(temperature=0, max_tokens=20, logprobs=2, **settings) for settings in each * copies]
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(3, 50, 25, 9, 2, 1, seed=5) * copies]
    results = llm.generate(prompts, each, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [20, 19, 20, 19, 8, 20] * copies
    assert oracle.errors(model, list(map(oracle.as_run, results))).max() <= tolerance
    for params, result in zip(each, results, strict=True):
        reply = result.outputs[0].token_ids
        for index, scores in enumerate(oracle.logprobs(model, result.prompt_token_ids, reply).clone()):
            for token, value in (params.logit_bias or {}).items():
                scores[token] += value
            if params.structured_outputs:
                allowed = [END] if index == 18 else digits if index % 2 else letters
                scores[~torch.isin(torch.arange(len(scores)), torch.tensor(allowed))] = -torch.inf
            elif index < params.min_tokens:
                scores[END] = -torch.inf
            assert scores[reply[index]] >= scores.max() - tolerance
        if params.prompt_logprobs is None:
            assert result.prompt_logprobs is None
        else:
            assert_prompt_logprobs(model, result, params.prompt_logprobs, tolerance)
