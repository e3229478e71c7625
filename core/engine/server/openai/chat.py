"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from engine.frontend.chat import history
from engine.frontend.chat.template import Conversation
from engine.frontend.frontend import Frontend
from engine.server.openai.chat_writer import ChatWriter
from engine.server.protocol.bodies import Body, Choices, Effort, Listed, Strict
from engine.server.protocol.turn import Turn, tool
from engine.utils.errors import RequestError


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    labels = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function


class Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: Listed[Tool]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Templated(Body):
    """What decides a chat prompt."""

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


class Chat(Choices, Templated):
    messages: Annotated[Listed[dict[str, Any]], Field(examples=[[{"role": "user", "content": "Hello"}]])]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    def prepare(self, front: Frontend, model: str) -> ChatWriter:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`.", "top_logprobs")
        params = self.choice_sampling(
            front.defaults,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        choice, names = self.tool_choice or "auto", None
        if isinstance(choice, Tool):
            names, choice = [choice.function.name], "required"
        elif isinstance(choice, AllowedTools):
            names, choice = [one.function.name for one in choice.allowed_tools.tools], choice.allowed_tools.mode
        turn = Turn(
            conversation=self.conversation(self.messages),
            tool_choice=choice,
            allowed_tools=names,
            one_call=self.parallel_tool_calls is False or isinstance(self.tool_choice, Tool),
            hide_reasoning=self.include_reasoning is False,
            add_special_tokens=bool(self.add_special_tokens),
        )
        choices, last = turn.prepare(front, self, params, cut_to_fit=False), self.messages[-1]
        echo = history.checked([last])[0]["content"] if self.echo and last["role"] == "assistant" else ""
        named = isinstance(self.tool_choice, Tool)
        return ChatWriter(model, self, choices, top=self.top_logprobs or 0, echo=echo, named=named)
