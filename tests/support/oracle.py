"""transformers, as the judge of our tokens and logprobs."""

import torch
from transformers import AutoModelForCausalLM

from engine import SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(folder, dtype=torch.float32, device="cpu"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


@torch.inference_mode()
def logprobs(model, prompt, reply):
    """[len(reply), vocabulary]: the distribution from which each token of the reply was drawn."""
    logits = model(torch.tensor([prompt + reply[:-1]], device=model.device)).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


def greedy(llm, prompts, tokens=12):
    """For each prompt: (prompt, reply, for each token of the reply {token: logprob})."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=10)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    runs = []
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        assert len(output.token_ids) == tokens
        runs.append((prompt, output.token_ids, [{t: p.logprob for t, p in step.items()} for step in output.logprobs]))
    return runs


def _at_reported(table, steps):
    return torch.stack([table[index, token] for index, step in enumerate(steps) for token in step])


def _reported(steps):
    return torch.tensor([value for step in steps for value in step.values()])


def assert_exact(model, runs):
    for prompt, reply, steps in runs:
        expected = logprobs(model, prompt, reply)
        assert reply == expected.argmax(-1).tolist()
        torch.testing.assert_close(_reported(steps), _at_reported(expected, steps), atol=2e-4, rtol=0)


def assert_within_rounding(folder, dtype, runs):
    """On the same tokens, our error against fp32 is at most twice that of transformers in this dtype."""
    exact, rounded = load(folder, device=DEVICE), load(folder, dtype, DEVICE)
    ours, theirs = [], []
    for prompt, reply, steps in runs:
        expected = _at_reported(logprobs(exact, prompt, reply), steps)
        ours.append(_reported(steps) - expected)
        theirs.append(_at_reported(logprobs(rounded, prompt, reply), steps) - expected)
    ours, theirs = torch.cat(ours).abs(), torch.cat(theirs).abs()
    print(
        f"mean error {ours.mean():.2g}, transformers {theirs.mean():.2g}; largest {ours.max():.2g}, {theirs.max():.2g}"
    )
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()
