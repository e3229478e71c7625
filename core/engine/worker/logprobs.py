"""Logprobs of sampled tokens and of prompts: worked out on the device, and read on the host."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.model.layers.embedding import Head
from engine.scheduler.step import Logprobs, PromptLogprobs
from engine.worker.staging import upload

_LOWEST = -9999.0  # JSON has no -inf

Report = Sequence[Tensor]
"""The fields of `Logprobs`, with a line for each token."""


def report(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Report:
    chosen = logprobs.gather(1, tokens[:, None].long())
    top_values, top_tokens = logprobs.topk(min(alternatives, logprobs.shape[1]))
    ranks = (logprobs > chosen).sum(-1, dtype=torch.int32) + 1
    return chosen[:, 0].clamp(min=_LOWEST), ranks, top_tokens, top_values.clamp(min=_LOWEST)


def score_prompt(head: Head, stream: Tensor, score: PromptLogprobs, room: Tensor) -> Report:
    """`stream` has a line for each target. Their logits pass through `room`, a few lines at a time.

    That is the buffer for sampling, so the warm-up has already met these sizes, with their kernels and their memory.
    """
    targets, parts = upload(score.targets, stream.device), []
    for lines, tokens in zip(stream.split(len(room)), targets.split(len(room)), strict=True):
        logits = head.logits(lines.clone(), room[: len(lines)])  # a slice may be less aligned than kernels expect
        parts.append(report(logits.log_softmax(-1), tokens, score.num_logprobs))
    return [torch.cat(field) for field in zip(*parts, strict=True)]


def read(fields: Report, alternatives: Iterable[int]) -> list[Logprobs]:
    lines = zip(alternatives, *(field.tolist() for field in fields), strict=True)
    return [Logprobs(chosen, rank, tokens[:count], values[:count]) for count, chosen, rank, tokens, values in lines]
