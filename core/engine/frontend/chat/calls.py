"""One tool call: read as it is generated, or written as the model would."""

import functools
import json
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec

from engine.spec.formats import Piece, ToolFormat

NAME = r'[^\s"\\<>\[\]{}`]+'
"""What a tool's name must be like for every format to carry it."""
LONGEST_HEAD = 512
ITEM = "item"
"""What a list's elements are called, in a format with a `tag_prefix`."""
_OUTSIDE_STRING, _INSIDE_STRING = re.compile(r'["{}]'), re.compile(r'["\\]')


def layout(form: ToolFormat, name: str) -> tuple[str, str]:
    """The text before a call's arguments, in which `{index}` may remain, and the text after them."""
    if form.heads:
        return form.start + form.heads[0].replace("{name}", name), form.tail + form.end
    head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}": '
    return ("" if form.bare else form.start) + head, "}" + form.tail + form.end


def write_calls(form: ToolFormat, calls: Sequence[tuple[str, str]]) -> str:
    """The text that the model would write for these (name, arguments) pairs."""
    written = []
    for index, (name, arguments) in enumerate(calls):
        before, after = layout(form, name)
        written.append(before.replace("{index}", str(index)) + _write_arguments(form, arguments) + after)
    return form.section[0] + form.separator.join(written) + form.section[1]


def decode_arguments(text: str) -> dict[str, Any]:
    """Arguments that are no JSON object, as when they were cut, become {}."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def write_quoted(value: Any, quote: str) -> str:
    """A JSON value, for a format with a `quote`."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_quoted(value[key], quote)}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_quoted(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def _write_nested(value: Any, prefix: str) -> str:
    if isinstance(value, dict):
        members = [(key, each) for key, each in value.items() if each is not None]
    elif isinstance(value, list):
        members = [(ITEM, each) for each in value]
    else:
        return value if isinstance(value, str) else json.dumps(value)
    return "".join(f"{prefix}<{key}>{_write_nested(each, prefix)}{prefix}</{key}>" for key, each in members)


def _write_arguments(form: ToolFormat, arguments: str) -> str:
    if form.tag_prefix:
        return _write_nested(decode_arguments(arguments), form.tag_prefix)
    if form.quote:
        return write_quoted(decode_arguments(arguments), form.quote)
    if not form.argument:
        return arguments
    before_key, before_value, after_value = form.argument_tags
    written = []
    for key, value in decode_arguments(arguments).items():
        if isinstance(value, str):
            written += [before_key, key, before_value, value, after_value]
        else:
            written += [before_key, key, form.before_json, json.dumps(value, ensure_ascii=False), after_value]
    return "".join(written)


@functools.cache
def _head_patterns(heads: tuple[str, ...], key: str) -> list[re.Pattern[str]]:
    """Each matches a spelling of the head, with any whitespace, and captures the name."""
    if not heads:
        return [re.compile(rf'\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|{re.escape(key)})"\s*:\s*\{{')]
    holes = {"{name}": f"({NAME})", "{index}": r"\w+"}
    words = (re.split(r"({name}|{index})|\s+", head) for head in heads)
    return [re.compile(r"\s*".join(["", *(holes.get(w) or re.escape(w) for w in head if w), ""])) for head in words]


def name_in_head(form: ToolFormat, text: str) -> str | None:
    """The tool's name, if `text` is exactly one of the format's heads."""
    matches = (pattern.fullmatch(text) for pattern in _head_patterns(form.heads, ""))
    return next((match[1] for match in matches if match), None)


class CallReader:
    """Parses one call with JSON arguments, after its start. If it is none, nothing is emitted and `text` has it all."""

    def __init__(self, form: ToolFormat, names: Container[str] | None, emit: Callable[[Piece], None]) -> None:
        self._form, self._names, self._emit = form, names, emit
        self._seen: list[str] = []
        self._head_room = LONGEST_HEAD
        self._depth, self._escaped, self._nested = 0, False, False
        self._streaming_depth = 0  # of the arguments, while they are passed on
        self.named = self.done = self.in_string = False

    @property
    def text(self) -> str:
        return "".join(self._seen)

    def read(self, text: str) -> str:
        """Consumes a chunk, and returns what is left of it after the call."""
        at = 0 if self._depth else self._read_head(text)
        while at < len(text) and not self.done:
            depth, end = self._depth, self._pass_brace(text, at)
            if self._streaming_depth:
                self._emit(("arguments", text[at:end]))
                if self._depth < self._streaming_depth:
                    self._streaming_depth = 0
            elif not self.named:
                self._seen.append(text[at:end])
                if self._depth == 2 and not self._nested:  # in the usual order of keys, these are the arguments
                    self._nested = True
                    if self._match_head():
                        self._streaming_depth = 2
                        self._emit(("arguments", "{"))
            if depth and not self._depth:
                self.close()
            at = end
        return text[at:]

    def close(self, *, cut: bool = False) -> None:
        """Ends the call. JSON shows by itself whether it was `cut`."""
        self.done = True
        if self.named:
            return
        if not self._form.heads:
            self._decode_object()
        elif self._match_head():
            self._emit(("arguments", "{}"))

    def _read_head(self, text: str) -> int:
        """Consumes the text before the first brace, and returns its length."""
        if self._form.heads:
            at = len(text[: self._head_room].partition("{")[0])
            self._head_room -= at
        else:
            at = len(text) - len(text.lstrip())
        self._seen.append(text[:at])
        if at < len(text):
            self.done = text[at] != "{" or bool(self._form.heads and not self._match_head())
            self._streaming_depth = int(self.named)
        return at

    def _pass_brace(self, text: str, at: int) -> int:
        """Moves past the next brace that is in no string, or else to the end."""
        while at < len(text):
            if self._escaped:
                self._escaped, at = False, at + 1
            found = (_INSIDE_STRING if self.in_string else _OUTSIDE_STRING).search(text, at)
            if not found:
                break
            at = found.end()
            if found[0] == '"':
                self.in_string = not self.in_string
            elif found[0] == "\\":
                self._escaped = True
            else:
                self._depth += 1 if found[0] == "{" else -1
                return at
        return len(text)

    def _match_head(self) -> bool:
        text = self.text
        matches = (pattern.fullmatch(text) for pattern in _head_patterns(self._form.heads, self._form.arguments_key))
        return any(match and self._announce(match[1]) for match in matches)

    def _announce(self, name: str) -> bool:
        if re.fullmatch(NAME, name) and (self._names is None or name in self._names):
            self.named = True
            self._emit(("call", name))
        return self.named

    def _decode_object(self) -> None:
        """Parses a whole call object: one with its keys in another order, or arguments missing or in a string."""
        try:
            fields = msgspec.json.decode(self.text, type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(fields["name"], type=str)
            arguments = bytes(fields.get(self._form.arguments_key) or fields.get("arguments") or b"null").decode()
            if not arguments.startswith("{"):
                arguments = msgspec.json.decode(arguments, type=str | None) or "{}"
        except (msgspec.DecodeError, KeyError, RecursionError):
            return
        if self._announce(name):
            self._emit(("arguments", arguments))
