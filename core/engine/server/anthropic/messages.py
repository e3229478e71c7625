"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat.history import Message
from engine.frontend.chat.template import Conversation
from engine.frontend.media.parts import Picture, unsupported_part
from engine.server.anthropic.messages_writer import MessageWriter
from engine.server.protocol.bodies import Effort, Fields, GenerationRequest, Listed, RequestBody
from engine.server.protocol.errors import Json, json_response, log_once
from engine.server.protocol.reasoning_state import decode_reasoning
from engine.server.protocol.turn import ChatTurn, tool
from engine.server.serving import Serving
from engine.utils.errors import RequestError

_BILLING_HEADER = "x-anthropic-billing-header:"


def _only(*kinds: str) -> BeforeValidator:
    def check(block: Any) -> Any:
        if isinstance(block, dict) and block.get("type") not in kinds:
            raise unsupported_part(block.get("type"), "messages")
        return block

    return BeforeValidator(check)


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return self.data if self.data.startswith("data:") else f"data:;base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class Image(BaseModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type"), _only("base64", "url")]


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None

    @property
    def text(self) -> str:
        return self.thinking or decode_reasoning(self.signature)


class ToolReference(BaseModel):
    """A tool that a tool search has found. Every tool is in the prompt already."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ResultPart = Annotated[
    Text | Image | ToolReference, Field(discriminator="type"), _only("text", "image", "tool_reference")
]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Listed[ResultPart] | None = None
    is_error: bool | None = None


Part = Annotated[
    Text | Image | Thinking | ToolUse | ToolResult,
    Field(discriminator="type"),
    _only("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


def _content(blocks: str | Sequence[Text | Image | ToolReference] | None, prefix: str = "") -> str | list[Any]:
    """A message's content: a string, unless it has pictures."""
    if isinstance(blocks, str):
        return prefix + blocks
    texts = [block.text for block in blocks or () if not isinstance(block, Image)]
    if len(texts) == len(blocks or ()):
        return prefix + "\n".join(texts)
    parts = [
        Picture(block.source.url, "messages") if isinstance(block, Image) else block.text for block in blocks or ()
    ]
    return [prefix.strip(), *parts] if prefix else parts


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Listed[Part]

    def as_chat(self) -> Iterator[Message]:
        parts = [Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [part for part in parts if isinstance(part, ToolResult)]
        for result in results:
            content = _content(result.content, "Error: " if result.is_error else "")
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(parts) or not parts:
            yield {
                "role": self.role,
                "content": _content([part for part in parts if isinstance(part, Text | Image)]),
                "reasoning": "".join(part.text for part in parts if isinstance(part, Thinking)) or None,
                "tool_calls": [
                    {"id": part.id, "function": {"name": part.name, "arguments": part.input}}
                    for part in parts
                    if isinstance(part, ToolUse)
                ],
            }


class AnthropicTool(Fields):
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


def _without_hosted(tools: Any) -> Any:
    """Leaves out the tools that Anthropic defines, whose types end in a date, such as web_search_20250305."""
    kept = []
    for each in tools if isinstance(tools, list) else ():
        if isinstance(each, dict) and re.fullmatch(r"\w+_\d{8}", kind := str(each.get("type"))):
            log_once(f"Leaving out the hosted tool {kind[:64]!r}: this server runs no tools.")
        else:
            kept.append(each)
    return kept if isinstance(tools, list) else tools


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(RequestBody):
    labels = (*RequestBody.labels, "cache_control", "context_management")

    messages: Listed[InputMessage]
    system: str | Listed[Text] | None = None
    tools: Annotated[Listed[AnthropicTool] | None, BeforeValidator(_without_hosted)] = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _system_text(self) -> str:
        """The system prompt, without Claude Code's billing line. It differs by session, and defeats the cache."""
        texts = [self.system] if isinstance(self.system, str) else [part.text for part in self.system or ()]
        kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
        return "\n".join(filter(None, kept))

    def turn(self) -> ChatTurn:
        if not self.messages:
            raise RequestError("messages is empty. Send at least one.", "messages")
        choice = self.tool_choice or ToolChoice(type="auto")
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("tool_choice: `name` and the type `tool` go together.", "tool_choice")
        messages = [{"role": "system", "content": system}] if (system := self._system_text()) else []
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
        return ChatTurn(
            conversation=conversation,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=None if choice.name is None else [choice.name],
            one_call=choice.type == "tool" or bool(choice.disable_parallel_tool_use),
        )


class MessagesRequest(CountTokensRequest, GenerationRequest):
    refused: ClassVar = GenerationRequest.refused

    max_tokens: int
    stop_sequences: Listed[str] | None = None

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        stops = [*([self.stop] if isinstance(self.stop, str) else self.stop or ()), *(self.stop_sequences or ())]
        form = self.output_config.format if self.output_config else None
        structure = {"json": form.schema_} if form else None
        budget = self.thinking.budget_tokens if self.thinking else None
        own = {"max_tokens": self.max_tokens, "stop": stops or None, "thinking_token_budget": budget}
        return self.sampling(defaults, structure, **own)


async def create_message(serving: Serving, body: MessagesRequest) -> Response:
    """Anthropic's messages."""
    serving.check_model(body.model)
    params = await serving.in_thread(body.sampling_params, serving.frontend.defaults)
    prompt = await serving.render(body.turn(), body)
    tokens = await serving.tokenize_chat(prompt, params)
    # max_tokens is required, so agents send a huge one. Anthropic's own service also stops at the context's end.
    generation = await serving.submit([tokens], params, body, cut_to_fit=True, chat=prompt)
    (choice,) = prompt.choices(generation.replies)
    room = serving.frontend.max_length - len(choice.reply.request.prompt)
    fills_context = choice.reply.request.max_tokens == room < body.max_tokens
    omitted = bool(body.thinking and body.thinking.display == "omitted")
    writer = MessageWriter(serving.name_for(body), choice, fills_context=fills_context, omit_thinking=omitted)
    return serving.stream(generation, writer, body)


async def count_tokens(serving: Serving, body: CountTokensRequest) -> Response:
    """The number of tokens in a messages request's prompt."""
    serving.check_model(body.model)
    prompt = await serving.render(body.turn(), body)
    tokens = await serving.tokenize_chat(prompt, None)
    return json_response({"input_tokens": len(tokens)})
