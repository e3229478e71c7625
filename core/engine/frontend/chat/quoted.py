"""Reads a tool call whose arguments are like JSON with bare keys and another quote, and streams them as JSON."""

import json
import re
from collections.abc import Callable, Container

from engine.frontend.chat.calls import LONGEST_HEAD, name_in_head
from engine.frontend.chat.values import ValueType
from engine.spec.formats import Piece, ToolFormat

_PUNCTUATION = re.compile(r"([{}\[\],:])")
_UNTYPED = ValueType(None, "")


class QuotedReader:
    """`CallReader`, for a format with a `quote`, which the parser must pass to `read` on its own."""

    def __init__(self, form: ToolFormat, names: Container[str] | None, emit: Callable[[Piece], None]) -> None:
        self._form, self._names, self._emit = form, names, emit
        self._open: list[str] = []  # brackets
        self._word: list[str] = []  # a key, or a value that has no quotes
        self._in_key = False
        self.text = ""
        """The head."""
        self.named = self.done = self.in_string = False

    def read(self, text: str) -> str:
        """Consumes a marker or a run of text, and returns what is left of it after the call."""
        if not self.named:
            return self._read_head(text)
        if text == self._form.quote:
            self.in_string = not self.in_string
            self._emit(("arguments", '"'))
        elif self.in_string:
            self._emit(("arguments", json.dumps(text, ensure_ascii=False)[1:-1]))
        else:
            parts = _PUNCTUATION.split(text)
            for index, part in enumerate(parts):
                self._take(part)
                if self.done:
                    return "".join(parts[index + 1 :])
        return ""

    def close(self, *, cut: bool = False) -> None:
        """Ends the call. If that is early, its JSON is left unfinished."""
        self.done = True

    def _read_head(self, text: str) -> str:
        head = text[: LONGEST_HEAD - len(self.text)].partition("{")[0]
        self.text += head
        rest = text[len(head) :]
        if rest.startswith("{"):
            name = name_in_head(self._form, self.text)
            if name and (self._names is None or name in self._names):
                self.named = True
                self._emit(("call", name))
        self.done = bool(rest) and not self.named
        return rest

    def _take(self, part: str) -> None:
        if part not in ((":", "}") if self._in_key else ("{", "}", "[", "]", ",")):
            self._word.append(part)
            return
        word = "".join(self._word).strip()
        self._word = []
        if word:
            word = json.dumps(word, ensure_ascii=False) if self._in_key else _UNTYPED.to_json(word)
        self._emit(("arguments", word + part + " " * (part in ",:")))
        if part in "{[":
            self._open.append(part)
        elif part in "}]":
            self._open.pop()
        self.done = not self._open
        self._in_key = part in "{," and self._open[-1] == "{"
