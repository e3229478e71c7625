"""The bodies that the OpenAI routes accept."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from engine.errors import RequestError
from engine.sampling_params import SamplingParams

# Clients often send these with the value that asks for nothing. Any other value is refused.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool | None = False


class Generation(BaseModel):
    """A null means the default."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    user: str | None = Field(None, description="The client's own label. It has no effect.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    max_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in _NEUTRAL.get(name, ()):
                raise RequestError(f"`{name}` is not supported. Leave it out.", name)
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs `stream: true`.", "stream_options")
        return self

    def _params(self, defaults: dict[str, Any], **own: Any) -> SamplingParams:
        shared = Generation.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        return SamplingParams(**defaults | self.model_dump(include=shared, exclude_none=True) | own)


class Completion(Generation):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: StrictInt | None = None

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        return self._params(defaults, logprobs=self.logprobs)


class Chat(Generation):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`.", "top_logprobs")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._params(defaults, max_tokens=limit, logprobs=(self.top_logprobs or 0) if self.logprobs else None)
