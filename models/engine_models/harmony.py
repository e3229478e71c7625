"""Harmony, gpt-oss's format. A reply is a run of messages, each with a header that names its channel and recipient."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from engine.formats import Piece, ReasoningFormat, ReplyParser, ToolFormat

_MESSAGE = "<|message|>"
_OPENERS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r'(?<!\w)to=(functions\.)?([^\s"\\<>\[\]{}`]+)')
_LONGEST_HEADER = 512


class HarmonyParser(ReplyParser):
    """`analysis` is reasoning, a message to a function is a call, and any other is content."""

    markers = frozenset({_MESSAGE, "<|constrain|>", *_OPENERS, *_ENDS})

    def __init__(self, functions: Mapping[str, Any], *, thinking: bool | None) -> None:
        super().__init__(functions, thinking=thinking)
        self._kind: Literal["reasoning", "content", "arguments"] | None = None
        """None in a header."""
        if thinking is not None:
            self._kind = "reasoning" if thinking else "content"
        self._header = ""
        self._empty = True  # the message, so far
        self._written: set[str] = set()

    def read(self, text: str) -> Iterator[Piece]:
        if text in _ENDS or (self._kind and text in _OPENERS):
            yield from self.finish()
            self._header = text if text in _OPENERS else ""
        elif self._kind:
            if text not in self.markers:
                yield from self._add(text)
        elif text == _MESSAGE:
            yield from self._begin()
        else:
            self._header += text
            if len(self._header) > _LONGEST_HEADER:  # the model has left the header out
                self._kind = "content"
                yield from self._add(self._header)

    def finish(self) -> Iterator[Piece]:
        if self._kind == "arguments" and self._empty:
            yield "arguments", "{}"
        elif not self._kind and self._header.strip() and not re.search(r"<\||to=", self._header):
            self._kind = "content"
            yield from self._add(self._header)
        self._kind, self._header, self._empty = None, "", True

    def _begin(self) -> Iterator[Piece]:
        # The recipient may come before the channel or after it, and calls come on `analysis` too.
        recipient = _RECIPIENT.search(self._header)
        if recipient and self.functions and (recipient[1] or recipient[2] in self.functions):
            self._kind = "arguments"
            yield "call", recipient[2]
        elif re.search(r"<\|channel\|>\s*analysis", self._header) or (recipient and recipient[2] != "user"):
            self._kind = "reasoning"  # with messages to tools that nobody offered, such as its browser
        else:
            self._kind = "content"

    def _add(self, text: str) -> Iterator[Piece]:
        kind = self._kind or "content"
        joins = self._empty and kind in self._written and kind != "arguments"
        self._empty = False
        self._written.add(kind)
        yield kind, "\n" * joins + text


_SIGNS = ("<|channel|>analysis<|message|>", "<|call|>")
REASONING = ReasoningFormat(
    name="openai_gptoss",
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    resume="<|start|>assistant",
    answer_start="<|channel|>final<|message|>",
    parser=HarmonyParser,
    history_key="thinking",
    off={"reasoning_effort": "low"},  # it cannot be turned off
    signs=_SIGNS,
)
# As the model writes a call; its template puts the recipient first. <|call|> follows, which is a stop token.
TOOLS = ToolFormat(
    name="openai",
    start="<|channel|>commentary to=functions.",
    heads=("{name} <|constrain|>json<|message|>",),
    parser=HarmonyParser,
    parallel=False,
    text_as_reasoning=True,
    signs=_SIGNS,
)
