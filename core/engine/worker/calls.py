"""Calls: messages that every rank runs between steps. They are plain data, and `call_handlers` runs them."""

from typing import ClassVar

import msgspec


class Call(msgspec.Struct, tag=True, kw_only=True, frozen=True):
    """The base of the calls. A replica runs them in order, with no step in flight, and answers each with `Done`."""

    waits_for_requests: ClassVar[bool] = False
    """Whether the requests that came before it finish first. Later ones then wait for it."""
    id: int = 0


class ResetPrefixCache(Call, frozen=True):
    """Forgets every cached prefix and picture. Running requests keep their blocks."""


class LoadAdapter(Call, frozen=True, kw_only=True):
    """Puts a LoRA adapter in host memory. The frontend has checked it, so it is never refused."""

    key: bytes
    data: bytes
    """As `AdapterWeights.data`."""


class UnloadAdapters(Call, frozen=True, kw_only=True):
    """Frees adapters that no unfinished request has."""

    keys: list[bytes]


class Sleep(Call, frozen=True):
    """Frees the device's memory. Level 1 keeps the weights in host memory, and level 2 discards them."""

    waits_for_requests: ClassVar[bool] = True
    level: int


class WakeUp(Call, frozen=True):
    """Brings back "weights", "kv_cache" or both. Requests wait until both are back."""

    parts: list[str]


class ReloadWeights(Call, frozen=True):
    """Loads the weights in a folder, or with None the present checkpoint's again."""

    waits_for_requests: ClassVar[bool] = True
    folder: str | None


class Done(msgspec.Struct, tag=True):
    """A replica's answer to a call."""

    id: int
    error: str | None = None
    """Why it was refused, in which case no rank has changed anything."""


AnyCall = ResetPrefixCache | Sleep | WakeUp | ReloadWeights | LoadAdapter | UnloadAdapters
