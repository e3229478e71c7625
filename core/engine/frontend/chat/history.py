"""Messages as clients send them, made into what chat templates can read."""

import contextlib
import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from engine.frontend.chat.calls import decode_arguments, write_calls
from engine.frontend.media.parts import Picture, picture_in, unsupported_part
from engine.spec.formats import ToolFormat
from engine.utils.errors import RequestError

Message = dict[str, Any]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and its key
PICTURE = f"\ufdd2{secrets.token_hex(8)}\ufdd3"
"""Stands for a picture in a checked message's content. It is random, so that no text spells it."""


def checked(messages: Sequence[Any]) -> list[Message]:
    """Validated copies of the messages: content and arguments are strings, and reasoning has both of its names."""
    if not messages:
        raise RequestError("messages is empty. Send at least one.", "messages")
    return [_checked(message) for message in messages]


def _checked(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise RequestError("Each message must be an object with a `role` and a `content`.", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    if older_form := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [{"function": older_form}]
    if message["role"] == "function":
        message = {"tool_call_id": ""} | message | {"role": "tool"}
    if "audio" in message:
        raise unsupported_part("audio", "messages")
    message["content"] = _joined(as_parts(message.get("content") or "", "messages"))
    for key in ("reasoning", "reasoning_content", "tool_call_id"):
        if not isinstance(message.get(key, ""), str):
            raise RequestError(f"A message's `{key}` must be a string.", "messages")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list | tuple) else [None])]
    return message


def as_parts(content: Any, field: str) -> list[str | Picture]:
    if isinstance(content, str):
        return [content]
    parts = []
    for part in content if isinstance(content, list) else [None]:
        if isinstance(part, dict):
            if key := _TEXT_PARTS.get(str(part.get("type"))):
                part = part.get(key)
            elif picture := picture_in(part, field):
                part = picture
            else:
                raise unsupported_part(part.get("type"), field)
        if not isinstance(part, str | Picture):
            raise RequestError("`content` must be a string or a list of text parts and image parts.", field)
        parts.append(part)
    return parts


def _joined(parts: Sequence[str | Picture]) -> str:
    """A line break goes between two texts, and nothing beside a picture."""
    runs = itertools.groupby(parts, lambda part: isinstance(part, str))
    return "".join("\n".join(map(str, run)) if is_text else PICTURE * len(list(run)) for is_text, run in runs)


def pictures_in(messages: Sequence[Any]) -> list[Picture]:
    """The pictures of messages that are not checked yet, in order."""
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in as_parts(content, "messages")]
    return [part for part in parts if isinstance(part, Picture)]


def _call(call: Any) -> Message:
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RequestError("`tool_calls` must be a list of objects, each with a `function` and its `name`.", "messages")
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }


def count_calls(messages: Sequence[Message]) -> int:
    return sum(len(message.get("tool_calls") or ()) for message in messages)


def with_own_ids(messages: Sequence[Message], pattern: str) -> Iterator[Message]:
    """Rewrites call ids to the model's form. An id depends only on its call's place, to keep prefixes cached."""
    renamed: dict[str, str] = {}
    index = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            digits = hashlib.sha256(str(index).encode()).hexdigest()[:32]
            renamed[call["id"]] = pattern.format(name=call["function"]["name"], index=index, random=digits)
            calls.append(call | {"id": renamed[call["id"]]})
            index += 1
        if calls:
            yield message | {"tool_calls": calls}
        elif message.get("tool_call_id") in renamed:
            yield message | {"tool_call_id": renamed[message["tool_call_id"]]}
        else:
            yield message


def one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each further call of a message moves to a turn of its own, just before its result."""
    waiting: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            yield from waiting.pop(message.get("tool_call_id", ""), ())
        else:
            yield from (turn for turns in waiting.values() for turn in turns)
            waiting.clear()
        calls = message.get("tool_calls", ())
        yield message | {"tool_calls": calls[:1]} if calls else message
        for call in calls[1:]:
            waiting.setdefault(call["id"], []).append({"role": message["role"], "content": "", "tool_calls": [call]})
    yield from (turn for turns in waiting.values() for turn in turns)


def with_calls_in_content(message: Message, form: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = write_calls(
        form, [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def with_text_as_reasoning(message: Message) -> Message:
    if not ("tool_calls" in message and message["content"]):
        return message
    reasoning = "\n\n".join(filter(None, [message.get("reasoning"), message["content"]]))
    return message | {"content": "", "reasoning": reasoning, "reasoning_content": reasoning}


def with_plain_arguments(message: Message) -> Message:
    r"""The message without escapes such as \u003c in its calls' arguments, which could hide a control token."""
    calls = []
    for call in message.get("tool_calls", ()):
        text = call["function"]["arguments"]
        if "\\u" in text or "\\/" in text:
            with contextlib.suppress(ValueError, RecursionError):
                text = json.dumps(msgspec.json.decode(text), ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def with_decoded_arguments(message: Message) -> Message:
    """The message with its calls' arguments as objects."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = decode_arguments(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
