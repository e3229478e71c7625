"""GPU memory that other processes can write to, through the HIP or CUDA runtime that PyTorch has loaded."""

import ctypes
import re
from pathlib import Path

import torch

_GRANULE = 2 * 2**20  # HIP fails to export some smaller sizes
_UNCACHED = 3  # hipDeviceMallocUncached: in ordinary memory, a poll can go on seeing a stale line
_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


class IpcMemory:
    """An allocation with all bits set, its 64-byte `handle`, and the other processes' that were opened beside it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._prefix = "hip" if torch.version.hip else "cuda"
        # ROCm may install two copies, and only PyTorch's knows its devices.
        pattern = r"/\S*/libamdhip64\S*" if torch.version.hip else r"/\S*/libcudart\S*"
        loaded = re.search(pattern, Path("/proc/self/maps").read_text())
        if not loaded:
            raise OSError(f"PyTorch has loaded no {self._prefix} runtime library")
        self._runtime = ctypes.CDLL(loaded[0])
        self._opened: list[ctypes.c_void_p] = []
        self._own = ctypes.c_void_p()
        size = ctypes.c_size_t(-(-nbytes // _GRANULE) * _GRANULE)
        if torch.version.hip:
            self._call("ExtMallocWithFlags", ctypes.byref(self._own), size, ctypes.c_uint(_UNCACHED))
        else:
            self._call("Malloc", ctypes.byref(self._own), size)
        self._call("Memset", self._own, ctypes.c_int(0xFF), size)
        torch.cuda.synchronize(device)
        handle = _Handle()
        self._call("IpcGetMemHandle", ctypes.byref(handle), self._own)
        self.handle = bytes(handle)
        self.address = self._own.value or 0

    def open(self, handle: bytes) -> int:
        """The address, in this process, of another's allocation."""
        pointer = ctypes.c_void_p()
        flags = ctypes.c_uint(_ENABLE_PEER_ACCESS)
        self._call("IpcOpenMemHandle", ctypes.byref(pointer), _Handle.from_buffer_copy(handle), flags)
        self._opened.append(pointer)
        return pointer.value or 0

    def close_peers(self) -> None:
        while self._opened:
            self._call("IpcCloseMemHandle", self._opened.pop())

    def free(self) -> None:
        """Only once every other process has closed it."""
        self._call("Free", self._own)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._runtime, self._prefix + name)(*arguments):
            getattr(self._runtime, f"{self._prefix}GetLastError")()  # or PyTorch's next call would raise it
            raise OSError(f"{self._prefix}{name} returned error {code}")
