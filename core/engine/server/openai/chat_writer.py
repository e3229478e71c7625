"""The reply of /v1/chat/completions."""

from collections.abc import Sequence

from engine.frontend.outputs import Logprob
from engine.server.openai.choices_writer import ChoicesWriter, encoded
from engine.server.protocol.bodies import ChoicesRequest
from engine.server.protocol.choice import Choice
from engine.server.protocol.errors import Json


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        model: str,
        body: ChoicesRequest,
        choices: Sequence[Choice],
        *,
        top: int = 0,
        echo: str = "",
        named: bool = False,
    ) -> None:
        """`top` is the number of alternatives in logprobs. `named` is whether the request named the tool to call."""
        super().__init__(model, body, choices)
        self._streaming, self._top, self._echo, self._begun = body.stream, top, echo, False
        self._after_calls = "stop" if named else "tool_calls"  # as OpenAI and vLLM do

    def read_prompt(self, choice: Choice) -> None:
        if not self._begun:
            super().read_prompt(choice)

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
            "logprobs": None if output.logprobs is None else self._logprobs(choice, output.logprobs[tokens:]),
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
                function = {"name": text, "arguments": []}
                calls.append({"index": known, "id": choice.calls[known].id, "type": "function", "function": function})
                known += 1
            elif calls:
                calls[-1]["function"]["arguments"].append(text)
            else:
                calls.append({"index": known - 1, "function": {"arguments": [text]}})
        for call in calls:
            call["function"]["arguments"] = "".join(call["function"]["arguments"])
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

    def _logprobs(self, choice: Choice, steps: list[dict[int, Logprob]]) -> Json:
        def entry(token: int, logprob: Logprob) -> Json:
            spelled = list(choice.reply.token_bytes(token, logprob))
            return {"token": self._name(token, logprob), "logprob": logprob.logprob, "bytes": spelled}

        content = []
        for step in steps:
            likeliest = sorted(step.items(), key=lambda item: item[1].rank)[: self._top]
            top = {"top_logprobs": [entry(*item) for item in likeliest]}
            content.append(encoded(entry(*next(iter(step.items()))) | top))
        return {"content": content}
