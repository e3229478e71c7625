"""Follows Markdown as it is generated, to tell a tool call from one that is only quoted as code."""

import re

_FENCE = re.compile(r"\s*(`{3,}|~{3,})([^`]*)")
_LONGEST_FENCE_LINE = 256


class Fences:
    """Tracks code fences. Where the text is cut into chunks makes no difference."""

    def __init__(self) -> None:
        self._opener = ""
        self._line = ""
        self._backticks = 0  # in the line
        self._last = ""
        self.closed = 0
        """How many fences have been closed."""

    def add(self, text: str) -> None:
        for index, part in enumerate(text.split("\n")):
            if index:
                self.end_line()
            self._line += part[: _LONGEST_FENCE_LINE - len(self._line)]
            self._backticks += part.count("`")
            self._last = part[-1:] or self._last

    def end_line(self) -> None:
        if self._closes():
            self._opener = ""
            self.closed += 1
        elif not self._opener and (found := _FENCE.fullmatch(self._line)):
            self._opener = found[1]
        self._line, self._backticks, self._last = "", 0, ""

    def before_call(self) -> None:
        """Closes a fence whose closing line has no line break yet."""
        if self._closes():
            self.end_line()

    @property
    def in_block(self) -> bool:
        return bool(self._opener)

    @property
    def in_span(self) -> bool:
        """Whether the last character is a lone backtick that opens inline code."""
        return self._last == "`" and self._backticks % 2 == 1 and not self._line.endswith("``")

    def _closes(self) -> bool:
        found = _FENCE.fullmatch(self._line) if self._opener else None
        return bool(found and found[1].startswith(self._opener) and not found[2].strip())
