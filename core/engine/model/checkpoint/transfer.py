"""Moves bytes from files to a device: threads read them into reused pinned buffers, and the caller uploads those.

Files are read and never mapped. HIP pins a mapped source for a copy, which stalls the GPU's queues and keeps the pages
in memory. Reads go through the page cache, so the ranks of a host share each read from storage.
"""

import functools
import os
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import Tensor

from engine.utils.cpus import usable_cpus
from engine.utils.errors import EngineError

_BUFFERS = 32
_BUFFER_BYTES = 4 << 20
_SMALLEST_CHUNK = 1 << 20  # for less, a thread costs more than it saves
_FEWEST_THREADS, _MOST_THREADS = 4, 16  # cold storage needs several reads in flight, even with few CPUs


class File:
    """A file that several threads can read at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise EngineError(f"{self._path} cannot be read: {error.strerror}. Check its storage.") from None
            if not count:
                raise EngineError(f"{self._path} was cut short while it loaded. Download it again.")
            buffer, offset = buffer[count:], offset + count


class Transfer:
    """The threads and the staging buffers for one device. Only the calling thread touches the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._threads = min(max(usable_cpus(), _FEWEST_THREADS), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "read")

    @functools.cached_property
    def _buffers(self) -> list[tuple[Tensor, memoryview]]:
        whole = torch.empty(_BUFFERS, _BUFFER_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        return [(buffer, buffer.numpy().data) for buffer in whole]

    def copy(self, starts: Sequence[tuple[File, int]], rows: int, row_bytes: int, kept: range, out: Tensor) -> None:
        """Reads so many rows from each start, and writes the bytes `kept` of each row to `out`, which is flat uint8."""
        if len(kept) == row_bytes:  # chunks may then end anywhere
            rows, row_bytes, kept = rows * row_bytes, 1, range(1)
        length = rows * row_bytes
        total = len(starts) * length
        chunk_bytes = min(max(total // self._threads, _SMALLEST_CHUNK, row_bytes), _BUFFER_BYTES)
        chunk_bytes -= chunk_bytes % row_bytes
        target = out.view(-1, len(kept))

        def fill(buffer: memoryview, chunk: range) -> None:
            position = chunk.start
            while position < chunk.stop:
                file, offset = starts[position // length]
                count = min(length - position % length, chunk.stop - position)
                file.read_into(buffer[position - chunk.start :][:count], offset + position % length)
                position += count

        def upload(buffer: Tensor, chunk: range) -> None:
            # Both copies return only when the buffer has been read, so it is free for the next chunk.
            staged = buffer[: len(chunk)].view(-1, row_bytes)
            if len(kept) < row_bytes:
                staged = staged.to(self._device)[:, kept.start : kept.stop]
            target[chunk.start // row_bytes : chunk.stop // row_bytes].copy_(staged)

        if total <= chunk_bytes:
            buffer, memory = self._buffers[0]
            fill(memory, range(total))
            upload(buffer, range(total))
            return
        pending: deque[tuple[Future[None], Tensor, range]] = deque()

        def upload_oldest() -> None:
            filling, buffer, chunk = pending.popleft()
            filling.result()
            upload(buffer, chunk)

        try:
            for index, start in enumerate(range(0, total, chunk_bytes)):
                if len(pending) == _BUFFERS:
                    upload_oldest()
                buffer, memory = self._buffers[index % _BUFFERS]
                chunk = range(start, min(start + chunk_bytes, total))
                pending.append((self._pool.submit(fill, memory, chunk), buffer, chunk))
            while pending:
                upload_oldest()
        finally:
            wait([filling for filling, _, _ in pending])  # after an error, no thread may still write to a buffer
