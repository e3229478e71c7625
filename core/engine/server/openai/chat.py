"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat import history
from engine.frontend.chat.template import Conversation
from engine.server.openai.chat_writer import ChatWriter
from engine.server.protocol.bodies import ChoicesRequest, Effort, Fields, Listed, RequestBody
from engine.server.protocol.turn import ChatTurn, tool
from engine.server.serving import Serving
from engine.utils.errors import RequestError


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    labels = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Listed[Tool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class TemplatedRequest(RequestBody):
    """The fields that the chat template uses."""

    tools: Listed[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None

    def conversation(self, messages: Sequence[Any]) -> Conversation:
        continuing, functions = bool(self.continue_final_message), [one.function for one in self.tools or ()]
        if continuing and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt exclude each other. Give one.",
                "add_generation_prompt",
            )
        return Conversation(
            messages=messages,
            tools=[tool(one.name, one.description, one.parameters, one.strict) for one in functions],
            add_generation_prompt=not continuing and self.add_generation_prompt is not False,
            continue_final_message=continuing,
            template_arguments=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
        )


class ChatRequest(ChoicesRequest, TemplatedRequest):
    messages: Annotated[Listed[dict[str, Any]], Field(examples=[[{"role": "user", "content": "Hello"}]])]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`.", "top_logprobs")
        return self.choice_sampling(
            defaults,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def turn(self) -> ChatTurn:
        choice, names = self.tool_choice or "auto", None
        if isinstance(choice, Tool):
            names, choice = [choice.function.name], "required"
        elif isinstance(choice, AllowedTools):
            names, choice = [one.function.name for one in choice.allowed_tools.tools], choice.allowed_tools.mode
        return ChatTurn(
            conversation=self.conversation(self.messages),
            tool_choice=choice,
            allowed_tools=names,
            one_call=self.parallel_tool_calls is False or isinstance(self.tool_choice, Tool),
            hide_reasoning=self.include_reasoning is False,
        )

    def echoed_text(self) -> str:
        last = self.messages[-1]
        if not (self.echo and last["role"] == "assistant"):
            return ""
        content: str = history.checked([last])[0]["content"]
        return content.replace(history.PICTURE, "")


async def create_chat_completion(serving: Serving, body: ChatRequest) -> Response:
    """OpenAI's chat completions."""
    serving.check_model(body.model)
    params = await serving.in_thread(body.sampling_params, serving.frontend.defaults)
    prompt = await serving.render(body.turn(), body)
    tokens = await serving.tokenize_chat(prompt, params, add_special_tokens=bool(body.add_special_tokens))
    unlimited = body.max_tokens is None and body.max_completion_tokens is None
    generation = await serving.submit([tokens], params, body, cut_to_fit=unlimited, chat=prompt)
    writer = ChatWriter(
        serving.name_for(body),
        body,
        prompt.choices(generation.replies),
        top=body.top_logprobs or 0,
        echo=body.echoed_text(),
        named=isinstance(body.tool_choice, Tool),
    )
    return serving.stream(generation, writer, body)
