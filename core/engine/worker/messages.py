"""What the front and the worker say to each other."""

import msgspec

from engine.options import Options
from engine.scheduling.request import Request, Update


class Start(msgspec.Struct, tag=True):
    options: Options


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Capturing(msgspec.Struct, tag=True):
    """If the worker dies between this and `Ready`, it is worth starting again without graphs."""


class Ready(msgspec.Struct, tag=True):
    max_length: int
    vocab_size: int


class Failed(msgspec.Struct, tag=True):
    message: str


class Updates(msgspec.Struct, tag=True):
    updates: list[Update]


ToWorker = Start | Submit | Abort
FromWorker = Capturing | Ready | Failed | Updates
