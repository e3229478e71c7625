"""/v1/responses, without stored state."""

import itertools
import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from engine.chat.history import Message, as_text
from engine.chat.template import Conversation
from engine.errors import RequestError
from engine.front.front import Front
from engine.server.blocks import Block, BlockWriter
from engine.server.bodies import Body, Effort, Generation, Listed, Strict
from engine.server.choice import Choice, count_tokens, new_id
from engine.server.errors import Json
from engine.server.turn import Turn, tool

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


class FunctionTool(Strict):
    labels = ("defer_loading",)

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[FunctionTool]


class TextFormat(Strict):
    labels = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def structure(self) -> Json | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise RequestError("text.format: `schema` and the type json_schema go together.", "text")
        if self.schema_ is not None:
            return {"json": self.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class TextConfig(Strict):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat | None = None


class ReasoningConfig(Strict):
    labels = ("summary",)  # the reasoning itself is returned

    effort: Effort | None = None


class Responses(Generation):
    labels = (*Body.labels, "store", "client_metadata")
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

    def prepare(self, front: Front, model: str) -> "ResponseWriter":
        structure = self.text.format.structure() if self.text and self.text.format else None
        params = self.sampling(front.defaults, structure, max_tokens=self.max_output_tokens)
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
        turn = Turn(conversation=conversation, tool_choice=choice, allowed_tools=names, one_call=one_call)
        (only,) = turn.prepare(front, self, params, cut_to_fit=False)
        settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        settings |= self.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        settings |= {"model": model, "temperature": params.temperature, "top_p": params.top_p, "store": False}
        return ResponseWriter(only, settings, front)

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


_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
_REPEATED |= {"tool_choice", "tools", "user"}


def _extend(reply: Message, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, MessageItem):
        reply["content"].append(item.content)
    elif isinstance(item, CallItem):
        reply["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
    else:
        reply["reasoning"] = "".join(part.text for part in item.content or item.summary or ())


_STREAMS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}


class ResponseWriter(BlockWriter):
    def __init__(self, choice: Choice, settings: Json, front: Front) -> None:
        super().__init__(choice)
        self._head = {"id": f"resp_{new_id()}", "object": "response", "created_at": int(time.time()), **settings}
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._numbers, self._front = itertools.count(), front

    def failure(self, error: Json) -> bytes:
        details = {"code": "server_error", "message": error["error"]["message"]}
        failed = {"type": "response.failed", "response": self._head | {"status": "failed", "error": details}}
        return self._encode(([] if self._choice.tokens else self._begin()) + [failed])

    def _encode(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return super()._encode(events)

    def _summary(self) -> Json:
        prompt, cached, completion = count_tokens(self.choices)
        cut = self._choice.output.finish_reason == "length"
        thought = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        reasoning = min(len(self._front.tokenizer.encode(thought, add_special_tokens=False)), completion)
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + completion,
            },
        }

    def _item(self, block: Block, *, opening: bool = False) -> Json:
        item = {"id": _id(block), "status": "in_progress" if opening else "incomplete" if block.cut else "completed"}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        kind: Json = (
            {"type": "reasoning", "summary": []}
            if block.kind == "reasoning"
            else {"type": "message", "role": "assistant"}
        )
        return item | kind | {"content": [] if opening else [_part(block)]}

    def _begin(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._head} for stage in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        added = {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item(block, opening=True),
        }
        return [added] if block.call else [added, _event("content_part.added", block, part=_part(block))]

    def _grow(self, block: Block, text: str) -> Json:
        return _event(f"{_STREAMS[block.kind]}.delta", block, delta=text)

    def _close(self, block: Block) -> list[Json]:
        done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        kind = f"{_STREAMS[block.kind]}.done"
        if block.call:
            return [_event(kind, block, name=block.call.name, arguments=block.text), done]
        return [_event(kind, block, text=block.text), _event("content_part.done", block, part=_part(block)), done]

    def _end(self) -> list[Json]:
        summary = self._summary()
        return [{"type": f"response.{summary['status']}", "response": summary}]


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


def _event(kind: str, block: Block, **fields: Any) -> Json:
    if not block.call:
        fields["content_index"] = 0
    if kind.startswith("output_text"):
        fields["logprobs"] = []
    return {"type": f"response.{kind}", "item_id": _id(block), "output_index": block.index, **fields}
