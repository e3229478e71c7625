"""The stored table of tuned settings: one JSON file for each arch and number of compute units."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from engine.platform.registry import Registry
from engine.spec.kernel import Spec
from engine.spec.target import Target
from engine.spec.wire import encode_spec
from engine.utils.errors import EngineError
from engine.utils.folders import cache_folder

VERSION = 1


class Entry(msgspec.Struct, frozen=True):
    """One kernel's tuned settings for one spec."""

    kernel: str
    """Its label in the plan."""
    spec: dict[str, Any]
    """As plain data, so that the entry outlives the absence of its operation's plugin."""
    choices: dict[str, str]


class _Versioned(msgspec.Struct):
    version: int


class Table(_Versioned):
    """The file's contents."""

    arch: str
    compute_units: int
    entries: list[Entry] = []


class Tuned:
    """A card's table, indexed by kernel and spec."""

    def __init__(self, table: Table, registry: Registry, problem: str | None = None) -> None:
        self.table = table
        self.problem = problem
        """Why the stored table is not in use."""
        self._entries = {(entry.kernel, registry.decode_spec(entry.spec)): entry for entry in table.entries}
        self._registry = registry
        self._similar = {(label, self._key(spec)): entry for (label, spec), entry in self._entries.items() if spec}

    @classmethod
    def read(cls, target: Target, registry: Registry) -> "Tuned":
        """Raises EngineError if the stored table is unusable."""
        try:
            return cls(read(target), registry)
        except msgspec.ValidationError as error:
            raise _unreadable(path_for(target), error) from None

    @classmethod
    def load(cls, target: Target, registry: Registry) -> "Tuned":
        """An unusable table counts as empty."""
        try:
            return cls.read(target, registry)
        except EngineError as error:
            return cls(Table(VERSION, target.arch, target.compute_units), registry, str(error))

    def choices(self, label: str, spec: Spec) -> dict[str, str]:
        entry = self._entries.get((label, spec)) or self._similar.get((label, self._key(spec)))
        return entry.choices if entry else {}

    def _key(self, spec: Spec) -> Spec:
        return self._registry.op_for(spec).tuning_key(spec)

    def put(self, label: str, spec: Spec, choices: dict[str, str]) -> None:
        if old := self._entries.pop((label, spec), None):
            self.table.entries.remove(old)
        if choices:
            entry = self._entries[label, spec] = Entry(label, encode_spec(spec), choices)
            self.table.entries.append(entry)


def _unreadable(path: Path, error: Exception) -> EngineError:
    return EngineError(f"{path} cannot be read ({error}). Delete it, and run `engine tune` again.")


def path_for(target: Target) -> Path:
    return cache_folder() / "tuned" / f"{target.arch}-{target.compute_units}.json"


def read(target: Target) -> Table:
    """The stored table, or an empty one if the card was never tuned."""
    path = path_for(target)
    try:
        content = json.loads(path.read_bytes())
        if (version := msgspec.convert(content, _Versioned).version) != VERSION:
            raise EngineError(f"{path} has format {version}, and this engine reads {VERSION}. Upgrade the engine.")
        table = msgspec.convert(content, Table)
    except (FileNotFoundError, NotADirectoryError):
        return Table(VERSION, target.arch, target.compute_units)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise _unreadable(path, error) from None
    if (table.arch, table.compute_units) != (target.arch, target.compute_units):
        raise EngineError(f"{path} was made on {table.arch} with {table.compute_units} compute units. Delete it.")
    return table


def write(target: Target, table: Table) -> None:
    path = path_for(target)
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(table)) + b"\n")
        draft.replace(path)
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder.") from None
