"""What the bodies of all routes share. A null means the default."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from engine.config.sampling_params import SamplingParams, StructuredOutputsParams
from engine.server.protocol import limits
from engine.server.protocol.errors import log_once
from engine.utils.errors import RequestError

_Item = TypeVar("_Item")
Listed = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that reports its first wrong item, not a million."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LABELS = ("user", "metadata", "request_id", "safety_identifier", "service_tier", "prompt_cache_key", "store")
_GUIDED = ("json", "regex", "choice", "grammar")
_ADVICE = {
    "chat_template": "No template comes from a request: start the server with --chat-template.",
    "media_io_kwargs": "Start the server with --media-io-kwargs.",
    "multi_modal_data": "Send pictures as image parts of messages.",
    "functions": "Use `tools`.",
    "function_call": "Use `tool_choice`.",
    "previous_response_id": "This server stores nothing: send the earlier items in `input`.",
    "conversation": "This server stores nothing: send the earlier items in `input`.",
}
# Fields of vLLM and of the hosted APIs that are not supported, and those that only some of the routes have.
_REFUSED_IN_GENERATION: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("audio", "conversation", "previous_response_id", "prompt", "prompt_embeds"), ()),
    **dict.fromkeys(("guided_whitespace_pattern", "kv_transfer_params", "lora_request", "structural_tag"), ()),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("max_tool_calls", "repetition_detection", "web_search_options"), ()),
    **dict.fromkeys(("logits_processors", "logprob_token_ids", "stop_sequences", "tools"), ([],)),
    **dict.fromkeys(("background", "echo", "logprobs", "top_logprobs", "use_beam_search"), (False,)),
    **dict.fromkeys(("best_of", "length_penalty", "n"), (1,)),
    **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
    "guided_decoding_backend": ("auto", "guidance"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "truncation": ("disabled",),
    "vllm_xargs": ({},),
}


class Fields(BaseModel):
    """A JSON object of a request. An unknown field is ignored with a line in the log, as vLLM does."""

    model_config = ConfigDict(extra="allow")

    labels: ClassVar[tuple[str, ...]] = ()
    """Fields that tag a request or advise a hosted service. No reply depends on them."""
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that would change the reply and are not supported, each with the values that ask for nothing."""

    @model_validator(mode="after")
    def _check_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None or name in self.labels:
                continue
            if name not in self.refused:
                log_once(f"Ignoring the request field {name[:64]!r}, which is not known.")
            elif value not in self.refused[name]:
                raise RequestError(f"`{name}` is not supported. {_ADVICE.get(name, 'Leave it out.')}", name)
        return self


class RequestBody(Fields):
    labels: ClassVar[tuple[str, ...]] = _LABELS
    refused: ClassVar = {
        **dict.fromkeys(("documents", "functions", "mcp_servers"), ([],)),
        **dict.fromkeys(("media_io_kwargs", "multi_modal_data"), ({},)),
        "chat_template": (),
    }

    model: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_broken_text(cls, values: Any) -> Any:
        """Refuses half of a surrogate pair, which JSON can spell but neither the tokenizer nor a reply can hold."""
        for name, value in values.items() if isinstance(values, dict) else ():
            try:
                msgspec.json.encode((name, value))
            except UnicodeEncodeError:
                raise RequestError(f"{name} holds half of a surrogate pair. Send valid Unicode.", name) from None
        return values


class JsonSchema(Fields):
    labels = ("name", "description", "strict")

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise RequestError("`json_schema` and the type json_schema go together.", "response_format")
        if self.json_schema:
            return {"json": self.json_schema.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class StructuredOutputs(Fields):
    labels = ("disable_fallback",)
    refused: ClassVar = dict.fromkeys(
        ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern", "structural_tag"), (False,)
    )

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Listed[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class GenerationRequest(RequestBody):
    """Sampling, with vLLM's extras. Every generating route takes these."""

    refused: ClassVar = RequestBody.refused | _REFUSED_IN_GENERATION

    stream: bool | None = None
    request_id: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | Listed[str] | None = None
    stop_token_ids: Listed[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    bad_words: Listed[str] | None = None
    allowed_token_ids: Listed[StrictInt] | None = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Listed[str] | None = None
    guided_grammar: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _no_stop(cls, stop: Any) -> Any:
        return None if stop == "" else stop

    @property
    def repeats_prompt(self) -> bool:
        """Whether each choice of the response carries its prompt."""
        return False

    def sampling(self, defaults: dict[str, Any], structure: dict[str, Any] | None, **own: Any) -> SamplingParams:
        """The request's `SamplingParams`. `structure` and `own` are what the route's own fields ask for."""
        shared = _SAMPLING & self.model_fields_set
        values = defaults | {name: value for name in shared if (value := getattr(self, name)) is not None}
        values = {"max_tokens": None} | values | {name: value for name, value in own.items() if value is not None}
        if values.get("top_p") == 0:  # keeps only the likeliest token
            values |= {"top_p": 1, "top_k": 1}
        limits.check_bad_words(values.get("bad_words"))
        forms = [{name: value} for name in _GUIDED if (value := getattr(self, f"guided_{name}")) is not None]
        if self.structured_outputs:
            given = self.structured_outputs.model_dump(by_alias=True, include=set(StructuredOutputs.model_fields))
            forms.append(given)
        if len(forms := [*forms, structure] if structure else forms) > 1:
            raise RequestError("The request asks for two forms of structured output. Give one.", "structured_outputs")
        limits.check_schema(forms, "structured_outputs")
        limits.check_stops(values.get("stop"))
        return SamplingParams(**values, structured_outputs=StructuredOutputsParams(**forms[0]) if forms else None)


_SAMPLING = (GenerationRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()) - {
    "structured_outputs"
}


class StreamOptions(Fields):
    labels = ("include_obfuscation",)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesRequest(GenerationRequest):
    """What chat and completions share."""

    n: int | None = None
    max_tokens: int | None = None
    echo: bool | None = None
    prompt_logprobs: StrictInt | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def repeats_prompt(self) -> bool:
        return bool(self.echo or self.return_token_ids)

    def choice_sampling(self, defaults: dict[str, Any], **own: Any) -> SamplingParams:
        own = {"n": 1 if self.n is None else self.n, "prompt_logprobs": self.prompt_logprobs} | own
        return self.sampling(defaults, self.response_format.structure() if self.response_format else None, **own)
