"""Reads a file that the user named, with errors that say what to do."""

import json
from pathlib import Path

from engine.utils.errors import EngineError

_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, length: int = -1) -> bytes:
    """The file, or its first `length` bytes. Fails if it cannot be read or is only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            data = file.read(length)
    except OSError as error:
        raise EngineError(f"{path} cannot be read: {error.strerror}. Check its name and permissions.") from None
    if data.startswith(_LFS_POINTER):
        raise EngineError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return data


def check_readable(path: Path) -> None:
    read_bytes(path, len(_LFS_POINTER))


def read_text(path: Path) -> str:
    """The text of a template or a tokenizer file, in any encoding that `json.loads` takes."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def not_utf8(path: Path, error: UnicodeDecodeError) -> EngineError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return EngineError(f"{path} is not UTF-8, from line {line} on. Save it as UTF-8.")
