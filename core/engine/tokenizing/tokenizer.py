"""Text to tokens and back. None of it runs a repository's code."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from engine.checkpoint.source import Source
from engine.errors import RequestError
from engine.tokenizing.loading import load_tokenizer

_CONTEXT_TOKENS = 4  # of the prompt: they decide whether the reply starts with a space


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self.original = load_tokenizer(source)
        self._backend = self.original.backend_tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt holds half of a surrogate pair. Send valid Unicode.", "prompt") from None
        # Unlike `encode`, this lets other threads run.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(tokens), skip_special_tokens=skip_special_tokens)
        return text

    def stream(self, prompt: Sequence[int], *, skip_special_tokens: bool) -> "TextStream":
        context = list(prompt[-_CONTEXT_TOKENS:])
        whole = not self.decode(context).endswith("\ufffd")
        return TextStream(self._backend, context if whole else [], skip_special_tokens)


class TextStream:
    """Holds tokens back until they make whole characters."""

    def __init__(self, backend: Any, context: list[int], skip_special_tokens: bool) -> None:
        self._backend, self._skip = backend, skip_special_tokens
        self._stream = DecodeStream(context, skip_special_tokens)
        self._held: list[int] = []
        self.markers: Mapping[int, str] = {}
        """Special tokens that are shown even where the others are skipped."""

    def add(self, token: int) -> str:
        if self._skip and token in self.markers:
            if self._held:
                self._stream = DecodeStream([], self._skip)
            return self.flush() + self.markers[token]
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # some decoders rewrite earlier text when a stray byte follows it
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held, self._held = self._held, []
        text: str = self._backend.decode(held, skip_special_tokens=self._skip)
        return text
