"""Reads a tool call whose arguments are nested elements, and streams them as a JSON object.

Every tag follows the format's `tag_prefix`, which no value holds. So a closing tag ends the innermost element, whatever
its name.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.frontend.chat.calls import ITEM, LONGEST_HEAD, name_in_head
from engine.frontend.chat.tags import BareValue, tag_markers
from engine.frontend.chat.values import ValueType, of_empty_element
from engine.spec.formats import Piece, ToolFormat

_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass
class _Element:
    """An open element. Its first content shows whether it is a scalar, a list or an object."""

    kind: ValueType
    space: list[str] = field(default_factory=list)
    """What it holds, while that is only whitespace."""
    scalar: BareValue | None = None
    closer: str = ""
    """The bracket that ends it, if it holds elements."""
    count: int = 0


class NestedReader:
    """`CallReader`, for a format with a `tag_prefix`. A call that is cut short gives unfinished JSON."""

    def __init__(self, form: ToolFormat, functions: Mapping[str, Any], emit: Callable[[Piece], None]) -> None:
        self._form, self._functions, self._emit = form, functions, emit
        self._opener, self._closer = tag_markers(form)
        self._open: list[_Element] = []  # the first is the call itself
        self._tag = ""  # the marker of the tag that is being read
        self.text = ""
        """The head, or the name in a tag, that is being read."""
        self.named = self.done = False

    @property
    def in_string(self) -> bool:
        return len(self._open) > 1

    def read(self, text: str) -> str:
        """Consumes a marker or a run of text, and returns what is left of it after the call."""
        if text == self._form.end.strip():  # the model has left closing tags out
            self._close_elements(0)
        elif text.startswith(self._opener):  # a marker, which may be a longer one that spells a whole tag
            if not self.named and not self._announce():
                return text
            self._tag = self._closer if text.startswith(self._closer) else self._opener
            self.text = ""
            return self._read_name(text.removeprefix(self._tag))
        elif self._tag or not self.named:
            return self._read_name(text)
        else:
            self._add_text(text)
        return ""

    def close(self, *, cut: bool = False) -> None:
        """Ends the call. `cut` says that the token limit did that, so that more arguments may have been due."""
        if not (self.named or cut):
            self._announce()
        if len(self._open) == 1 and not (cut or self._tag):
            self._close_elements(0)
        elif self._open and (scalar := self._open[-1].scalar):
            scalar.stream()
        self.done = True

    def _announce(self) -> bool:
        if name := name_in_head(self._form, self.text):
            self.named, self.text = True, ""
            self._open = [_Element(ValueType(self._functions.get(name, {}).get("parameters")), closer="}")]
            self._emit(("call", name))
            self._pass_on("{")
        self.done = not self.named
        return self.named

    def _read_name(self, text: str) -> str:
        taken = text[: LONGEST_HEAD - len(self.text)]
        if self._tag and ">" in taken:
            name = taken.partition(">")[0]
            if self._tag == self._opener:
                self._open_element((self.text + name).strip())
            else:
                self._close_elements(max(len(self._open) - 1, 1))
            self._tag = self.text = ""
            return text[len(name) + 1 :]
        self.text += taken
        self.done = len(self.text) == LONGEST_HEAD
        return text[len(taken) :]

    def _add_text(self, text: str) -> None:
        element = self._open[-1]
        if element.scalar:
            element.scalar.add(text)
        elif not element.closer:  # text between elements means nothing
            element.space.append(text)
            if not text.isspace():
                element.scalar = BareValue(element.kind, "", self._pass_on)
                element.scalar.add("".join(element.space))

    def _open_element(self, name: str) -> None:
        if self._open[-1].scalar:  # its closing tag was left out
            self._close_elements(len(self._open) - 1)
        parent = self._open[-1]
        if parent.closer:
            self._pass_on(", " if parent.count else "")
        else:
            is_list = name == ITEM and "array" in parent.kind.types
            self._pass_on("[" if is_list else "{")
            parent.closer = "]" if is_list else "}"
        if parent.closer == "]":
            self._open.append(_Element(parent.kind.item(parent.count)))
        else:
            self._pass_on(f"{json.dumps(name, ensure_ascii=False)}: ")
            self._open.append(_Element(parent.kind.member(name)))
        parent.count += 1

    def _close_elements(self, kept: int) -> None:
        while len(self._open) > kept:
            element = self._open.pop()
            empty = of_empty_element(element.kind.types)
            if element.scalar:
                element.scalar.finish()
            elif element.closer:
                self._pass_on(element.closer)
            else:
                self._pass_on(json.dumps("".join(element.space)) if empty == "string" else _EMPTY[empty])
        self.done = not self._open

    def _pass_on(self, text: str) -> None:
        if text:
            self._emit(("arguments", text))
