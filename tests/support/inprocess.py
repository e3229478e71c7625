"""The step loop in this process and without the self-test, which would run every kernel a second time."""

from unittest import mock

import torch

from engine.config.options import parse_options
from engine.scheduler.request import Request
from engine.scheduler.step import Sampling
from engine.worker import startup


@torch.inference_mode()
def start_with_self_test(folder, **options):
    return startup.start(parse_options({"model": str(folder), **options}))


def start(folder, **options):
    with mock.patch.object(startup, "self_test"):
        return start_with_self_test(folder, **options)


@torch.inference_mode()
def greedy(folder, prompts, tokens, **options):
    """Returns the runner, and runs as `oracle.greedy` does."""
    rank = start(folder, **options)
    scheduler, runner = rank.scheduler, rank.runner
    runs = [(prompt, [], []) for prompt in prompts]
    for id_, prompt in enumerate(prompts):
        scheduler.add(Request(id=id_, prompt=prompt, max_tokens=tokens, sampling=Sampling(logprobs=10)))
    while step := scheduler.schedule():
        for update in scheduler.retire(step, runner.launch(step).wait()):
            _, reply, steps = runs[update.id]
            reply.append(update.token)
            steps.append(dict(zip(update.logprobs.top_tokens, update.logprobs.top_values, strict=True)))
    return runner, runs
