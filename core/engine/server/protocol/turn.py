"""The one request that chat, responses and messages all become: a conversation, and what its reply must be like."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat import history
from engine.frontend.chat.calls import NAME
from engine.frontend.chat.constraints import Calls, constrain
from engine.frontend.chat.parser import Parser
from engine.frontend.chat.template import Conversation
from engine.frontend.frontend import Frontend
from engine.server.protocol import limits
from engine.server.protocol.bodies import Generation
from engine.server.protocol.choice import Choice, Reading
from engine.utils.errors import RequestError

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(kw_only=True)
class Turn:
    conversation: Conversation
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    """None allows all."""
    one_call: bool = False
    hide_reasoning: bool = False
    add_special_tokens: bool = False

    def __post_init__(self) -> None:
        limits.check_tools(len(self.conversation.tools))
        self._functions = {tool["function"]["name"]: tool["function"] for tool in self.conversation.tools}
        for name in self._functions:
            if len(name) > 256 or not re.fullmatch(NAME, name):
                raise RequestError(
                    f"{name[:256]!r} cannot name a tool. Use up to 256 letters, digits, _ or -.", "tools"
                )
        if len(self._functions) < len(self.conversation.tools):
            raise RequestError("Two tools have the same name. Rename one.", "tools")
        if self.allowed_tools is not None:
            if missing := [name for name in self.allowed_tools if name not in self._functions]:
                raise RequestError(f"tool_choice names {missing[0]!r}, which is not in `tools`.", "tool_choice")
            self._functions = {name: self._functions[name] for name in self.allowed_tools}
        if self.tool_choice == "required" and not self._functions:
            raise RequestError("tool_choice demands a call, so `tools` must have at least one.", "tool_choice")
        if self.tool_choice == "none":
            self._functions, self.conversation.tools = {}, ()

    def tokenize(self, front: Frontend) -> list[int]:
        return front.tokenizer.encode(front.chat.render(self.conversation), add_special_tokens=self.add_special_tokens)

    def prepare(self, front: Frontend, body: Generation, params: SamplingParams, *, cut_to_fit: bool) -> list[Choice]:
        """Slow, and safe in a thread."""
        chat, calls = front.chat, self._calls(beside_a_form=bool(params.structured_outputs))
        if self._functions and self.tool_choice == "auto" and not chat.knows_calls:
            raise RequestError(
                "This model's tool call format is not known. Start the server with --tool-call-parser, or set "
                'tool_choice to "required" or to one tool.',
                "tool_choice",
            )
        text = chat.render(self.conversation)
        thinking, tools = chat.is_thinking(self.conversation, text), chat.tools if self._functions else None
        reasoning = None if thinking is False else chat.reasoning
        structure, ends = constrain(chat, front.grammar, params.structured_outputs, calls, thinking=thinking)
        replies = front.prepare(
            front.encode(text, params, add_special_tokens=self.add_special_tokens),
            dataclasses.replace(params, structured_outputs=structure),
            cut_to_fit=cut_to_fit,
            cache_salt=body.cache_salt,
            priority=body.priority or 0,
            reasoning_ends=ends,
        )
        if not (reasoning or tools):
            return [Choice(index, reply) for index, reply in enumerate(replies)]
        earlier = history.count_calls(self.conversation.messages)
        reading = Reading(chat.tools.call_id or Reading.call_id, earlier, self.one_call, self.hide_reasoning)
        markers = (chat.reasoning_tokens if reasoning else {}) | (chat.tool_tokens if tools else {})
        for reply in replies:
            reply.show_markers(markers)
        return [
            Choice(index, reply, Parser(reasoning, tools, self._functions, thinking=bool(thinking)), reading)
            for index, reply in enumerate(replies)
        ]

    def _calls(self, *, beside_a_form: bool) -> Calls | None:
        """What a grammar is to check. A model that chooses freely is held only to strict tools."""
        forced = self.tool_choice == "required"
        strict = {name for name, function in self._functions.items() if function.get("strict")}
        if not (self._functions and (forced or strict or beside_a_form or self.allowed_tools is not None)):
            return None
        schemas = {
            name: function.get("parameters") or _NO_ARGUMENTS
            for name, function in self._functions.items()
            if forced or name in strict
        }
        limits.check_schema(schemas, "tools")
        return Calls({name: schemas.get(name, {}) for name in self._functions}, strict, forced, not self.one_call)


def tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None) -> dict[str, Any]:
    """In the form that templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
