"""A standard error that drops text rather than block or fail, for processes that must keep serving."""

import contextlib
import io
import logging
import os
import select
import sys
from typing import Any

from engine.utils.console import log

_WAIT_MILLISECONDS = 200  # for a reader that is only slow


class _LossyFile(io.RawIOBase):
    def __init__(self) -> None:
        self._stalled = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return os.isatty(2)

    def write(self, data: Any) -> int:
        rest = bytes(data)
        size = len(rest)
        poller = select.poll()
        poller.register(2, select.POLLOUT)
        with contextlib.suppress(OSError):  # a full disk, or a closed pipe
            while rest:
                self._stalled = not poller.poll(0 if self._stalled else _WAIT_MILLISECONDS)
                if self._stalled:
                    break
                rest = rest[os.write(2, rest[: select.PIPE_BUF]) :]  # a pipe that is writable takes this much at once
        return size


def never_block_on_stderr() -> None:
    """Replaces `sys.stderr`, for the log too."""
    encoding = getattr(sys.stderr, "encoding", None)
    sys.stderr = io.TextIOWrapper(_LossyFile(), encoding, "backslashreplace", write_through=True)
    for handler in log.handlers:
        if type(handler) is logging.StreamHandler:
            handler.stream = sys.stderr
