"""Where weights come from: safetensors files, or a random generator."""

import zlib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.model.checkpoint.stored import Reader, Stored
from engine.utils.errors import EngineError

_NAMES_SHOWN = 5


class FileReader(Reader):
    """Reads safetensors files. It opens only their headers, and `fetch` copies one shard from the mapped file."""

    def __init__(self, files: Sequence[Path], device: torch.device, positions: int) -> None:
        super().__init__(device, positions)
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise EngineError(f"{path} is damaged or cut short ({error}). Download it again.") from None
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if self._files.setdefault(name, file) is not file:
                    raise EngineError(f"{name} is in {path.name} and in another file. Remove the stray file.")

    @property
    def names(self) -> Collection[str]:
        return frozenset(self._files)

    def check(self, wanted: Iterable[Stored], skipped: Sequence[str]) -> None:
        """Fails, before any weight is read, unless the files hold just what the model wants."""
        problems: dict[str, list[str]] = {"Missing": [], "Unknown": [], "Wrong shape": [], "Wrong dtype": []}
        parts = {part.name: part for part in wanted}
        for name, part in parts.items():
            if name not in self._files:
                problems["Missing"] += [] if part.optional else [name]
                continue
            found = self._files[name].get_slice(name)
            if found.get_dtype() not in part.kinds:
                problems["Wrong dtype"].append(f"{name} is {found.get_dtype()}, not {' or '.join(part.kinds)}")
            elif tuple(found.get_shape()) not in (part.shape, *part.other_shapes):
                problems["Wrong shape"].append(f"{name} is {found.get_shape()}, not {list(part.shape)}")
        for name in sorted(self._files.keys() - parts.keys()):
            if not any(fnmatchcase(name, pattern) for pattern in skipped):
                problems["Unknown"].append(name)
        if lines := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
            advice = "Check that the download is whole, and that config.json belongs to these weights."
            raise EngineError("\n".join(["The checkpoint's tensors do not match config.json.", *lines, advice]))

    def holds(self, name: str) -> bool:
        return name in self._files

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        whole: Tensor = self._files[part.name].get_tensor(part.name)  # a view of the file: nothing is read yet
        if not part.other_shapes:
            whole = whole if part.expert is None else whole[part.expert]
            whole = whole[tuple(slice(span.start, span.stop) for span in part.ranges)]
        values = whole.to(self.device, copy=True, memory_format=torch.contiguous_format).to(dtype or whole.dtype)
        if dtype == torch.float16 and whole.dtype != dtype and values.isinf().any():
            raise EngineError(f"{part.name} holds values too large for float16. Use --dtype bfloat16.")
        return values


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


class DummyReader(Reader):
    """Makes random weights of a usual scale. They depend only on their names, so that runs can be compared."""

    invents = True

    def holds(self, name: str) -> bool:
        return False

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(part.wanted_shape, dtype=dtype, device=self.device)
        if values.is_meta:
            return values
        is_norm = len(part.shape) == 1 and part.name.endswith(".weight")
        return values.uniform_(is_norm - 0.03, is_norm + 0.03, generator=generator_for(part, self.device))


def generator_for(part: Stored, device: torch.device) -> torch.Generator:
    """A generator that is seeded by a tensor's name."""
    return torch.Generator(device).manual_seed(zlib.crc32(part.name.encode()))
