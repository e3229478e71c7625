"""How a model writes its reasoning and its tool calls. A plugin offers these through `engine_formats`.

A format is only a description. The engine's one parser reads it, and so does the grammar that forces a call.
A reply that is not reasoning, then text and calls, can be read by a `ReplyParser` of the plugin's own.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

_ARGUMENT = re.compile(r"\s*\S.*\{key\}.*\S\s?\{value\}\s?\S.*", re.DOTALL)

Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]
"""A part of a parsed reply. For a "call", the text is the tool's name, and its "arguments" follow, as JSON."""


class ReplyParser(ABC):
    """Reads one whole reply, in place of the engine's parser. Where the text is cut must make no difference."""

    markers: ClassVar[frozenset[str]]
    """What `read` gets whole and on its own."""

    def __init__(self, functions: Mapping[str, Any], *, thinking: bool | None) -> None:
        """`functions` are the tools by name. `thinking` is None unless the prompt ends in reasoning, or after it."""
        self.functions = functions
        self.thinking = thinking

    @abstractmethod
    def read(self, text: str) -> Iterable[Piece]:
        """Consumes a marker, or some of the text between two."""

    @abstractmethod
    def finish(self) -> Iterable[Piece]:
        """Ends the reply."""


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Reasoning comes first in a reply. Either the model or its chat template writes `start`."""

    name: str
    """For `--reasoning-parser`."""
    start: str
    end: str
    signs: tuple[str, ...] = ()
    """With no flag, this format is picked if the chat template holds every one of these."""
    on: Mapping[str, Any] = field(default_factory=dict)
    """The template's arguments for a request that asks for reasoning."""
    off: Mapping[str, Any] = field(default_factory=dict)
    """And for one that asks for none."""
    resume: str = ""
    """What the model writes after `end`, before its answer or its calls."""
    answer_start: str = ""
    """What opens an answer, as opposed to calls. This and `resume` are for grammars, so they need a `parser`."""
    parser: type[ReplyParser] | None = None
    """The tool format must have the same."""
    history_key: str | None = None
    """Where the template looks for a message's reasoning, if not under `reasoning` or `reasoning_content`."""
    in_content: bool = False
    """Return the reasoning in the content, between its markers, for clients that send only the content back."""
    skips_with_end: bool = False
    """A model that chooses not to reason opens its reply with `end` alone."""

    def __post_init__(self) -> None:
        if not (self.start.strip() and self.end.strip()):
            raise ValueError(f"the reasoning format {self.name} needs a `start` and an `end`")
        if (self.resume or self.answer_start) and not self.parser:
            raise ValueError(f"the reasoning format {self.name} has a `resume` or `answer_start`, so needs a `parser`")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is `start`, a head, the arguments, `tail` and `end`.

    Give whitespace as the model writes it. The parser accepts more or less of it.
    """

    name: str
    """For `--tool-call-parser`."""
    start: str
    heads: tuple[str, ...] = ()
    """The spellings of the head, the usual one first. Each has `{name}`, and may have `{index}`.

    Without any, the name and the arguments stand together in one JSON object.
    """
    arguments_key: str = "arguments"
    """In that object."""
    argument: str = ""
    """For arguments that are not a JSON object: one argument in its tags, as in "<arg={key}>{value}</arg>".

    A string is written bare, and any other value as JSON, so the tool's schema gives the type. A whitespace character
    beside `{value}` is not part of the value.
    """
    json_argument: str = ""
    """If the tags give the type: the spelling for any value but a string. It differs from `argument` only between the
    key and the value."""
    tag_prefix: str = ""
    """For arguments that are nested elements, `<key>value</key>`: the text before every tag.

    A list's values are elements named `item`. Scalars are bare, so the tool's schema gives their types.
    """
    quote: str = ""
    """For arguments that are like JSON, but with bare keys, and strings unescaped between two of these."""
    parser: type[ReplyParser] | None = None
    """With one, the other fields only describe calls for grammars. The reasoning format must have the same."""
    tail: str = ""
    end: str = ""
    separator: str = ""
    """Between two calls."""
    section: tuple[str, str] = ("", "")
    """Before the first call and after the last."""
    bare: bool = False
    """A reply that opens with a JSON object naming one of the tools is a call, even without `start`."""
    start_optional: bool = False
    """A head that names one of the tools is a call, even without `start`. It needs some text before `{name}`."""
    parallel: bool = True
    """False if the template takes one call a message."""
    text_as_reasoning: bool = False
    """The template has no place for text before a call, so in the history it joins that message's reasoning."""
    call_id: str | None = None
    """The form of id that the model needs, from `{name}`, `{index}` in the conversation, and 32 `{random}` digits.

    Ids in the history are rewritten to it.
    """
    signs: tuple[str, ...] = ()
    """With no flag, this format is picked if the chat template holds every one of these."""
    template_arguments: Callable[[Sequence[Mapping[str, Any]]], Mapping[str, Any]] | None = None
    """Makes further arguments for the template from a request's tools, which are in OpenAI's chat form."""

    def __post_init__(self) -> None:
        if not (self.start.strip() or self.bare) or (self.bare and self.heads):
            raise ValueError(f"the tool format {self.name} needs a `start`, or to be `bare` and have no `heads`")
        if any(head.count("{name}") != 1 for head in self.heads):
            raise ValueError(f"each head of the tool format {self.name} needs one {{name}}")
        if self.quote and (self.argument or not self.heads):
            raise ValueError(f"the tool format {self.name} has a `quote`, so needs `heads` and no `argument`")
        if self.tag_prefix and (self.argument or self.quote or not (self.heads and self.end.strip())):
            raise ValueError(f"the tool format {self.name} has a `tag_prefix`, so needs `heads`, an `end` and no other")
        if self.json_argument and _tags(self.json_argument)[::2] != self.argument_tags[::2]:
            raise ValueError(f"the tool format {self.name} has a `json_argument`, so needs a like `argument`")
        if self.start_optional and not self.head_start:
            raise ValueError(f"the tool format {self.name} is `start_optional`, so needs text before its {{name}}")
        if self.argument and not (self.heads and (self.tail + self.end).strip() and _ARGUMENT.fullmatch(self.argument)):
            raise ValueError(
                f"the tool format {self.name} has an `argument`, so needs `heads`, an `end`, and a tag each before "
                "{key}, between it and {value}, and after that"
            )

    @property
    def head_start(self) -> str:
        """The text before the name in the usual head."""
        return self.heads[0].partition("{name}")[0].strip() if self.heads else ""

    @property
    def argument_tags(self) -> tuple[str, str, str]:
        """The text of `argument` before the key, between the key and the value, and after the value."""
        return _tags(self.argument)

    @property
    def before_json(self) -> str:
        """The text between the key and a value that is not a string."""
        return _tags(self.json_argument or self.argument)[1]


def _tags(argument: str) -> tuple[str, str, str]:
    before_key, _, rest = argument.partition("{key}")
    before_value, _, after_value = rest.partition("{value}")
    return before_key, before_value, after_value
