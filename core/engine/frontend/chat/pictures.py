"""How pictures get through a chat template.

While a history is escaped, merged and adapted, each picture is a mark in its message's text. Only then does it become
an image part, or, where the template has no place for one, the text that the template writes for a user's picture.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from engine.frontend.chat.history import PICTURE, Message
from engine.frontend.tokenizer.escaping import Escaper
from engine.utils.errors import RequestError

Render = Callable[[list[Message]], str]

_BEFORE, _AFTER = "probe0text", "probe1text"
_PARTS = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_PROBES: dict[str, list[Message]] = {
    "user": [{"role": "user", "content": _PARTS}],
    "tool": [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": _CALL["id"], "content": _PARTS},
    ],
}


class PictureFormat:
    def __init__(self, placeholder: str, image_token: str, render: Render, render_original: Render) -> None:
        """`render_original` applies the checkpoint's template, even if --chat-template has replaced it."""
        self._placeholder = placeholder
        self.escaper = Escaper({placeholder, image_token})
        """For all text of a conversation with pictures, even that which may spell other control tokens."""
        self._roles = {role for role in _PROBES if self._written(render, role)}
        self._text = self._written(render, "user") or self._written(render_original, "user") or placeholder

    def _written(self, render: Render, role: str) -> str | None:
        """What a template writes for an image part of this role, if that has the placeholder."""
        try:
            prompt = render(_PROBES[role])
        except RequestError:
            return None
        found = re.search(f"{_BEFORE}(.*){_AFTER}", prompt, re.DOTALL)
        return found[1] if found and found[1].count(self._placeholder) == 1 else None

    def write(self, message: Message, *, as_text: bool) -> Message:
        """The message with its pictures as the template takes them."""
        texts = message["content"].split(PICTURE)
        if len(texts) == 1:
            return message
        if as_text or message["role"] not in self._roles:
            return message | {"content": self._text.join(texts)}
        return message | {"content": _as_parts(texts)}


def _as_parts(texts: Sequence[str]) -> list[dict[str, Any]]:
    parts = []
    for index, text in enumerate(texts):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
