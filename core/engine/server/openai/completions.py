"""/v1/completions."""

from typing import Any

from pydantic import StrictInt

from engine.frontend.frontend import Frontend
from engine.server.openai.completions_writer import CompletionWriter
from engine.server.protocol import limits
from engine.server.protocol.bodies import Choices, Listed
from engine.server.protocol.choice import Choice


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

    def prepare(self, front: Frontend, model: str) -> CompletionWriter:
        own: dict[str, Any] = {"logprobs": self.logprobs}
        if self.max_tokens is not None:
            own["max_tokens"] = 1 if self.prompt_only else self.max_tokens  # a step always samples
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        params, prompts = self.choice_sampling(front.defaults, **own), self.prompts
        limits.check_replies(len(prompts), params.n)
        choices: list[Choice] = []
        echoes: list[tuple[str, str]] = []
        for prompt in prompts:
            is_text = isinstance(prompt, str)
            replies = front.prepare(
                front.encode(prompt, params, add_special_tokens=self.add_special_tokens is not False)
                if is_text
                else prompt,
                params,
                cut_to_fit=self.max_tokens is None,
                cache_salt=self.cache_salt,
                priority=self.priority or 0,
            )
            choices += [Choice(index, reply) for index, reply in enumerate(replies, len(choices))]
            if self.echo:
                tokens, decode = replies[0].request.prompt, front.tokenizer.decode
                as_sent = is_text and not self.truncate_prompt_tokens
                echoes += [(prompt if as_sent else decode(tokens), decode(tokens[:1]))] * params.n
        return CompletionWriter(model, self, choices, echoes, top=self.logprobs or 0, prompt_only=self.prompt_only)
