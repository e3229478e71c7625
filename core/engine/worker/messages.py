"""The messages between the frontend and the ranks."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import msgspec
from msgspec.structs import replace

from engine.config.options import Options
from engine.config.parallel import RankInfo
from engine.scheduler.request import Request, Update
from engine.scheduler.stats import Stats
from engine.worker.distributed.store import StoreAddress
from engine.worker.structured.vocabulary import Vocabulary


class Start(msgspec.Struct, tag=True):
    options: Options
    rank_info: RankInfo
    store: StoreAddress | None
    """None if the rank is its replica's only one."""


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]
    """An empty prompt stands for the one before it: a request's choices may be many, and their prompt long."""

    @classmethod
    def pack(cls, requests: list[Request]) -> "Submit":
        rest = (replace(one, prompt=[]) if one.prompt is before.prompt else one for before, one in pairwise(requests))
        return cls([*requests[:1], *rest])

    def unpack(self) -> Iterable[Request]:
        return accumulate(self.requests, lambda before, one: one if one.prompt else replace(one, prompt=before.prompt))


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Heartbeat(msgspec.Struct, tag=True):
    """Sent every second by a thread of each rank, however slow its work."""

    activity: str | None = None
    """Set while the rank does something that has a time limit."""
    overdue: bool = False


class Capturing(msgspec.Struct, tag=True):
    """Graph capture begins. If a rank fails between this and `Ready`, it is worth starting again without graphs."""


class Ready(msgspec.Struct, tag=True):
    max_length: int
    vocab_size: int
    stats: Stats


class Failed(msgspec.Struct, tag=True):
    message: str
    expected: bool = True
    """Otherwise it is a traceback, which may only be the echo of another rank's death."""


class Updates(msgspec.Struct, tag=True):
    updates: list[Update]
    stats: Stats


ToWorker = Start | Submit | Abort | Vocabulary
FromWorker = Heartbeat | Capturing | Ready | Failed | Updates
