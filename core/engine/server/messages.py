"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, Field

from engine.chat.history import Message, only_text
from engine.chat.template import Conversation
from engine.errors import RequestError
from engine.front.front import Front
from engine.server.blocks import Block, BlockWriter
from engine.server.bodies import Body, Effort, Generation, Listed, Strict
from engine.server.choice import Choice, count_tokens, new_id
from engine.server.errors import Json
from engine.server.turn import Turn, tool


def _only(*kinds: str) -> BeforeValidator:
    def check(block: Any) -> Any:
        if isinstance(block, dict) and block.get("type") not in kinds:
            raise only_text(block.get("type"), "messages")
        return block

    return BeforeValidator(check)


class Text(BaseModel):
    type: Literal["text"]
    text: str


Texts = str | Listed[Annotated[Text, _only("text")]]


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None


Part = Annotated[
    Text | Thinking | ToolUse | ToolResult,
    Field(discriminator="type"),
    _only("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


def _joined(texts: str | list[Text] | None) -> str:
    return "\n".join(part.text for part in texts) if isinstance(texts, list) else texts or ""


class Said(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Listed[Part]

    def as_chat(self) -> Iterator[Message]:
        parts = [Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [part for part in parts if isinstance(part, ToolResult)]
        for result in results:
            content = ("Error: " if result.is_error else "") + _joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(parts) or not parts:
            yield {
                "role": self.role,
                "content": _joined([part for part in parts if isinstance(part, Text)]),
                "reasoning": "".join(part.thinking for part in parts if isinstance(part, Thinking)) or None,
                "tool_calls": [
                    {"id": part.id, "function": {"name": part.name, "arguments": part.input}}
                    for part in parts
                    if isinstance(part, ToolUse)
                ],
            }


class AnthropicTool(Strict):
    labels = ("cache_control", "eager_input_streaming", "defer_loading")

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def as_chat(self) -> Json:
        examples = [f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Strict):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Strict):
    labels = ("budget_tokens",)

    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokens(Body):
    labels = (*Body.labels, "cache_control", "context_management")

    messages: Listed[Said]
    system: Texts | None = None
    tools: Listed[AnthropicTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def turn(self) -> Turn:
        if not self.messages:
            raise RequestError("messages is empty. Send at least one.", "messages")
        choice = self.tool_choice or ToolChoice(type="auto")
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("tool_choice: `name` and the type `tool` go together.", "tool_choice")
        messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        messages += [message for said in self.messages for message in said.as_chat()]
        last: Message = messages[-1]
        prefilled = last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"]
        conversation = Conversation(
            messages=messages,
            tools=[one.as_chat() for one in self.tools or ()],
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            template_arguments=self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort if self.output_config else None,
            wants_reasoning=self.thinking.type != "disabled" if self.thinking else None,
        )
        return Turn(
            conversation=conversation,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=None if choice.name is None else [choice.name],
            one_call=choice.type == "tool" or bool(choice.disable_parallel_tool_use),
            hide_reasoning=bool(self.thinking and self.thinking.display == "omitted"),
        )

    def answer(self, front: Front) -> Json:
        return {"input_tokens": len(self.turn().tokenize(front))}


class Messages(CountTokens, Generation):
    max_tokens: int
    stop_sequences: Listed[str] | None = None

    def prepare(self, front: Front, model: str) -> "MessageWriter":
        stops = [*([self.stop] if isinstance(self.stop, str) else self.stop or ()), *(self.stop_sequences or ())]
        form = self.output_config.format if self.output_config else None
        structure = {"json": form.schema_} if form else None
        params = self.sampling(front.defaults, structure, max_tokens=self.max_tokens, stop=stops)
        # The field is required, so agents send a huge one. Anthropic's own service also stops at the context's end.
        (choice,) = self.turn().prepare(front, self, params, cut_to_fit=True)
        room = front.max_length - len(choice.reply.request.prompt)
        return MessageWriter(model, choice, fills_context=choice.reply.request.max_tokens == room < self.max_tokens)


_DELTAS = {"content": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
_DELTAS["call"] = ("input_json_delta", "partial_json")


class MessageWriter(BlockWriter):
    def __init__(self, model: str, choice: Choice, *, fills_context: bool) -> None:
        super().__init__(choice)
        self._head = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": model}
        self._at_limit = "model_context_window_exceeded" if fills_context else "max_tokens"

    def failure(self, error: Json) -> bytes:
        return self._encode([error])

    def _summary(self) -> Json:
        return self._head | {"content": list(map(_content, self._blocks)), **self._stop(), "usage": self._usage()}

    def _begin(self) -> list[Json]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grow(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": block.id}  # clients drop thinking that has none
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]

    def _end(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def _stop(self) -> Json:
        output = self._choice.output
        sequence = output.stop_reason if isinstance(output.stop_reason, str) else None
        if output.finish_reason == "length":
            reason = self._at_limit
        else:
            reason = "stop_sequence" if sequence else "tool_use" if self._choice.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        prompt, cached, completion = count_tokens(self.choices)
        counts = {"input_tokens": prompt - cached, "output_tokens": completion}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}


def _content(block: Block) -> Json:
    if block.call:
        try:
            arguments = msgspec.json.decode(block.text, type=dict[str, Any])
        except (ValueError, RecursionError):  # not begun, or cut by the limit
            arguments = {}
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.parts else ""}
    return {"type": "text", "text": block.text}
