"""The peer-to-peer all-reduce between processes: on shared memory in the interpreter, or over IPC on one GPU."""

import mmap
import os
import struct
from pathlib import Path

import torch

from engine_kernels.reduce.connect import Connection
from engine_kernels.reduce.kernel import Reduce
from engine_kernels.reduce.peer import Inbox


class SharedMemory:
    """As `IpcMemory`, for a CPU."""

    def __init__(self, nbytes):
        self._mapped, file = [], os.memfd_create("inbox")
        os.write(file, b"\xff" * nbytes)
        self.handle = struct.pack("ii", os.getpid(), file)
        self.address = self.open(self.handle)

    def open(self, handle):
        with Path("/proc/{}/fd/{}".format(*struct.unpack("ii", handle))).open("r+b") as file:
            self._mapped.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))
        return self._mapped[-1].data_ptr()

    def close_peers(self):
        del self._mapped[1:]

    def free(self):
        self._mapped.clear()


class LocalConnection(Connection):
    """Small, and untimed: ranks that take turns on one device are always slower than their backend."""

    def require_peers(self):
        pass

    def inbox(self):
        return Inbox.of(self.spec, programs=2, most_tokens=4)

    def allocate(self, nbytes):
        return super().allocate(nbytes) if self.device.type == "cuda" else SharedMemory(nbytes)

    def fastest(self, calls, tokens):
        if self.device.type == "cuda":
            assert super().fastest(calls, tokens) in calls
        return "one-shot" if tokens <= 2 else "two-shot"


class LocalReduce(Reduce):
    name, priority, connection_type = "local", 500, LocalConnection
