"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from pydantic import StrictInt

from engine.front.front import Front
from engine.outputs import Logprob
from engine.server import limits
from engine.server.bodies import Choices, Listed
from engine.server.choice import Choice
from engine.server.envelope import EnvelopeWriter, finite
from engine.server.errors import Json


class Completion(Choices):
    prompt: str | Listed[StrictInt] | Listed[str] | Listed[Listed[StrictInt]]
    logprobs: StrictInt | None = None

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    @property
    def prompt_only(self) -> bool:
        return self.max_tokens == 0 and bool(self.echo)

    def prepare(self, front: Front, model: str) -> "CompletionWriter":
        own: dict[str, Any] = {"logprobs": self.logprobs}
        if self.max_tokens is not None:
            own["max_tokens"] = 1 if self.prompt_only else self.max_tokens  # a step always samples
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        params, prompts = self.choice_sampling(front.defaults, **own), self.prompts
        limits.check_replies(len(prompts), params.n)
        choices: list[Choice] = []
        echoes: list[str] = []
        for prompt in prompts:
            is_text = isinstance(prompt, str)
            replies = front.prepare(
                front.tokenizer.encode(prompt, add_special_tokens=self.add_special_tokens is not False)
                if is_text
                else prompt,
                params,
                cut_to_fit=self.max_tokens is None,
                cache_salt=self.cache_salt,
                priority=self.priority or 0,
            )
            choices += [Choice(index, reply) for index, reply in enumerate(replies, len(choices))]
            if self.echo:
                as_sent = is_text and not self.truncate_prompt_tokens
                echoes += [prompt if as_sent else front.tokenizer.decode(replies[0].request.prompt)] * params.n
        first_tokens = [front.tokenizer.decode(choice.reply.request.prompt[:1]) for choice in choices if self.echo]
        return CompletionWriter(model, self, choices, list(zip(echoes, first_tokens, strict=True)))


class CompletionWriter(EnvelopeWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, body: Completion, choices: Sequence[Choice], echoes: list[tuple[str, str]]) -> None:
        """`echoes` has the text of each choice's prompt, and of its first token."""
        super().__init__(model, body, choices)
        self._echoes, self._prompt_only, self._top = echoes, body.prompt_only, body.logprobs or 0

    def _choice(self, choice: Choice) -> Json:
        output, tokens, offset = choice.output, choice.tokens, choice.characters
        pieces = [] if self._prompt_only else choice.read()
        echo = self._echoes[choice.index][0] if self._echoes else ""
        written: Json = {
            "index": choice.index,
            "text": ("" if tokens else echo) + (pieces[0][1] if pieces else ""),
            "logprobs": None,
            "finish_reason": "length" if self._prompt_only else output.finish_reason,
            "stop_reason": None if self._prompt_only else output.stop_reason,
        }
        if output.logprobs is not None:
            columns = written["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if self._echoes and not tokens:
                self._add_prompt(columns, choice)
            self._add_steps(columns, output.logprobs[tokens : choice.tokens], len(echo) + offset)
        if self._with_ids:
            written["token_ids"] = output.token_ids[tokens : choice.tokens]
        return written if tokens else written | self._about_prompt(choice)

    def _add_prompt(self, columns: Json, choice: Choice) -> None:
        """Nothing comes before the first token, so it has no logprob."""
        echo, first = self._echoes[choice.index]
        name = self._name(choice.reply.request.prompt[0], Logprob(0, 0, first))
        for column, value in zip(columns.values(), (name, None, None, 0), strict=True):
            column.append(value)
        steps = [step for step in choice.reply.prompt_logprobs or () if step]
        self._add_steps(columns, steps, len(first) if echo.startswith(first) else 0)  # the text shows no added BOS

    def _add_steps(self, columns: Json, steps: Sequence[dict[int, Logprob]], offset: int) -> None:
        for step in steps:
            token, chosen = next(iter(step.items()))
            top: dict[str, float] = {}
            for other, logprob in sorted(step.items(), key=lambda item: item[1].rank):
                if other == token or logprob.rank <= self._top:
                    top.setdefault(self._name(other, logprob), finite(logprob))  # parts of characters all read alike
            for column, value in zip(
                columns.values(), (self._name(token, chosen), finite(chosen), top, offset), strict=True
            ):
                column.append(value)
            offset += len(chosen.decoded_token or "")
