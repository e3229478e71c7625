"""The reply of /v1/responses."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from engine.frontend.frontend import Frontend
from engine.server.context import response_id
from engine.server.openai.responses_tools import FlatTool
from engine.server.protocol.block_writer import Block, BlockWriter
from engine.server.protocol.choice import Choice, count_tokens
from engine.server.protocol.errors import Json
from engine.server.protocol.reasoning_state import encode_reasoning

_STREAMS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}


class ResponseWriter(BlockWriter):
    def __init__(
        self, choice: Choice, settings: Json, frontend: Frontend, tools: Sequence[FlatTool], *, with_state: bool
    ) -> None:
        """`with_state` adds `encrypted_content` to reasoning."""
        super().__init__(choice)
        self._tools = {each.flat_name: each for each in tools}
        self._with_state = with_state
        self._head = {"id": f"resp_{response_id()}", "object": "response", "created_at": int(time.time()), **settings}
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._numbers, self._frontend = itertools.count(), frontend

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
        reasoning = min(len(self._frontend.tokenizer.encode(thought, add_special_tokens=False)), completion)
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
        item: Json = {
            "id": _id(block),
            "status": "in_progress" if opening else "incomplete" if block.cut else "completed",
        }
        if call := block.call:
            return item | {"call_id": call.id} | self._call_fields(call.name, block.text)
        if block.kind == "reasoning" and self._with_state and not opening:
            item["encrypted_content"] = encode_reasoning(block.text)
        kind: Json = (
            {"type": "reasoning", "summary": []}
            if block.kind == "reasoning"
            else {"type": "message", "role": "assistant"}
        )
        return item | kind | {"content": [] if opening else [_part(block)]}

    def _call_fields(self, name: str, arguments: str) -> Json:
        """A call as an item of its tool's own kind."""
        tool = self._tools.get(name) or FlatTool("function", name, None, {})
        if tool.kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": _decoded(arguments)}
        named: Json = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return named | {"type": "custom_tool_call", "input": str(_decoded(arguments).get("input", ""))}
        return named | {"type": "function_call", "arguments": arguments}

    def _begin(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._head} for stage in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        added = {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item(block, opening=True),
        }
        return [added] if block.call else [added, _event("content_part.added", block, part=_part(block))]

    def _grow(self, block: Block, text: str) -> list[Json]:
        if block.call and (tool := self._tools.get(block.call.name)) and tool.kind != "function":
            return []  # its arguments are decoded when they are whole
        return [_event(f"{_STREAMS[block.kind]}.delta", block, delta=text)]

    def _close(self, block: Block) -> list[Json]:
        item = self._item(block)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if item["type"] == "tool_search_call":
            return [done]
        if item["type"] == "custom_tool_call":
            delta = _event("custom_tool_call_input.delta", block, delta=item["input"])
            return [delta, _event("custom_tool_call_input.done", block, input=item["input"]), done]
        kind = f"{_STREAMS[block.kind]}.done"
        if block.call:
            return [_event(kind, block, name=item["name"], arguments=block.text), done]
        return [_event(kind, block, text=block.text), _event("content_part.done", block, part=_part(block)), done]

    def _end(self) -> list[Json]:
        summary = self._summary()
        return [{"type": f"response.{summary['status']}", "response": summary}]


def _decoded(arguments: str) -> Json:
    """A call's arguments, as far as they go: the token limit may have cut them."""
    try:
        value = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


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
