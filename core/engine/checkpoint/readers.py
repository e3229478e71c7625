"""Where weights come from: safetensors files, or a random generator."""

import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import EngineError
from engine.layers.base import Reader, Stored

_FLOATS = ("BF16", "F16", "F32", "F64")
_NAMES_SHOWN = 5


class FileReader(Reader):
    """Opens only the headers. `fill` then copies one tensor at a time from the mapped file."""

    def __init__(self, files: Sequence[Path], device: torch.device, positions: int) -> None:
        super().__init__(device, positions)
        self._slices: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise EngineError(f"{path} is damaged or cut short ({error}). Download it again.") from None
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name in self._slices:
                    raise EngineError(f"{name} is in {path.name} and in another file. Remove the stray file.")
                self._slices[name] = file.get_slice(name)

    def check(self, wanted: Sequence[Stored], skipped: Sequence[str]) -> None:
        """Fails, before any weight is read, unless the files hold just what the model wants."""
        problems: dict[str, list[str]] = {"Missing": [], "Unknown": [], "Wrong shape": [], "Not floats": []}
        for part in wanted:
            if (found := self._slices.get(part.name)) is None:
                problems["Missing"] += [] if part.optional else [part.name]
            elif tuple(found.get_shape()) != part.shape:
                problems["Wrong shape"].append(f"{part.name} is {found.get_shape()}, not {list(part.shape)}")
            elif found.get_dtype() not in _FLOATS:
                problems["Not floats"].append(f"{part.name} is {found.get_dtype()}")
        for name in sorted(self._slices.keys() - {part.name for part in wanted}):
            if not any(fnmatchcase(name, pattern) for pattern in skipped):
                problems["Unknown"].append(name)
        if lines := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
            advice = "Check that the download is whole, and that config.json belongs to these weights."
            raise EngineError("\n".join(["The checkpoint's tensors do not match config.json.", *lines, advice]))

    def holds(self, name: str) -> bool:
        return name in self._slices

    def fill(self, part: Stored, out: Tensor) -> None:
        values = self._slices[part.name][part.index]
        out.copy_(values if values.dtype == out.dtype else values.to(out.device))
        if out.dtype == torch.float16 and values.dtype != out.dtype and out.isinf().any():
            raise EngineError(f"{part.name} holds values too large for float16. Use --dtype bfloat16.")


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


class DummyReader(Reader):
    """Weights of a usual scale that depend only on their names, so that runs can be compared."""

    def holds(self, name: str) -> bool:
        return False

    def fill(self, part: Stored, out: Tensor) -> None:
        if not out.is_meta:
            generator = torch.Generator(out.device).manual_seed(zlib.crc32(part.name.encode()))
            is_norm = len(part.shape) == 1 and part.name.endswith(".weight")
            out.uniform_(is_norm - 0.03, is_norm + 0.03, generator=generator)
