"""Text files that people edit, however their editors saved them."""

import json
from pathlib import Path

from engine.utils.errors import EngineError

_LFS_POINTER = b"version https://git-lfs"


def read_start(path: Path, length: int = len(_LFS_POINTER)) -> bytes:
    """Of any file. It fails for one that cannot be read, or that only stands in for the real one."""
    try:
        with path.open("rb") as file:
            data = file.read(length)
    except OSError as error:
        raise EngineError(f"{path} cannot be read: {error.strerror}. Check its name and permissions.") from None
    if data.startswith(_LFS_POINTER):
        raise EngineError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return data


def read_text(path: Path) -> str:
    """From UTF-8, 16 or 32, without a byte order mark, and with plain line ends."""
    data = read_start(path, -1)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise EngineError(f"{path} is not UTF-8, from line {line} on. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
