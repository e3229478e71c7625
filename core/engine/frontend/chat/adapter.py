"""Adapts a history to a strict or careless chat template, so that every message reaches the prompt.

Nothing here knows a model. At start-up, the template renders small conversations, and whichever shapes it refuses,
drops or reorders are rewritten from then on.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from engine.frontend.chat.history import Message
from engine.utils.errors import RequestError

SYSTEM_ROLES = ("system", "developer")
_USUAL_ROLES = {*SYSTEM_ROLES, "user", "assistant", "tool"}
_MOST_OTHER_ROLES = 16
_FILLER = "OK."  # the assistant's turn, where a template demands one between a tool round and the user


class HistoryAdapter:
    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        """`render` applies the template, and raises RequestError if it refuses."""
        self._render = render
        # A template that does not even show a question is no chat template, and is left alone.
        self._is_chat = self._shows("user")
        takes = self._takes
        self._system = takes("system user")
        self._many_systems = takes("system system user")
        self._developer = takes("developer developer user assistant developer user")
        self._late_system = takes("user system") and takes("user assistant system user")
        self._many_users = takes("user user")
        self._many_assistants = takes("user assistant assistant user")
        self._assistant_first = takes("assistant user")
        self._results = takes("user call tool")
        self._system_after_result = takes("user call tool system")
        self._user_after_result = takes("user call tool user")
        self._text_with_call = takes("user text+call tool assistant user")
        self.later_rounds = takes("user text+call tool text+call tool")
        """Whether a second round of tool calls keeps its text."""

    def _takes(self, roles: str) -> bool:
        return not self._is_chat or self._shows(*roles.split())

    def _shows(self, *roles: str) -> bool:
        """Whether the template shows the text of a conversation with these roles, in order."""
        messages: list[Message] = []
        for index, role in enumerate(roles):
            message: Message = {"role": role, "content": f"probe{index}text"}
            if role in ("call", "text+call"):
                call = {"id": f"call{index:05}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
                message |= {"role": "assistant", "tool_calls": [call]} | ({"content": ""} if role == "call" else {})
            elif role == "tool":
                message["tool_call_id"] = f"call{index - 1:05}"
            messages.append(message)
        try:
            prompt = self._render(messages)
        except RequestError:
            return False
        places = [prompt.find(message["content"]) for message in messages if message["content"]]
        return min(places) >= 0 and places == sorted(places)

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        self._check_roles(messages)
        adapted: list[Message] = []
        for _, run in itertools.groupby(self._with_known_roles(messages), self._merge_key):
            message = _merge(list(run))
            before = adapted[-1] if adapted else {"role": "system"}
            if message["role"] == "assistant" and before["role"] == "system" and not self._assistant_first:
                if all(earlier["role"] == "system" for earlier in adapted):
                    adapted.append({"role": "user", "content": ""})
            elif message["role"] == "user" and self._needs_reply_after(before):
                adapted.append({"role": "assistant", "content": _FILLER})
            if "tool_calls" in message and message["content"] and self._splits_text_from_calls:
                adapted.append({"role": "assistant", "content": message["content"]})
                message = message | {"content": ""}
            adapted.append(message)
        return adapted

    @functools.cached_property
    def _splits_text_from_calls(self) -> bool:
        return not self._text_with_call and self._takes("user assistant call tool assistant user")

    def _needs_reply_after(self, message: Message) -> bool:
        in_tool_round = message["role"] == "tool" or "tool_calls" in message
        return in_tool_round and self._results and not self._user_after_result

    def _check_roles(self, messages: Sequence[Message]) -> None:
        others = sorted({message["role"] for message in messages} - _USUAL_ROLES)
        for index, role in enumerate(others):
            if index >= _MOST_OTHER_ROLES or (self._is_chat and not self._shows("user", role)):
                raise RequestError(
                    f"The chat template has no place for the role {role[:64]!r}. Use system, user, assistant or tool.",
                    "messages",
                )

    def _with_known_roles(self, messages: Sequence[Message]) -> Iterator[Message]:
        """The messages, with those that the template has no place for given as the user's."""
        before = None  # the last role other than the system's
        for message in messages:
            role = message["role"]
            if role == "developer" and not self._developer:
                role = "system"
            if role == "system":
                late_is_fine = self._late_system and (before != "tool" or self._system_after_result)
                if not self._system or (before and not late_is_fine):
                    role = "user"
            elif role != "developer":
                before = role
            if role == "tool" and not self._results:
                yield {"role": "user", "content": f"Tool result:\n{message['content']}"}
            else:
                yield message | {"role": role}

    def _merge_key(self, message: Message) -> object:
        """Equal for neighbours that must become one message."""
        repeats = {"system": self._many_systems, "user": self._many_users, "assistant": self._many_assistants}
        return object() if repeats.get(message["role"], True) else message["role"]


def _merge(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    merged = run[0] | {"content": "\n\n".join(message["content"] for message in run if message["content"])}
    if reasoning := "\n\n".join(message["reasoning"] for message in run if message.get("reasoning")):
        merged |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
