"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import Response
from pydantic import StrictInt

from engine.config.sampling_params import SamplingParams
from engine.frontend.reply import Reply
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.server.openai.completions_writer import CompletionWriter
from engine.server.protocol import limits
from engine.server.protocol.bodies import ChoicesRequest, Listed
from engine.server.protocol.choice import Choice
from engine.server.serving import Serving

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    prompt: str | Listed[StrictInt] | Listed[str] | Listed[Listed[StrictInt]]
    logprobs: StrictInt | None = None

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    @property
    def prompt_only(self) -> bool:
        return self.max_tokens == 0 and bool(self.echo)

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        own: dict[str, Any] = {"logprobs": self.logprobs}
        if self.max_tokens is not None:
            own["max_tokens"] = 1 if self.prompt_only else self.max_tokens  # a step always samples
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        params = self.choice_sampling({"max_tokens": _DEFAULT_MAX_TOKENS} | defaults, **own)
        limits.check_replies(len(self.prompts), params.n)
        return params

    def echoes(self, tokenizer: Tokenizer, replies: Sequence[Reply], n: int) -> list[tuple[str, str]]:
        """For each choice, the text of its prompt and of that prompt's first token."""
        echoes = []
        for prompt, reply in zip(self.prompts, replies[::n], strict=True):
            tokens = reply.request.prompt
            text = prompt if isinstance(prompt, str) and not self.truncate_prompt_tokens else tokenizer.decode(tokens)
            echoes += [(text, tokenizer.decode(tokens[:1]))] * n
        return echoes


async def create_completion(serving: Serving, body: CompletionRequest) -> Response:
    """OpenAI's completions."""
    serving.check_model(body.model)
    params = await serving.in_thread(body.sampling_params, serving.frontend.defaults)
    tokens = await serving.tokenize(body.prompts, params, add_special_tokens=body.add_special_tokens is not False)
    generation = await serving.submit(tokens, params, body, cut_to_fit=body.max_tokens is None)
    echoes = []
    if body.echo:
        echoes = await serving.in_thread(body.echoes, serving.frontend.tokenizer, generation.replies, params.n)
    choices = [Choice(index, reply) for index, reply in enumerate(generation.replies)]
    top = body.logprobs or 0
    writer = CompletionWriter(serving.name_for(body), body, choices, echoes, top=top, prompt_only=body.prompt_only)
    return serving.stream(generation, writer, body)
