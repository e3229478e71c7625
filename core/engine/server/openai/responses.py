"""/v1/responses, without stored state."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat.history import Message, as_text
from engine.frontend.chat.template import Conversation
from engine.server.openai.responses_writer import ResponseWriter
from engine.server.protocol.bodies import Effort, Fields, GenerationRequest, Listed, RequestBody
from engine.server.protocol.errors import Json
from engine.server.protocol.turn import ChatTurn, tool
from engine.server.serving import Serving
from engine.utils.errors import RequestError

Content = Annotated[str, BeforeValidator(lambda content: as_text(content, "input"))]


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


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class FunctionTool(Fields):
    labels = ("defer_loading",)

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[FunctionTool]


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
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat | None = None


class ReasoningConfig(Fields):
    labels = ("summary",)  # the reasoning itself is returned

    effort: Effort | None = None


class ResponsesRequest(GenerationRequest):
    labels = (*RequestBody.labels, "store", "client_metadata")
    neutral: ClassVar = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | Listed[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Listed[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedFunctions | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        structure = self.text.format.structure() if self.text and self.text.format else None
        return self.sampling(defaults, structure, max_tokens=self.max_output_tokens)

    def turn(self) -> ChatTurn:
        choice, names = self.tool_choice or "auto", None
        if isinstance(choice, FunctionTool):
            names, choice = [choice.name], "required"
        elif isinstance(choice, AllowedFunctions):
            names, choice = [one.name for one in choice.tools], choice.mode
        conversation = Conversation(
            messages=self._messages(),
            tools=[tool(one.name, one.description, one.parameters, one.strict) for one in self.tools or ()],
            template_arguments=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )
        one_call = self.parallel_tool_calls is False or isinstance(self.tool_choice, FunctionTool)
        return ChatTurn(conversation=conversation, tool_choice=choice, allowed_tools=names, one_call=one_call)

    def repeated_fields(self, model: str, params: SamplingParams) -> Json:
        """The request's settings, as a response object repeats them."""
        settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        settings |= self.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        return settings | {"model": model, "temperature": params.temperature, "top_p": params.top_p, "store": False}

    def _messages(self) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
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
    prompt = await serving.render(body.turn())
    tokens = await serving.tokenize([prompt.text], params, add_special_tokens=False)
    generation = await serving.submit(tokens, params, body, cut_to_fit=False, chat=prompt)
    (choice,) = prompt.choices(generation.replies)
    writer = ResponseWriter(choice, body.repeated_fields(serving.model_name, params), serving.frontend)
    return serving.stream(generation, writer, body)


_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
_REPEATED |= {"tool_choice", "tools", "user"}


def _extend(reply: Message, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, MessageItem):
        reply["content"].append(item.content)
    elif isinstance(item, CallItem):
        reply["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
    else:
        reply["reasoning"] = "".join(part.text for part in item.content or item.summary or ())
