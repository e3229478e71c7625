"""Reads a tool call whose arguments are in tags, and streams them as a JSON object.

Values are not escaped, so one may hold its own closing tag. That tag counts only if the next argument or the call's end
follows it.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from engine.frontend.chat.calls import LONGEST_HEAD, name_in_head
from engine.frontend.chat.values import StatedJson, ValueType
from engine.spec.formats import Piece, ToolFormat

KEY = r'[^\s\x1c-\x1f<>"](?:[^\n<>"]{0,254}?[^\s\x1c-\x1f<>"])?'
"""What an argument's name must be like for tags to carry it. U+001C to U+001F are spaces only to Python's `re`."""
_SNIFFED = 16  # how many of a value's first characters are examined to see if it can stream as a string


def tag_markers(form: ToolFormat) -> tuple[str, str]:
    """The tags that open and close an argument. The parser must pass each to `TagReader.read` on its own."""
    if form.tag_prefix:
        return f"{form.tag_prefix}<", f"{form.tag_prefix}</"
    before_key, _, after_value = form.argument_tags
    return before_key.strip(), after_value.strip()


@functools.cache
def _key_pattern(before_value: str) -> re.Pattern[str]:
    return re.compile(
        r"\s*".join(["", f"({KEY})", *map(re.escape, re.split(r"\s+|(?<=>)(?=<)", before_value.strip()))])
    )


class BareValue:
    """One value. A string is passed on as it comes, and anything else when it is whole."""

    def __init__(self, kind: ValueType, padding: str, emit: Callable[[str], None]) -> None:
        self._kind, self._padding, self._emit = kind, padding, emit
        self._parts: list[str] = []
        self._length = 0
        self._streaming = False

    def add(self, text: str) -> None:
        if text:
            text, self._padding = text.removeprefix(self._padding), ""
        self._parts.append(text)
        may_show = self._length < _SNIFFED
        self._length += len(text)
        if self._streaming or (may_show and self._kind.is_string("".join(self._parts))):
            self.stream()

    def stream(self) -> None:
        """Passes on what has come, as part of a string."""
        quoted = json.dumps("".join(self._parts), ensure_ascii=False)
        self._emit(quoted[1:-1] if self._streaming else quoted[:-1])
        self._parts, self._streaming = [], True

    def finish(self) -> None:
        self._emit('"' if self._streaming else self._kind.to_json("".join(self._parts)))


class TagReader:
    """`CallReader`, for a format with an `argument`. A call that is cut short or malformed gives unfinished JSON."""

    def __init__(
        self, form: ToolFormat, functions: Mapping[str, Any], emit: Callable[[Piece], None], *, known_only: bool
    ) -> None:
        self._form, self._functions, self._emit, self._known_only = form, functions, emit, known_only
        self._opener, self._closer = tag_markers(form)
        self._tail = form.tail.strip()
        _, self._before_value, after_value = form.argument_tags
        self._end_padding = after_value.removesuffix(after_value.lstrip())
        self._parameters: Any = None
        self._separator = ""
        self._value: BareValue | None = None
        self._held: list[str] = []  # what may be the value's padding and closing tag
        self._closed = False  # a closing tag is held
        self.text = ""
        """The head, or the key, that is being read."""
        self.named = self.done = False

    @property
    def in_string(self) -> bool:
        return self._value is not None and not self._closed

    def read(self, text: str) -> str:
        """Consumes a marker or a run of text, and returns what is left of it after the call."""
        if self._value:
            self._read_value(self._value, text)
            return ""
        if not self.named and text in (self._opener, self._tail):
            self._announce(has_arguments=text == self._opener)
            return "" if self.named else text
        known = len(self.text)
        self.text += text[: LONGEST_HEAD - known]
        for before_value in (self._before_value, self._form.before_json) if self.named else ():
            if key := _key_pattern(before_value).match(self.text):
                self._begin_value(key[1], before_value)
                return text[key.end() - known :]
        self.done = len(self.text) == LONGEST_HEAD
        return text[LONGEST_HEAD - known :]

    def close(self, *, cut: bool = False) -> None:
        """Ends the call. `cut` says that the token limit did that, so that more arguments may have been due."""
        if self._value and self._closed:
            self._value.finish()
            self._pass_on("" if cut else "}")
        elif self._value:
            self._value.stream()
        elif not (self.named or cut):
            self._announce(has_arguments=False)
        self.done = True

    def _announce(self, *, has_arguments: bool) -> None:
        name = name_in_head(self._form, self.text)
        # A word between two markers is more often prose than a call.
        only_a_word = not has_arguments and name == self.text.strip()
        if name and (name in self._functions or not (self._known_only or only_a_word)):
            self.named, self.text = True, ""
            self._parameters = self._functions.get(name, {}).get("parameters")
            self._emit(("call", name))
            self._pass_on("{" if has_arguments else "{}")
        self.done = not (self.named and has_arguments)

    def _begin_value(self, key: str, before_value: str) -> None:
        self._pass_on(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: ")
        if not self._form.json_argument:
            kind = ValueType(self._parameters).member(key)
        else:
            kind = ValueType({"type": "string"}) if before_value == self._before_value else StatedJson()
        self._value = BareValue(kind, before_value.removeprefix(before_value.rstrip()), self._pass_on)
        self._separator, self.text = ", ", ""

    def _read_value(self, value: BareValue, text: str) -> None:
        if self._closed and text == self._tail:
            self.close()
        elif self._closed and text == self._opener:
            value.finish()
            self._value, self._held, self._closed = None, [], False
        elif self._closed and text.isspace():
            self._held.append(text)
        else:
            closes = text in (self._closer, self._tail)  # models sometimes leave the last closing tag out
            pending = "".join(self._held) + ("" if closes else text)
            body = pending.removesuffix(self._end_padding)
            value.add(body)
            self._held, self._closed = [pending[len(body) :], text if closes else ""], closes

    def _pass_on(self, text: str) -> None:
        if text:
            self._emit(("arguments", text))
