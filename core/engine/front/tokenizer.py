"""Text to tokens and back, and chat templates. None of it runs a repository's code."""

import inspect
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from engine.checkpoint.source import Source
from engine.errors import RequestError
from engine.front.vocabularies import load_tokenizer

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

    def render_chat(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        template_arguments: dict[str, Any] | None,
    ) -> str:
        if not self.original.chat_template:
            raise RequestError("This model has no chat template. Send a plain prompt instead.", "messages")
        if not messages:
            raise RequestError("messages is empty. Send at least one.", "messages")
        # These would steer transformers instead of reaching the template; one of them replaces it.
        reserved = inspect.signature(self.original.apply_chat_template).parameters
        if taken := sorted(reserved.keys() & (template_arguments or {}).keys()):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.", "chat_template_kwargs")
        conversation = [_as_text(message) for message in messages]
        try:
            text: str = self.original.apply_chat_template(
                conversation,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(template_arguments or {}),
            )
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        return text

    def stream(self, prompt: Sequence[int], *, skip_special_tokens: bool) -> "TextStream":
        context = list(prompt[-_CONTEXT_TOKENS:])
        whole = not self.decode(context).endswith("\ufffd")
        return TextStream(self._backend, context if whole else [], skip_special_tokens)


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a `role` and a `content`.", "messages")
    content = message.get("content") or ""
    if isinstance(content, list):
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        content = None if any(not isinstance(text, str) for text in texts) else "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise RequestError("Only text is supported: `content` must be a string or a list of text parts.", "messages")
    return message | {"content": content}


class TextStream:
    """Holds tokens back until they make whole characters."""

    def __init__(self, backend: Any, context: list[int], skip_special_tokens: bool) -> None:
        self._backend, self._skip = backend, skip_special_tokens
        self._stream = DecodeStream(context, skip_special_tokens)
        self._held: list[int] = []

    def add(self, token: int) -> str:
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
