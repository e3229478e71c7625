"""Checks a request to embed or score, makes the engine's requests for it, and turns their vectors into results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from engine.config.options import Options
from engine.config.pooling import Pooling, PoolingParams
from engine.config.sampling_params import SamplingParams
from engine.frontend.pooling.prompts import PairTemplate, Prompt, encode_texts
from engine.frontend.reply import Reply
from engine.utils.errors import EngineError, RequestError
from engine.worker.messages import Pooled

if TYPE_CHECKING:
    from engine.frontend.frontend import Frontend

Floats = NDArray[np.float32]

_NO_TEXT = SamplingParams(detokenize=False)
_MOST_REPEATED = 2**25  # characters: the instruction, and a single query, are tokenized again for each document
_SMALLEST_NORM = 1e-12


@dataclass(frozen=True)
class Job:
    """One call's replies, to be submitted."""

    replies: list[Reply]
    read: Callable[[Floats], Floats]
    """From the replies' vectors to an embedding for each input, or a score for each pair."""
    pairs: Sequence[tuple[int, int]] = ()
    """If scores are similarities: the indices of each pair's two replies."""

    @property
    def num_tokens(self) -> int:
        return sum(len(reply.request.prompt) for reply in self.replies)

    def results(self) -> Floats:
        """Call it when all replies have finished."""
        for reply in self.replies:
            if reply.vector is None:
                raise EngineError(str(reply.output.stop_reason))
        vectors = np.frombuffer(b"".join(reply.vector or b"" for reply in self.replies), np.float32)
        results = self.read(vectors.reshape(len(self.replies), -1))
        if not self.pairs:
            return results
        first, second = np.array(self.pairs).T
        similarities: Floats = np.einsum("ij,ij->i", results[first], results[second])
        return similarities


