"""/v1/responses, without stored state."""

import functools
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat.history import Message, as_parts
from engine.frontend.chat.template import Conversation
from engine.server.openai.responses_tools import FlatTool, ResponsesTool, flat_name, flatten
from engine.server.openai.responses_writer import ResponseWriter
from engine.server.protocol.bodies import Effort, Fields, GenerationRequest, Listed, RequestBody
from engine.server.protocol.errors import Json
from engine.server.protocol.reasoning_state import decode_reasoning
from engine.server.protocol.turn import ChatTurn
from engine.server.serving import Serving
from engine.utils.errors import RequestError

Content = Annotated[list[Any], BeforeValidator(lambda content: as_parts(content, "input"))]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningPart(BaseModel):
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Listed[ReasoningPart] | None = None
    summary: Listed[ReasoningPart] | None = None
    encrypted_content: str | None = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class SearchCallItem(BaseModel):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = None


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class SearchResultItem(BaseModel):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: Listed[ResponsesTool]


class HostedCallItem(BaseModel):
    """The record of a hosted tool's run, from an earlier turn on OpenAI's service. It holds no text."""

    type: Literal["web_search_call", "file_search_call"]


ReplyItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | SearchCallItem
Item = Annotated[
    ReplyItem | ResultItem | SearchResultItem | HostedCallItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class NamedTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[NamedTool]


class TextFormat(Fields):
    labels = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def structure(self) -> Json | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise RequestError("text.format: `schema` and the type json_schema go together.", "text")
        if self.schema_ is not None:
            return {"json": self.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class TextConfig(Fields):
    labels = ("verbosity",)

    format: TextFormat | None = None


class ReasoningConfig(Fields):
    labels = ("summary",)  # the reasoning itself is returned

    effort: Effort | None = None


class ResponsesRequest(GenerationRequest):
    labels = (*RequestBody.labels, "client_metadata", "stream_options")

    include: Listed[str] | None = None
    input: str | Listed[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Listed[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedFunctions | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        structure = self.text.format.structure() if self.text and self.text.format else None
        return self.sampling(defaults, structure, max_tokens=self.max_output_tokens)

    @functools.cached_property
    def flat_tools(self) -> list[FlatTool]:
        """The request's tools, and then those that a tool search has found."""
        tools = list(flatten(self.tools or ()))
        known = {each.flat_name for each in tools}
        for item in () if isinstance(self.input, str) else self.input:
            for found in flatten(item.tools) if isinstance(item, SearchResultItem) else ():
                if found.flat_name not in known:
                    known.add(found.flat_name)
                    tools.append(found)
        return tools

    def turn(self) -> ChatTurn:
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("This route has no logprobs. Use /v1/chat/completions.", "include")
        choice, names = self.tool_choice or "auto", None
        if isinstance(choice, NamedTool):
            names, choice = [flat_name(choice.namespace, choice.name)], "required"
        elif isinstance(choice, AllowedFunctions):
            names, choice = [flat_name(one.namespace, one.name) for one in choice.tools], choice.mode
        conversation = Conversation(
            messages=self._messages(),
            tools=[each.function for each in self.flat_tools],
            template_arguments=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )
        one_call = self.parallel_tool_calls is False or isinstance(self.tool_choice, NamedTool)
        return ChatTurn(
            conversation=conversation,
            tool_choice=choice,
            allowed_tools=names,
            one_call=one_call,
            enforced_schemas={each.flat_name: each.enforced for each in self.flat_tools if each.enforced},
        )

    def repeated_fields(self, model: str, params: SamplingParams) -> Json:
        """The request's settings, as a response object repeats them."""
        settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        settings |= self.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        return settings | {"model": model, "temperature": params.temperature, "top_p": params.top_p, "store": False}

    def _messages(self) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [MessageItem(role="user", content=[self.input])] if isinstance(self.input, str) else self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, SearchResultItem):
                found = ", ".join(each.flat_name for each in flatten(item.tools)) or "none"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
            elif isinstance(item, HostedCallItem):
                continue
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            else:  # one reply is a run of items
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _extend(messages[-1], item)
        return messages


async def create_response(serving: Serving, body: ResponsesRequest) -> Response:
    """OpenAI's responses, without stored state."""
    serving.check_model(body.model)
    params = await serving.in_thread(body.sampling_params, serving.frontend.defaults)
    prompt = await serving.render(await serving.in_thread(body.turn), body)
    tokens = await serving.tokenize_chat(prompt, params)
    generation = await serving.submit([tokens], params, body, cut_to_fit=body.max_output_tokens is None, chat=prompt)
    (choice,) = prompt.choices(generation.replies)
    writer = ResponseWriter(
        choice,
        body.repeated_fields(serving.name_for(body), params),
        serving.frontend,
        body.flat_tools,
        with_state="reasoning.encrypted_content" in (body.include or ()),
    )
    return serving.stream(generation, writer, body)


_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
_REPEATED |= {"tool_choice", "tools", "user"}


def _extend(reply: Message, item: ReplyItem) -> None:
    """Adds an item to the assistant's message."""
    if isinstance(item, MessageItem):
        reply["content"] += item.content or [""]
    elif isinstance(item, ReasoningItem):
        text = "".join(part.text for part in item.content or item.summary or ())
        reply["reasoning"] = text or decode_reasoning(item.encrypted_content)
    else:
        name = "tool_search" if isinstance(item, SearchCallItem) else flat_name(item.namespace, item.name)
        arguments = {"input": item.input} if isinstance(item, CustomCallItem) else item.arguments
        reply["tool_calls"].append({"id": item.call_id, "function": {"name": name, "arguments": arguments}})
