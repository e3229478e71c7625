"""Replies in OpenAI's formats: whole, or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from engine.front.reply import Reply
from engine.outputs import Logprob
from engine.server.requests import Generation

Json = dict[str, Any]


def error_body(message: str, status: int, field: str | None = None) -> Json:
    kinds = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}
    kind = kinds.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


class Writer(ABC):
    """Remembers how much of each reply it has written, so a whole answer is just one long chunk."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: Generation, replies: Sequence[Reply], top_logprobs: int) -> None:
        self._body, self._replies, self._top_logprobs = body, replies, top_logprobs
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._index = {reply: index for index, reply in enumerate(replies)}
        self._written = dict.fromkeys(replies, (0, 0))  # tokens, characters

    def write(self, replies: Sequence[Reply]) -> Json:
        return self._head | {"choices": [self._choice(reply) for reply in replies]}

    def usage(self) -> Json:
        firsts = [reply for reply in self._replies if reply.output.index == 0]
        prompt = sum(len(reply.request.prompt) for reply in firsts)
        completion = sum(len(reply.output.token_ids) for reply in self._replies)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        cached = sum(reply.cached_tokens for reply in firsts)
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _choice(self, reply: Reply) -> Json:
        output, (tokens, characters) = reply.output, self._written[reply]
        self._written[reply] = len(output.token_ids), len(output.text)
        choice = {
            "index": self._index[reply],
            **self._text(reply, output.text[characters:], first=not tokens),
            "logprobs": None if output.logprobs is None else self._logprobs(output.logprobs[tokens:], characters),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids[tokens:]
        return choice

    def _name(self, token: int, logprob: Logprob) -> str:
        if logprob.decoded_token is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return logprob.decoded_token

    @abstractmethod
    def _text(self, reply: Reply, text: str, *, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, steps: list[dict[int, Logprob]], offset: int) -> Json: ...


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, reply: Reply, text: str, *, first: bool) -> Json:
        prompt = {"prompt_token_ids": reply.request.prompt} if first and self._body.return_token_ids else {}
        return {"text": text, **prompt}

    def _logprobs(self, steps: list[dict[int, Logprob]], offset: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in steps:
            token, chosen = next(iter(step.items()))
            top: dict[str, float] = {}
            for item in step.items():
                top.setdefault(self._name(*item), item[1].logprob)  # parts of characters all read alike
            for column, value in zip(
                columns.values(), (self._name(token, chosen), chosen.logprob, top, offset), strict=True
            ):
                column.append(value)
            offset += len(chosen.decoded_token or "")
        return columns


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def write(self, replies: Sequence[Reply]) -> Json:
        first = self._body.return_token_ids and not any(tokens for tokens, _ in self._written.values())
        return super().write(replies) | ({"prompt_token_ids": self._replies[0].request.prompt} if first else {})

    def _text(self, reply: Reply, text: str, *, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, steps: list[dict[int, Logprob]], offset: int) -> Json:
        def entry(token: int, logprob: Logprob) -> Json:
            encoded = list((logprob.decoded_token or "").encode())
            return {"token": self._name(token, logprob), "logprob": logprob.logprob, "bytes": encoded}

        content = []
        for step in steps:
            likeliest = sorted(step.items(), key=lambda item: item[1].rank)[: self._top_logprobs]
            content.append(entry(*next(iter(step.items()))) | {"top_logprobs": [entry(*item) for item in likeliest]})
        return {"content": content}
