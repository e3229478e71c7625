"""A reply parsed into content, reasoning and tool calls, which every route then writes in its own format."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from engine.frontend.chat.parser import AnyParser
from engine.frontend.reply import Reply
from engine.spec.formats import Piece


@dataclass
class Call:
    id: str
    name: str


@dataclass(frozen=True)
class ParseOptions:
    """How a request wants its replies' tool calls and reasoning reported."""

    call_id: str = "call_{random:.24}"
    earlier_calls: int = 0
    one_call: bool = False
    hide_reasoning: bool = False


_DEFAULT_OPTIONS = ParseOptions()


class Choice:
    """One choice of a response: a reply, and how much of it has been sent. A whole answer is one long chunk."""

    def __init__(
        self, index: int, reply: Reply, parser: AnyParser | None = None, options: ParseOptions = _DEFAULT_OPTIONS
    ) -> None:
        self.index, self.reply, self.output = index, reply, reply.output
        self._parser, self._options = parser, options
        self.tokens = self.characters = 0
        self.calls: list[Call] = []
        self._past_the_call = False

    def read(self) -> list[Piece]:
        """What has come since the last time. Each "call" is also added to `calls`."""
        output = self.output
        text = output.text[self.characters :]
        self.tokens, self.characters = len(output.token_ids), len(output.text)
        if not self._parser:
            return [("content", text)] if text else []
        pieces: list[Piece] = []
        options = self._options
        for piece in self._parser.feed(text, last=output.finished(), cut=output.finish_reason == "length"):
            kind = piece[0]
            if kind == "call":
                self._past_the_call = options.one_call and bool(self.calls)
                if self._past_the_call:
                    continue
                index = options.earlier_calls + len(self.calls)
                self.calls.append(Call(options.call_id.format(name=piece[1], index=index, random=new_id()), piece[1]))
            elif (kind == "arguments" and self._past_the_call) or (kind == "reasoning" and options.hide_reasoning):
                continue
            pieces.append(piece)
        return pieces


def new_id() -> str:
    return uuid.uuid4().hex


def count_tokens(choices: Sequence[Choice]) -> tuple[int, int, int]:
    """The numbers of prompt tokens, cached prompt tokens, and output tokens read so far."""
    firsts = [choice.reply for choice in choices if choice.output.index == 0]
    prompt, cached = sum(len(reply.request.prompt) for reply in firsts), sum(reply.cached_tokens for reply in firsts)
    return prompt, cached, sum(choice.tokens for choice in choices)
