"""Where weights come from: safetensors files, or a random generator."""

import math
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from engine.model.checkpoint.header import Entry, merge_headers, read_header
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.checkpoint.transfer import File, Transfer
from engine.utils.errors import EngineError

_NAMES_SHOWN = 5
_DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64},
}


class FileReader(Reader):
    """Reads safetensors files. It reads only a shard's own rows, and cuts their columns on the device."""

    def __init__(self, files: Sequence[Path], device: torch.device, positions: int) -> None:
        super().__init__(device, positions)
        headers = []
        self._places: dict[str, tuple[File, int]] = {}
        for path in files:
            header, start = read_header(path)
            headers.append((path.name, header))
            file = File(path)
            self._places |= {name: (file, start + entry.data_offsets[0]) for name, entry in header.items()}
        self.headers = merge_headers(headers)
        self._transfer = Transfer(device)

    @property
    def names(self) -> Collection[str]:
        return frozenset(self.headers)

    def holds(self, name: str) -> bool:
        return name in self.headers

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.headers[name].shape if name in self.headers else None

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        stored = self.fetch_stacked([part])[0]
        values = stored.to(dtype or stored.dtype)
        if dtype == torch.float16 and stored.dtype != dtype and values.isinf().any():
            raise EngineError(f"{part.name} holds values too large for float16. Use --dtype bfloat16.")
        return values

    def fetch_stacked(self, parts: Sequence[Stored]) -> Tensor:
        first, entry = parts[0], self.headers[parts[0].name]
        if entry.dtype not in _DTYPES:
            raise EngineError(f"{first.name} is {entry.dtype}, which does not load. Use another checkpoint.")
        dtype = _DTYPES[entry.dtype]
        whole = bool(first.other_shapes)
        sizes = entry.shape if whole or first.expert is None else entry.shape[1:]
        spans = [range(size) for size in sizes]
        for dimension, span in enumerate(() if whole else first.ranges[:2]):
            spans[dimension] = spans[dimension][span.start : span.stop]
        rows, columns = (*spans, range(1), range(1))[:2]  # a vector is one column, and a scalar one row of it
        row_bytes, column_bytes = (math.prod(sizes[inner:]) * dtype.itemsize for inner in (1, 2))
        starts = []
        for part in parts:
            own = self.headers[part.name]
            if (own.dtype, own.shape, part.rows, part.columns) != (entry.dtype, entry.shape, first.rows, first.columns):
                raise ValueError(f"{part.name} is not stored as {first.name} is")
            file, offset = self._places[part.name]
            above = 0 if whole or part.expert is None else part.expert * sizes[0]
            starts.append((file, offset + (above + rows.start) * row_bytes))
        out = torch.empty((len(parts), *map(len, spans)), dtype=dtype, device=self.device)
        if out.numel():
            kept = range(columns.start * column_bytes, columns.stop * column_bytes)
            self._transfer.copy(starts, len(rows), row_bytes, kept, out.view(-1).view(torch.uint8))
        return out


def check_tensors(headers: Mapping[str, Entry], wanted: Iterable[Stored], skipped: Sequence[str]) -> None:
    """Fails unless the headers list just the tensors that are wanted, apart from those that match `skipped`."""
    problems: dict[str, list[str]] = {"Missing": [], "Unknown": [], "Wrong shape": [], "Wrong dtype": []}
    parts = {part.name: part for part in wanted}
    for name, part in parts.items():
        if (found := headers.get(name)) is None:
            problems["Missing"] += [] if part.optional else [name]
        elif found.dtype not in part.kinds:
            problems["Wrong dtype"].append(f"{name} is {found.dtype}, not {' or '.join(part.kinds)}")
        elif found.shape not in (part.shape, *part.other_shapes):
            problems["Wrong shape"].append(f"{name} is {list(found.shape)}, not {list(part.shape)}")
    for name in sorted(headers.keys() - parts.keys()):
        if not any(fnmatchcase(name, pattern) for pattern in skipped):
            problems["Unknown"].append(name)
    if lines := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
        advice = "Check that the download is whole, and that config.json belongs to these weights."
        raise EngineError("\n".join(["The checkpoint's tensors do not match config.json.", *lines, advice]))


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
