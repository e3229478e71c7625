"""Splits a reply into reasoning, content and tool calls while it is generated.

Each character is read a bounded number of times, and no decision depends on where a chunk ends. So a stream adds up
to the message that the whole text gives.

A call inside reasoning or a code fence is only quoted, unless the model ends its reply without closing either. So the
text from there on is held back until that is known.
"""

from collections.abc import Mapping
from typing import Any

from engine.frontend.chat.calls import CallReader
from engine.frontend.chat.fences import Fences
from engine.frontend.chat.markers import Splitter
from engine.frontend.chat.nested import NestedReader
from engine.frontend.chat.quoted import QuotedReader
from engine.frontend.chat.tags import TagReader, tag_markers
from engine.spec.formats import Piece, ReasoningFormat, ReplyParser, ToolFormat


class Parser:
    """The reasoning and tool call parser. Whitespace beside a marker is dropped, and a malformed call stays text."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tools: ToolFormat | None,
        functions: Mapping[str, Any],
        *,
        thinking: bool,
    ) -> None:
        """Needs at least one format. `functions` are the tools by name. `thinking` is whether reasoning is open."""
        self._tools, self._functions = tools, functions
        self._reasoning_in_content = bool(reasoning and reasoning.in_content)
        self._skips_with_end = bool(reasoning and reasoning.skips_with_end)
        self._shown_open = False  # the content has the reasoning's start, and not yet its end
        self._think, self._end_think = (reasoning.start.strip(), reasoning.end.strip()) if reasoning else ("", "")
        parts = (tools.start, tools.end, tools.tail, tools.separator, *tools.section) if tools else ("",) * 6
        self._start, end, tail, separator, *section = (part.strip() for part in parts)
        self._section = set(section)
        self._head_start = tools.head_start if tools and tools.start_optional else ""
        self._call_starters = {self._start, section[0], self._head_start}
        self._call_enders = {self._start, end, *section, self._end_think}
        self._after_call = {end, tail, separator, self._end_think}
        tags = (*tag_markers(tools), tools.quote) if tools else ()
        markers = {self._think, self._head_start, *self._call_enders, *self._after_call, *tags}
        self._splitter = Splitter(frozenset(markers - {""}))
        self.thinking = thinking
        self._trimming = thinking  # a marker came, and no text since
        self._fresh = True  # reasoning may still open
        self._has_content = self._between_calls = False
        self._space: list[str] = []  # held back, in case a marker follows
        self._call: CallReader | NestedReader | QuotedReader | TagReader | None = None
        self._call_start = ""
        self._pieces: list[Piece] = []
        self._fences = Fences()
        self._quote: list[tuple[str, bool]] = []  # from a call's start in reasoning or a fence, until that closes
        self._fences_before_quote = 0
        self._replaying = False

    def feed(self, chunk: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        """Parses more text. `last` ends the reply, and `cut` says that the token limit did that."""
        for text, is_marker in self._splitter.split(chunk, last=last):
            self._take(text, is_marker)
        if last:
            self._settle_quote(cut)
            self._end_call(cut=cut)
            if not (self._trimming or self._between_calls) and (space := "".join(self._space)):
                self._pieces.append(("reasoning" if self.thinking else "content", space))
        pieces = self._as_content(last=last) if self._reasoning_in_content else self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _as_content(self, *, last: bool) -> list[Piece]:
        """The new pieces, with the reasoning as content between its markers."""
        pieces: list[Piece] = []
        for kind, text in self._pieces:
            if (kind == "reasoning") != self._shown_open:
                self._shown_open = kind == "reasoning"
                pieces.append(("content", f"{self._think}\n" if self._shown_open else f"\n{self._end_think}\n\n"))
            pieces.append(("content" if kind == "reasoning" else kind, text))
        if last and self._shown_open and not self.thinking:
            pieces.append(("content", f"\n{self._end_think}"))
        return pieces

    def _take(self, text: str, is_marker: bool) -> None:
        starts_call = is_marker and text in self._call_starters and not self._call and not self._replaying
        if starts_call and not self.thinking:
            self._fences.before_call()
        if self._quote:
            closes_reasoning = self.thinking and is_marker and text == self._end_think
            if closes_reasoning or self._fences.closed > self._fences_before_quote:
                self._release_quote()
        if self._quote or (starts_call and (self.thinking or self._fences.in_block)):
            if not self._quote:
                self._fences_before_quote = self._fences.closed
            self._quote.append((text, is_marker))
            if not self.thinking:
                self._fences.add(text)
        elif starts_call and self._fences.in_span:
            self._emit_text(text)
        elif not (is_marker and self._apply_marker(text)):
            self._read(text)

    def _release_quote(self) -> None:
        """Emits the held text as it stands."""
        quote, self._quote = self._quote, []
        self._emit_text("".join(text for text, _ in quote), tracked=True)

    def _settle_quote(self, cut: bool) -> None:
        """At the reply's end, decides whether the held text has calls."""
        if not self._quote:
            return
        self._fences.end_line()
        if cut or self._fences.closed > self._fences_before_quote:
            self._release_quote()
            return
        quote, self._quote = self._quote, []
        self._replaying = True
        for text, is_marker in quote:
            self._take(text, is_marker)

    def _apply_marker(self, marker: str) -> bool:
        """Acts on a marker. Returns False if it means nothing here."""
        if self._call:
            if self._call.in_string or marker not in self._call_enders:
                return False
            self._end_call()
        if marker == self._think and self._fresh:
            self.thinking = self._trimming = True
        elif marker == self._end_think and (self.thinking or (self._fresh and self._skips_with_end)):
            self.thinking, self._trimming = False, True
        elif marker == self._start:
            self._begin_call(marker)
        elif marker == self._head_start:
            self._begin_call("")
            self._read(marker)
        elif marker in self._section and (marker in self._call_starters or self._between_calls):
            self._enter_calls()
        elif not (self._between_calls and marker in self._after_call):
            return False
        self._fresh = False
        return True

    def _read(self, text: str) -> None:
        while text:
            if self._call:
                text = self._call.read(text)
                if self._call.done:
                    self._end_call()
            elif self._is_bare_call(text):
                self._space.append(text[: text.index("{")])
                text = text.lstrip()
                self._begin_call("")
            else:
                self._emit_text(text)
                return

    def _is_bare_call(self, text: str) -> bool:
        possible = self._tools and self._tools.bare and (self._between_calls or not self._has_content)
        return bool(possible) and not self.thinking and text.lstrip().startswith("{")

    def _begin_call(self, start: str) -> None:
        if not self._tools:
            return
        # Without a marker, only the name tells a call from an answer.
        if self._tools.argument:
            self._call = TagReader(self._tools, self._functions, self._pieces.append, known_only=not start)
        elif self._tools.tag_prefix:
            self._call = NestedReader(self._tools, self._functions, self._pieces.append)
        elif self._tools.quote:
            self._call = QuotedReader(self._tools, None if start else self._functions, self._pieces.append)
        else:
            self._call = CallReader(self._tools, None if start else self._functions, self._pieces.append)
        self._call_start, self._fresh = start, False

    def _end_call(self, *, cut: bool = False) -> None:
        if call := self._call:
            self._call = None
            if not call.done:
                call.close(cut=cut)
            if call.named:
                self._enter_calls()
            else:
                self._emit_text(self._call_start + call.text)

    def _enter_calls(self) -> None:
        """Notes that tool calls have begun, which also ends any reasoning that was left open."""
        self.thinking, self._between_calls, self._trimming = False, True, not self._has_content

    def _emit_text(self, text: str, *, tracked: bool = False) -> None:
        """Emits reasoning or content. `tracked` says that `_fences` has seen it already."""
        if self._tools and not self.thinking and not tracked:
            self._fences.add(text)
        no_marker_can_follow = self._has_content and not self._tools
        body = text if no_marker_can_follow else text.rstrip()
        if not body:
            self._space.append(text)
            return
        shown = body.lstrip() if self._trimming else "".join(self._space) + body
        self._pieces.append(("reasoning" if self.thinking else "content", shown))
        self._space = [text[len(body) :]]
        self._has_content = not self.thinking
        self._fresh = self._trimming = self._between_calls = False


class _PluginParser:
    """Feeds a format's own `ReplyParser`."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._splitter = Splitter(parser.markers)

    def feed(self, chunk: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        pieces = [piece for text, _ in self._splitter.split(chunk, last=last) for piece in self._parser.read(text)]
        return [*pieces, *self._parser.finish()] if last else pieces


AnyParser = Parser | _PluginParser


def make_parser(
    reasoning: ReasoningFormat | None, tools: ToolFormat | None, functions: Mapping[str, Any], *, thinking: bool | None
) -> AnyParser:
    """The parser of one reply. `thinking` is what `ChatTemplate.is_thinking` said."""
    if own := next((form.parser for form in (reasoning, tools) if form), None):
        return _PluginParser(own(functions, thinking=thinking))
    return Parser(reasoning, tools, functions, thinking=bool(thinking))
