"""Logprobs of sampled tokens and of prompts: computed on the device, and read on the host."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.model.layers.model import Model
from engine.scheduler.step import Logprobs, PromptLogprobs
from engine.worker.staging import upload

_LOWEST = -9999.0  # JSON has no -inf

Report = Sequence[Tensor]
"""The fields of `Logprobs`, with a row for each token."""


def report(logprobs: Tensor, tokens: Tensor, num_logprobs: int) -> Report:
    chosen = logprobs.gather(1, tokens[:, None].long())
    top_values, top_tokens = logprobs.topk(min(num_logprobs, logprobs.shape[1]))
    ranks = (logprobs > chosen).sum(-1, dtype=torch.int32) + 1
    return chosen[:, 0].clamp(min=_LOWEST), ranks, top_tokens, top_values.clamp(min=_LOWEST)


def report_prompt(model: Model, hidden_states: Tensor, wanted: PromptLogprobs, scratch: Tensor) -> Report:
    """The logprobs of prompt tokens. `hidden_states` has a row for each of the targets.

    Their logits pass through `scratch`, a few rows at a time. That is the buffer for sampling, so the warm-up has
    already met these sizes, with their kernels and their memory.
    """
    targets = upload(wanted.targets, hidden_states.device)
    parts = []
    for rows, tokens in zip(hidden_states.split(len(scratch)), targets.split(len(scratch)), strict=True):
        logits = model.logits(rows.clone(), scratch[: len(rows)])  # a slice may lose the alignment
        parts.append(report(logits.log_softmax(-1), tokens, wanted.num_logprobs))
    return [torch.cat(field) for field in zip(*parts, strict=True)]


def read(fields: Report, num_logprobs: Iterable[int]) -> list[Logprobs]:
    rows = zip(num_logprobs, *(field.tolist() for field in fields), strict=True)
    return [Logprobs(chosen, rank, tokens[:count], values[:count]) for count, chosen, rank, tokens, values in rows]
