"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from engine.chat import history
from engine.chat.template import Conversation
from engine.errors import RequestError
from engine.front.front import Front
from engine.outputs import Logprob
from engine.server.bodies import Body, Choices, Effort, Listed, Strict
from engine.server.choice import Choice
from engine.server.envelope import EnvelopeWriter, finite
from engine.server.errors import Json
from engine.server.turn import Turn, tool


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

    def prepare(self, front: Front, model: str) -> "ChatWriter":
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
        return ChatWriter(model, self, turn.prepare(front, self, params, cut_to_fit=False))


class ChatWriter(EnvelopeWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: Chat, choices: Sequence[Choice]) -> None:
        super().__init__(model, body, choices)
        self._streaming, self._top, self._begun = body.stream, body.top_logprobs or 0, False
        self._after_calls = "stop" if isinstance(body.tool_choice, Tool) else "tool_calls"  # as OpenAI and vLLM do
        echoing = body.echo and body.messages[-1]["role"] == "assistant"
        self._echo = history.checked(body.messages[-1:])[0]["content"] if echoing else ""

    def _envelope(self, choices: Sequence[Choice]) -> Json:
        if self._begun:
            return super()._envelope(choices)
        self._begun = True
        return super()._envelope(choices) | self._about_prompt(choices[0])

    def _choice(self, choice: Choice) -> Json:
        output, tokens = choice.output, choice.tokens
        message = self._message(choice)
        written: Json = {
            "index": choice.index,
            "delta" if self._streaming else "message": message,
            "logprobs": None if output.logprobs is None else self._logprobs(output.logprobs[tokens:]),
            "finish_reason": self._after_calls
            if choice.calls and output.finish_reason == "stop"
            else output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._with_ids:
            written["token_ids"] = output.token_ids[tokens:]
        return written

    def _message(self, choice: Choice) -> Json:
        first, known = not choice.tokens, len(choice.calls)
        content, reasoning = self._echo if first else "", ""
        calls: list[Json] = []
        for kind, text in choice.read():
            if kind == "content":
                content += text
            elif kind == "reasoning":
                reasoning += text
            elif kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append({"index": known, "id": choice.calls[known].id, "type": "function", "function": function})
                known += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": known - 1, "function": {"arguments": text}})
        message: Json = {"role": "assistant"} if first else {}
        if content or not (reasoning or calls):
            message["content"] = content
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        if not self._streaming:
            message.setdefault("content", None)
            for call in calls:
                del call["index"]
        return message

    def _logprobs(self, steps: list[dict[int, Logprob]]) -> Json:
        def entry(token: int, logprob: Logprob) -> Json:
            encoded = list((logprob.decoded_token or "").encode())
            return {"token": self._name(token, logprob), "logprob": finite(logprob), "bytes": encoded}

        content = []
        for step in steps:
            likeliest = sorted(step.items(), key=lambda item: item[1].rank)[: self._top]
            content.append(entry(*next(iter(step.items()))) | {"top_logprobs": [entry(*item) for item in likeliest]})
        return {"content": content}
