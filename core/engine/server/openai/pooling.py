"""/v1/embeddings, /rerank and /score."""

import base64
import time
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import Response
from pydantic import AliasChoices, Field, StrictInt

from engine.config.pooling import PoolingParams
from engine.frontend.pooling.jobs import Floats, Job
from engine.server.context import clean_id, current_request, response_id
from engine.server.protocol.bodies import Listed, RequestBody
from engine.server.protocol.errors import Json, json_response
from engine.server.serving import Serving
from engine.utils.errors import RequestError

_MOST_INPUTS = 4096
_DTYPES = {"float32": "f4", "float16": "f2"}
_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}


class PoolingRequest(RequestBody):
    refused: ClassVar = {
        **RequestBody.refused,
        **dict.fromkeys(("messages", "softmax", "activation", "max_tokens_per_doc", "max_tokens_per_query"), ()),
        "chat_template_kwargs": ({},),
        "stream": (False,),
        "truncation_side": ("right",),
    }

    truncate_prompt_tokens: StrictInt | None = None
    use_activation: bool | None = None
    priority: StrictInt | None = None
    cache_salt: str | None = None
    request_id: str | None = None

    def params(self, **own: Any) -> PoolingParams:
        return PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens, use_activation=self.use_activation, **own
        )


class EmbeddingRequest(PoolingRequest):
    input: str | Listed[str] | Listed[StrictInt] | Listed[Listed[StrictInt]]
    dimensions: StrictInt | None = None
    normalize: bool | None = None
    add_special_tokens: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None


class RerankRequest(PoolingRequest):
    query: str
    documents: str | Listed[str]
    top_n: Annotated[StrictInt, Field(ge=0)] | None = None
    instruction: str | None = None
    return_documents: bool | None = None


class ScoreRequest(PoolingRequest):
    text_1: str | Listed[str] = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: str | Listed[str] = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))
    instruction: str | None = None


async def create_embedding(serving: Serving, body: EmbeddingRequest) -> Response:
    """An embedding for each text, or for each list of token ids."""
    serving.check_model(body.model)
    given: Any = body.input
    inputs = _listed([given] if given and isinstance(given[0], int) else given, "input")
    params = body.params(dimensions=body.dimensions, normalize=body.normalize)

    def prepare() -> Job:
        return serving.frontend.pooling.embed(
            inputs,
            params,
            add_special_tokens=body.add_special_tokens is not False,
            cache_salt=body.cache_salt,
            priority=body.priority or 0,
        )

    def write() -> Response:
        data = [
            {"index": index, "object": "embedding", "embedding": values}
            for index, values in enumerate(_encoded(job.results(), body))
        ]
        return json_response(_listing("embd", serving, job, data))

    job = await serving.in_thread(prepare)
    await _run(serving, job, body)
    return await serving.in_thread(write)


async def create_score(serving: Serving, body: ScoreRequest) -> Response:
    """A score for each text of `text_2`, against its own text of `text_1` or the only one."""
    job = await _score(serving, body, _listed(body.text_1, "text_1"), _listed(body.text_2, "text_2"))
    scores = job.results().tolist()
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    return json_response(_listing("score", serving, job, data))


async def rerank(serving: Serving, body: RerankRequest) -> Response:
    """The documents, from the most relevant to the query down."""
    documents = _listed(body.documents, "documents")
    job = await _score(serving, body, [body.query], documents)
    scores = job.results()
    results = []
    for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
        document = {} if body.return_documents is False else {"document": {"text": documents[index]}}
        results.append({"index": index, **document, "relevance_score": float(scores[index])})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.num_tokens)
    return json_response(
        {"id": f"rerank-{response_id()}", "model": serving.model_name, "usage": usage, "results": results}
    )


async def _score(serving: Serving, body: ScoreRequest | RerankRequest, queries: list[str], documents: list[str]) -> Job:
    serving.check_model(body.model)

    def prepare() -> Job:
        return serving.frontend.pooling.score(
            queries,
            documents,
            body.params(),
            instruction=body.instruction,
            cache_salt=body.cache_salt,
            priority=body.priority or 0,
        )

    job = await serving.in_thread(prepare)
    await _run(serving, job, body)
    return job


async def _run(serving: Serving, job: Job, body: PoolingRequest) -> None:
    context = current_request.get()
    context.client_id = context.client_id or clean_id(body.request_id)
    await serving.complete(job.replies)


def _listed(given: Any, field: str) -> list[Any]:
    items = [given] if isinstance(given, str) else given
    if not 0 < len(items) <= _MOST_INPUTS:
        raise RequestError(f"{field} has {len(items)} items. Send from 1 to {_MOST_INPUTS}.", field)
    return items


def _encoded(embeddings: Floats, body: EmbeddingRequest) -> list[Any]:
    if body.encoding_format != "base64":
        return list(embeddings.tolist())
    dtype = _BYTE_ORDERS[body.endianness or "little"] + _DTYPES[body.embed_dtype or "float32"]
    return [base64.b64encode(row.tobytes()).decode() for row in embeddings.astype(dtype)]


def _listing(prefix: str, serving: Serving, job: Job, data: list[Json]) -> Json:
    return {
        "id": f"{prefix}-{response_id()}",
        "object": "list",
        "created": int(time.time()),
        "model": serving.model_name,
        "data": data,
        "usage": {"prompt_tokens": job.num_tokens, "total_tokens": job.num_tokens, "completion_tokens": 0},
    }
