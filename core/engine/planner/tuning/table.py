"""The stored table of tuned settings: one JSON file for each arch and number of compute units."""

import os
from pathlib import Path

import msgspec

from engine.spec.kernel import Spec
from engine.spec.specs import AnySpec, decode_dtype
from engine.spec.target import Target
from engine.utils.errors import EngineError
from engine.utils.folders import cache_folder

VERSION = 1


class Entry(msgspec.Struct, frozen=True):
    kernel: str
    """Its label in the plan."""
    spec: AnySpec
    choices: dict[str, str]


class _Versioned(msgspec.Struct):
    version: int


class Table(_Versioned):
    arch: str
    compute_units: int
    entries: list[Entry] = []

    def choices(self, label: str, spec: Spec) -> dict[str, str]:
        return next((each.choices for each in self.entries if (each.kernel, each.spec) == (label, spec)), {})

    def put(self, entry: Entry) -> None:
        self.entries = [each for each in self.entries if (each.kernel, each.spec) != (entry.kernel, entry.spec)]
        self.entries += [entry] if entry.choices else []


def path_for(target: Target) -> Path:
    return cache_folder() / "tuned" / f"{target.arch}-{target.compute_units}.json"


def read(target: Target) -> Table:
    """An empty one if the card was never tuned."""
    path = path_for(target)
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        if (version := msgspec.json.decode(content, type=_Versioned).version) != VERSION:
            raise EngineError(f"{path} has format {version}, and this engine reads {VERSION}. Upgrade the engine.")
        table = msgspec.json.decode(content, type=Table, dec_hook=decode_dtype)
    except (FileNotFoundError, NotADirectoryError):
        return Table(VERSION, target.arch, target.compute_units)
    except (OSError, msgspec.DecodeError) as error:
        raise EngineError(f"{path} cannot be read ({error}). Delete it, and run `engine tune` again.") from None
    if (table.arch, table.compute_units) != (target.arch, target.compute_units):
        raise EngineError(f"{path} was made on {table.arch} with {table.compute_units} compute units. Delete it.")
    return table


def write(target: Target, table: Table) -> None:
    path = path_for(target)
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(table, enc_hook=str)) + b"\n")
        draft.replace(path)
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder.") from None
