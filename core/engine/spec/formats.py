"""How a model writes its reasoning and its tool calls. A plugin offers these through `engine_formats`.

A format is only a description. The engine's one parser reads it, and so does the grammar that forces a call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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

    def __post_init__(self) -> None:
        if not (self.start.strip() and self.end.strip()):
            raise ValueError(f"the reasoning format {self.name} needs a `start` and an `end`")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is `start`, a head, the arguments as a JSON object, `tail` and `end`.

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
    tail: str = ""
    end: str = ""
    separator: str = ""
    """Between two calls."""
    section: tuple[str, str] = ("", "")
    """Before the first call and after the last."""
    bare: bool = False
    """A reply that opens with a JSON object naming one of the tools is a call, even without `start`."""
    parallel: bool = True
    """False if the template takes one call a message."""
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
