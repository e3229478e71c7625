"""Text to tokens and back. None of it runs a repository's code."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from engine.frontend.tokenizer.escaping import ESCAPE, EscapedEncoder
from engine.frontend.tokenizer.loading import load_tokenizer
from engine.model.checkpoint.source import Source
from engine.utils.errors import RequestError
from engine.worker.structured.vocabulary import speller

_CONTEXT_TOKENS = 4  # of the prompt: they decide whether the reply starts with a space
_CHUNK = 2**16  # characters
_TOKENS_A_CUT = 64  # more than cutting a text in two can add
_HARMLESS_EXCESS = 2**19  # characters
_MOST_HELD, _LONGEST_CHARACTER = 32, 4


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self.original = load_tokenizer(source)
        self._backend = self.original.backend_tokenizer
        self._special = {token for token, added in self._backend.get_added_tokens_decoder().items() if added.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt holds half of a surrogate pair. Send valid Unicode.", "prompt") from None
        if ESCAPE in text:
            return self._escaped_encoder.encode(text, add_special_tokens=add_special_tokens)
        # Unlike `encode`, this lets other threads run.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    @functools.cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._backend)

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has far more than `tokens` tokens. It counts in chunks: encoding takes 300 bytes a token."""
        counted = 0
        for start in range(0, len(text), _CHUNK):
            if counted + len(text) - start <= tokens + _HARMLESS_EXCESS:
                return False
            counted += len(self.encode(text[start : start + _CHUNK])) - _TOKENS_A_CUT
            if counted > tokens:
                return True
        return False

    def part_of_text(self, token: int) -> bytes:
        """The bytes of a token that is not whole characters, which `decode` would replace."""
        return self._spell(self._backend.id_to_token(token))

    @functools.cached_property
    def _spell(self) -> Callable[[str], bytes]:
        return speller(self._backend.decoder)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(tokens), skip_special_tokens=skip_special_tokens)
        return text

    def stream(self, prompt: Sequence[int], *, skip_special_tokens: bool) -> "TextStream":
        context = list(prompt[-_CONTEXT_TOKENS:])
        whole = not self.decode(context).endswith("\ufffd")
        return TextStream(self._backend, context if whole else [], skip_special_tokens, self._special)


class TextStream:
    """An incremental detokenizer. It holds tokens back until they make whole characters."""

    def __init__(self, backend: Any, context: list[int], skip_special_tokens: bool, special: Container[int]) -> None:
        self._backend, self._skip, self._special = backend, skip_special_tokens, special
        self._stream = DecodeStream(context, skip_special_tokens)
        self._held: list[int] = []
        self.markers: Mapping[int, str] = {}
        """Special tokens that are shown even where the others are skipped."""

    def add(self, token: int) -> str:
        if self._skip and token in self.markers:
            if self._held:
                self._stream = DecodeStream([], self._skip)
            return self.flush() + self.markers[token]
        # The decoder reads all that it holds for every token, so it must not pile up those that make no text.
        if (self._skip and token in self._special) or self._backend.id_to_token(token) is None:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # some decoders rewrite earlier text when a stray byte follows it
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if text:
            self._held.clear()
        return text or (self._release_stray_bytes() if len(self._held) >= _MOST_HELD else "")

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._decode(held)

    def _release_stray_bytes(self) -> str:
        """Decodes all held tokens but the last few, which alone can still become a character."""
        held, whole = self._held, self._decode(self._held)
        for kept in range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER):
            if (text := self._decode(held[:-kept])) + self._decode(held[-kept:]) == whole:
                self._stream, self._held = DecodeStream([], self._skip), []
                return text + "".join(map(self.add, held[-kept:]))
        return ""

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=self._skip)
        return text
