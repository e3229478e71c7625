"""The reply of Anthropic's /v1/messages."""

from typing import Any

import msgspec

from engine.server.context import response_id
from engine.server.protocol.block_writer import Block, BlockWriter
from engine.server.protocol.choice import Choice, count_tokens
from engine.server.protocol.errors import Json
from engine.server.protocol.reasoning_state import encode_reasoning

_DELTAS = {"content": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
_DELTAS["call"] = ("input_json_delta", "partial_json")


class MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'
    keep_alive_seconds = 10

    def __init__(self, model: str, choice: Choice, *, fills_context: bool, omit_thinking: bool) -> None:
        """With `omit_thinking`, a thinking block has no text, and only its signature carries the reasoning."""
        super().__init__(choice)
        self._omit_thinking = omit_thinking
        self._head = {"id": f"msg_{response_id()}", "type": "message", "role": "assistant", "model": model}
        self._at_limit = "model_context_window_exceeded" if fills_context else "max_tokens"

    def failure(self, error: Json) -> bytes:
        return self._encode([error])

    def _summary(self) -> Json:
        return self._head | {"content": list(map(self._content, self._blocks)), **self._stop(), "usage": self._usage()}

    def _begin(self) -> list[Json]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _grow(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._omit_thinking:
            return []
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def _close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": encode_reasoning(block.text)}
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]

    def _end(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def _stop(self) -> Json:
        output = self._choice.output
        sequence = output.stop_reason if isinstance(output.stop_reason, str) else None
        if output.finish_reason == "length":
            reason = self._at_limit
        else:
            reason = "stop_sequence" if sequence else "tool_use" if self._choice.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        prompt, cached, completion = count_tokens(self.choices)
        counts = {"input_tokens": prompt - cached, "output_tokens": completion}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _content(self, block: Block) -> Json:
        if block.call:
            try:
                arguments = msgspec.json.decode(block.text, type=dict[str, Any])
            except (ValueError, RecursionError):  # not begun, or cut by the limit
                arguments = {}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        if block.kind == "reasoning":
            signature = encode_reasoning(block.text) if block.parts else ""
            return {"type": "thinking", "thinking": "" if self._omit_thinking else block.text, "signature": signature}
        return {"type": "text", "text": block.text}
