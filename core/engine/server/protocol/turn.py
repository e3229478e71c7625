"""A chat turn: the conversation and tool choice that chat, responses and messages requests all become."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.frontend.chat import history
from engine.frontend.chat.calls import NAME
from engine.frontend.chat.constraints import ToolConstraint
from engine.frontend.chat.parser import make_parser
from engine.frontend.chat.template import ChatTemplate, Conversation
from engine.frontend.media.prompt import PlacedImages, PromptPictures
from engine.frontend.reply import Reply
from engine.server.protocol import limits
from engine.server.protocol.choice import Choice, ParseOptions
from engine.utils.errors import RequestError

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(kw_only=True)
class ChatTurn:
    conversation: Conversation
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    """None allows all."""
    one_call: bool = False
    hide_reasoning: bool = False
    enforced_schemas: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By tool, a schema that its calls are held to in place of its `parameters`."""

    def __post_init__(self) -> None:
        limits.check_tools(len(self.conversation.tools))
        self.functions = {tool["function"]["name"]: tool["function"] for tool in self.conversation.tools}
        for name in self.functions:
            if len(name) > 256 or not re.fullmatch(NAME, name):
                raise RequestError(
                    f"{name[:256]!r} cannot name a tool. Use up to 256 letters, digits, _ or -.", "tools"
                )
        if len(self.functions) < len(self.conversation.tools):
            raise RequestError("Two tools have the same name. Rename one.", "tools")
        if self.allowed_tools is not None:
            if missing := [name for name in self.allowed_tools if name not in self.functions]:
                raise RequestError(f"tool_choice names {missing[0]!r}, which is not in `tools`.", "tool_choice")
            self.functions = {name: self.functions[name] for name in self.allowed_tools}
        if self.tool_choice == "required" and not self.functions:
            raise RequestError("tool_choice demands a call, so `tools` must have at least one.", "tool_choice")
        if self.tool_choice == "none":
            self.functions, self.conversation.tools = {}, ()

    def render(self, chat: ChatTemplate, pictures: PromptPictures | None = None) -> "ChatPrompt":
        """Runs the chat template, which can be slow."""
        text = chat.render(self.conversation)
        if pictures:
            text = pictures.surround(text)
        return ChatPrompt(self, chat, text, chat.is_thinking(self.conversation, text), pictures)


@dataclass
class ChatPrompt:
    """A rendered turn, and how its replies are constrained and parsed."""

    turn: ChatTurn
    template: ChatTemplate
    text: str
    thinking: bool | None
    """Whether the reply begins inside reasoning. None if the model may open it."""
    pictures: PromptPictures | None = None
    placed: PlacedImages | None = None
    """Set when a prompt with pictures is tokenized."""

    @property
    def markers(self) -> dict[int, str]:
        """The tokens that the parser must see, even if they are special."""
        reasoning = self.template.reasoning_tokens if self.thinking is not False else {}
        return reasoning | (self.template.tool_tokens if self.turn.functions else {})

    def choices(self, replies: Sequence[Reply]) -> list[Choice]:
        turn, template = self.turn, self.template
        reasoning = None if self.thinking is False else template.reasoning
        tools = template.tools if turn.functions else None
        if not (reasoning or tools):
            return [Choice(index, reply) for index, reply in enumerate(replies)]
        earlier_calls = history.count_calls(turn.conversation.messages)
        call_id = template.tools.call_id or ParseOptions.call_id
        options = ParseOptions(call_id, earlier_calls, turn.one_call, turn.hide_reasoning)
        return [
            Choice(index, reply, make_parser(reasoning, tools, turn.functions, thinking=self.thinking), options)
            for index, reply in enumerate(replies)
        ]

    def calls(self, *, beside_a_form: bool) -> ToolConstraint | None:
        """The tool calls that a grammar is to check. A model that chooses freely is held only to strict tools."""
        turn = self.turn
        if turn.functions and turn.tool_choice == "auto" and not self.template.knows_calls:
            raise RequestError(
                "This model's tool call format is not known. Start the server with --tool-call-parser, or set "
                'tool_choice to "required" or to one tool.',
                "tool_choice",
            )
        forced = turn.tool_choice == "required"
        strict = {
            name for name, function in turn.functions.items() if function.get("strict") or name in turn.enforced_schemas
        }
        if not (turn.functions and (forced or strict or beside_a_form or turn.allowed_tools is not None)):
            return None
        schemas = {
            name: turn.enforced_schemas.get(name) or function.get("parameters") or _NO_ARGUMENTS
            for name, function in turn.functions.items()
            if forced or name in strict
        }
        limits.check_schema(schemas, "tools")
        return ToolConstraint(
            {name: schemas.get(name, {}) for name in turn.functions}, strict, forced, not turn.one_call
        )


def tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None) -> dict[str, Any]:
    """A tool in OpenAI's chat form, which templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
