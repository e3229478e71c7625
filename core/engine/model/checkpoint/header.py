"""The header of a safetensors file: each tensor's dtype, shape and place."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from engine.utils.errors import EngineError

_T = TypeVar("_T")
LENGTH_BYTES = 8
"""A file begins with the length of its header."""


class Entry(msgspec.Struct, gc=False):
    """One tensor in a header."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)
    """Counted from the end of the header."""


def data_start(beginning: bytes | bytearray) -> int:
    """Where the header ends and the tensors begin, by a file's first bytes."""
    return LENGTH_BYTES + int.from_bytes(beginning[:LENGTH_BYTES], "little")


def parse_header(beginning: bytes | bytearray) -> dict[str, Entry]:
    """The tensors of a file that begins with these bytes."""
    raw = msgspec.json.decode(beginning[LENGTH_BYTES : data_start(beginning)], type=dict[str, msgspec.Raw])
    decode = msgspec.json.Decoder(Entry).decode
    return {name: decode(text) for name, text in raw.items() if name != "__metadata__"}


def read_header(path: Path) -> tuple[dict[str, Entry], int]:
    """A file's tensors, and its `data_start`."""
    try:
        safe_open(path, framework="numpy")  # checks the offsets against the shapes and the file's size
        with path.open("rb") as file:
            beginning = file.read(LENGTH_BYTES)
            beginning += file.read(data_start(beginning) - LENGTH_BYTES)
    except (SafetensorError, OSError) as error:
        raise EngineError(f"{path} is damaged or cut short ({error}). Download it again.") from None
    return parse_header(beginning), len(beginning)


def merge_headers(headers: Iterable[tuple[str, Mapping[str, _T]]]) -> dict[str, _T]:
    """The tensors of several files, each given with its name."""
    merged: dict[str, _T] = {}
    for file, header in headers:
        if twice := merged.keys() & header.keys():
            raise EngineError(f"{min(twice)} is in {file} and in another file. Remove the stray file.")
        merged.update(header)
    return merged
