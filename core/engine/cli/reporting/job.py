"""What `engine report` and its child processes tell each other."""

from typing import Any

import msgspec

from engine.worker.distributed.store import StoreAddress

Row = dict[str, Any]
"""One result, as it goes into the file. A failed one has an `error`."""


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """One part of the report, for one rank."""

    part: str
    plugin: str | None
    on_cpu: bool
    quick: bool
    rank: int = 0
    ranks: int = 1
    store: StoreAddress | None = None


class Result(msgspec.Struct, frozen=True, tag=True):
    """A row. Each is sent as it is made, so that a crash loses none."""

    row: Row


class Finished(msgspec.Struct, frozen=True, tag=True):
    """A child has sent all its rows, or cannot go on."""

    error: str | None = None