class PoolingJobs:
    """Makes jobs for a frontend's model, in any thread. It refuses them all if that model generates text."""

    def __init__(self, frontend: "Frontend", options: Options, pooled: Pooled | None) -> None:
        self._frontend = frontend
        self._pooled = pooled
        self._template = None
        if not pooled:
            return
        settings = pooled.settings
        try:
            if settings.embeds:
                self._dimensions(None)
            if pooled.pair_template and not options.skip_tokenizer_init:
                source = None if settings.has_pair_template else pooled.pair_template
                self._template = PairTemplate(frontend.tokenizer, source, escapes=not options.parse_special_tokens)
                self._template.render(settings.default_prompt)
        except RequestError as error:
            raise EngineError(str(error)) from None

    @property
    def _settings(self) -> Pooling:
        if not self._pooled:
            raise RequestError(
                "This model generates text, and makes no embeddings or scores. Serve an embedding or reranking model, "
                "with --runner pooling if it is not recognised as one.",
                "model",
            )
        return self._pooled.settings

    def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        params: PoolingParams,
        *,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        priority: int = 0,
        first_index: int = 0,
    ) -> Job:
        """`inputs` are texts, or token ids that are taken as they are. Errors count them from `first_index`."""
        settings = self._settings
        if not settings.embeds:
            raise RequestError("This model scores pairs, and makes no embeddings. Use it to rerank or score.", "model")
        choices = (params.normalize, params.use_activation, settings.normalize)
        normalize = next(choice for choice in choices if choice is not None)
        read = partial(_embeddings, dimensions=self._dimensions(params.dimensions), normalize=normalize)
        prompts = self._encode(inputs, self._limit(params), "input", add_special_tokens=add_special_tokens)
        return Job(self._replies(prompts, "input", cache_salt, priority, first_index), read)

    def score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        *,
        instruction: str | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> Job:
        """Scores each document against its query, or against the only one. An embedding model gives the cosine."""
        settings, field = self._settings, "documents"
        if len(queries) not in (1, len(documents)) or not documents:
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give at least one document, and "
                "one query or one for each.",
                field,
            )
        if instruction and not self._template:
            raise RequestError("This model takes no instruction. Leave it out, or put it in the query.", "instruction")
        limit = self._limit(params)
        owners = [index % len(queries) for index in range(len(documents))]
        if not settings.scores:
            read = partial(_embeddings, dimensions=self._dimensions(params.dimensions), normalize=True)
            replies = self._replies(self._encode([*queries, *documents], limit, field), field, cache_salt, priority)
            return Job(replies, read, [(owner, len(queries) + index) for index, owner in enumerate(owners)])

        if params.dimensions:
            raise RequestError("A score has no dimensions. Leave them out.", "dimensions")
        prefix = "" if self._template else settings.default_prompt
        instruction = self._text(instruction, limit, "instruction") if instruction else ""
        queries = [self._text(prefix + query, limit, "query") for query in queries]
        repeated = len(instruction) + (len(queries[0]) if len(queries) == 1 else 0)
        if repeated * len(documents) > _MOST_REPEATED:
            raise RequestError("The query is too long for so many documents. Split the request up.", field)
        pairs = [
            (queries[owner], self._text(text, limit, field)) for owner, text in zip(owners, documents, strict=True)
        ]
        if self._template:
            prompts = self._template.encode(pairs, instruction or settings.default_prompt, limit)
        else:
            prompts = encode_texts(self._frontend.tokenizer, pairs, limit)
        sigmoid = settings.sigmoid if params.use_activation is None else params.use_activation
        return Job(self._replies(prompts, field, cache_salt, priority), partial(_scores, sigmoid=sigmoid))

    def _dimensions(self, asked: int | None) -> int:
        settings = self._settings
        size = self._pooled.size - settings.scores if self._pooled else 0
        dimensions = asked or settings.dimensions or size
        allowed = settings.allowed_dimensions
        if dimensions > size or (allowed and dimensions not in (*allowed, size)):
            choices = f"one of {', '.join(map(str, allowed))}" if allowed else f"at most {size}"
            raise RequestError(
                f"This model has no embeddings of {dimensions} dimensions. Ask for {choices}.", "dimensions"
            )
        return dimensions

    def _limit(self, params: PoolingParams) -> int | None:
        """The length to which prompts are cut, if they are."""
        limit, context = params.truncate_prompt_tokens, self._frontend.max_length
        if limit and limit > context:
            raise RequestError(
                f"truncate_prompt_tokens is more than this model's context of {context}. Lower it, or give -1.",
                "truncate_prompt_tokens",
            )
        return context if limit == -1 else limit

    def _encode(
        self, inputs: Sequence[str | Sequence[int]], limit: int | None, field: str, *, add_special_tokens: bool = True
    ) -> Iterable[Prompt]:
        frontend, prefix = self._frontend, self._settings.default_prompt
        texts = [self._text(prefix + each, limit, field) for each in inputs if isinstance(each, str)]
        encoded = iter(
            encode_texts(frontend.tokenizer, texts, limit, add_special_tokens=add_special_tokens) if texts else ()
        )
        for each in inputs:
            yield next(encoded) if isinstance(each, str) else Prompt(frontend.checked(each[:limit], field))

    def _text(self, text: str, limit: int | None, field: str) -> str:
        """Checks a text before it is tokenized, which for a huge one would take gigabytes."""
        frontend = self._frontend
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{field} holds half of a surrogate pair. Send valid Unicode.", field) from None
        most = frontend.max_tokenized if limit else frontend.max_length
        if frontend.tokenizer.far_exceeds(text, most):
            raise RequestError(f"A text in {field} has far more than {most} tokens. Shorten it.", field)
        return text.lower() if self._settings.lowercase else text

    def _replies(
        self, prompts: Iterable[Prompt], field: str, cache_salt: str | None, priority: int, first_index: int = 0
    ) -> list[Reply]:
        frontend = self._frontend
        shared = frontend.blank_request(cache_salt, priority)
        replies = []
        for index, (tokens, second_segment) in enumerate(prompts, first_index):
            if not tokens:
                raise RequestError(f"Item {index} of {field} is empty. Send at least one token.", field)
            if len(tokens) > frontend.max_length:
                raise RequestError(
                    f"This model's maximum context length is {frontend.max_length} tokens. Item {index} of {field} "
                    f"makes a prompt of {len(tokens)}. Shorten it, or set truncate_prompt_tokens to -1.",
                    field,
                )
            if max(tokens) >= frontend.vocab_size:  # a tokenizer may have more tokens than the model
                frontend.checked(tokens, field)
            request = replace(shared, id=frontend.next_id(), prompt=tokens, max_tokens=1, second_segment=second_segment)
            replies.append(Reply(request, 0, _NO_TEXT, None))
        return replies


def _embeddings(vectors: Floats, dimensions: int, normalize: bool) -> Floats:
    embeddings = vectors[:, :dimensions]
    if normalize:
        embeddings = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), _SMALLEST_NORM)
    return embeddings


def _scores(vectors: Floats, sigmoid: bool) -> Floats:
    logits = vectors[:, -1]
    return np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits
