"""The envelope that chat and completions share: choices, usage and logprobs."""

import time
from abc import abstractmethod
from collections.abc import Sequence

import msgspec

from engine.frontend.outputs import Logprob
from engine.server.context import response_id
from engine.server.protocol.bodies import ChoicesRequest
from engine.server.protocol.choice import Choice, count_tokens
from engine.server.protocol.errors import Json
from engine.server.protocol.writer import Writer

_DONE = b"data: [DONE]\n\n"


class ChoicesWriter(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: ChoicesRequest, choices: Sequence[Choice]) -> None:
        self.choices = choices
        options = body.stream_options
        self._with_ids, self._ids_as_names = body.return_token_ids, body.return_tokens_as_token_ids
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._scored: dict[Choice, list[msgspec.Raw]] = {}
        self._final_usage = options and options.include_usage
        self._running_usage = options and options.continuous_usage_stats
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {
            "id": f"{self.id_prefix}-{response_id()}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        return self._envelope(self.choices) | self._usage(self.choices)

    def read_prompt(self, choice: Choice) -> None:
        if self._with_prompt_logprobs:
            self._scored[choice] = _scored(choice)

    def chunk(self, choice: Choice) -> bytes:
        body = self._envelope([choice])
        if self._running_usage:
            body |= _usage(len(choice.reply.request.prompt), choice.reply.cached_tokens, choice.tokens)
        return _event(body)

    def ending(self) -> bytes:
        return (_event(self._envelope([]) | self._usage(self.choices)) if self._final_usage else b"") + _DONE

    def failure(self, error: Json) -> bytes:
        return _event(error) + _DONE

    def _envelope(self, choices: Sequence[Choice]) -> Json:
        return self._head | {"choices": [self._choice(choice) for choice in choices]}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        return _usage(*count_tokens(choices))

    @abstractmethod
    def _choice(self, choice: Choice) -> Json: ...

    def _about_prompt(self, choice: Choice) -> Json:
        about: Json = {"prompt_token_ids": choice.reply.request.prompt} if self._with_ids else {}
        if self._with_prompt_logprobs:
            about["prompt_logprobs"] = self._scored.pop(choice, None) or _scored(choice)
        return about

    def _name(self, token: int, logprob: Logprob) -> str:
        return f"token_id:{token}" if logprob.decoded_token is None or self._ids_as_names else logprob.decoded_token


def encoded(value: object) -> msgspec.Raw:
    """One token's logprobs as JSON. Encoding a million of them in one call would stall every stream."""
    return msgspec.Raw(msgspec.json.encode(value))


def _scored(choice: Choice) -> list[msgspec.Raw]:
    return list(map(encoded, choice.reply.prompt_logprobs()))


def _usage(prompt: int, cached: int, completion: int) -> Json:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
