"""The arguments and the results of `LLM.embed` and `LLM.score`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from engine.config.pooling import PoolingParams
from engine.frontend.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from engine.frontend.pooling.jobs import Job
from engine.frontend.reply import Reply
from engine.utils.errors import RequestError


def read_params(params: PoolingParams | None, truncate_prompt_tokens: int | None) -> PoolingParams:
    if not isinstance(params, PoolingParams | None):
        raise RequestError("Give one PoolingParams, for all the prompts.", "pooling_params")
    params = params or PoolingParams()
    if truncate_prompt_tokens is None:
        truncate_prompt_tokens = params.truncate_prompt_tokens
    return dataclasses.replace(params, truncate_prompt_tokens=truncate_prompt_tokens)


def read_inputs(prompts: Any) -> list[str | Sequence[int]]:
    inputs: list[str | Sequence[int]] = []
    for prompt in [prompts] if isinstance(prompts, str | Mapping) else prompts:
        given: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        keys = list(given) if isinstance(given, Mapping) else []
        if keys == ["prompt"] and isinstance(given["prompt"], str):
            inputs.append(given["prompt"])
        elif keys == ["prompt_token_ids"] and hasattr(given["prompt_token_ids"], "__len__"):
            inputs.append(list(given["prompt_token_ids"]))
        else:
            raise RequestError('A prompt must be a string, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")
    return inputs


def read_texts(prompts: Any) -> list[str]:
    inputs = read_inputs(prompts)
    texts = [each for each in inputs if isinstance(each, str)]
    if len(texts) < len(inputs):
        raise RequestError("Only texts can be scored, not token ids.", "prompt")
    return texts


def embedding_outputs(job: Job) -> dict[Reply, EmbeddingRequestOutput]:
    embeddings = job.results().tolist()
    return {
        reply: EmbeddingRequestOutput(
            str(reply.request.id), EmbeddingOutput(values), reply.request.prompt, reply.cached_tokens
        )
        for reply, values in zip(job.replies, embeddings, strict=True)
    }


def scoring_outputs(job: Job) -> list[ScoringRequestOutput]:
    groups = [[job.replies[index] for index in pair] for pair in job.pairs] or [[reply] for reply in job.replies]
    return [
        ScoringRequestOutput(
            str(group[-1].request.id),
            ScoringOutput(score),
            [token for reply in group for token in reply.request.prompt],
            sum(reply.cached_tokens for reply in group),
        )
        for group, score in zip(groups, job.results().tolist(), strict=True)
    ]
