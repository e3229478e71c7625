"""A trial of one kernel, its outcome, and the folder in which outcomes are remembered."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace

from engine.spec.kernel import Kernel, Phase
from engine.spec.target import Build, Target
from engine.utils.folders import cache_folder


class Trial(msgspec.Struct, frozen=True):
    """One task with one kernel, for a child process."""

    target: Target
    device: str
    spec: Any
    """A `Spec`. It arrives as plain data, for `Registry.decode_spec`."""
    label: str
    tokens: int
    task: Literal["compare", "compile", "time"] = "compare"
    choices: tuple[tuple[str, str], ...] = ()
    """For the kernel's tunable settings."""
    phases: tuple[Phase, ...] | None = None
    """The kinds of row to compare on. None: all that the kernel takes at this number of tokens."""
    context: int = 0
    """The model's longest context, for `Op.compare_at_scale`. 0 leaves that out."""


class Verdict(msgspec.Struct, frozen=True):
    """The outcome of a trial."""

    failure: str | None = None
    lasting: bool = True
    """False if the cause may pass, as a lack of memory does. Such a verdict is not remembered."""
    harmless: bool = False
    """The failure came before any launch, so the process can go on."""
    untried: bool = False
    """The failure is the toolchain's, and says nothing about the kernel."""
    crowded: bool = False
    """The failure was for lack of memory, which other trials may have held."""
    seconds: float = 0
    builds: list[Build] = []


def folder() -> Path:
    return cache_folder() / "self-test"


def path_for(trial: Trial, plugin: str, kernel: Kernel[Any], toolchain_version: str) -> Path:
    """The file for a trial's verdict. Its name is a hash of everything that could change the outcome."""
    anywhere = replace(trial, target=kind_of(trial.target), device=torch.device(trial.device).type)
    return folder() / digest([anywhere, *facts_of(plugin, kernel), toolchain_version])


def digest(facts: list[Any]) -> str:
    """A hash of these facts and of PyTorch's version."""
    encoded = msgspec.json.encode([*facts, str(torch.__version__)], enc_hook=str)
    return hashlib.sha256(encoded).hexdigest()


def kind_of(target: Target) -> Target:
    """What identical cards have in common. The memory that they report can differ a little."""
    return replace(target, memory_bytes=0)


def facts_of(plugin: str, kernel: Kernel[Any]) -> list[str]:
    """A kernel's settings, and hashes of its source."""
    kinds = [*type(kernel).__mro__, type(getattr(kernel, "layout", kernel))]
    packages = sorted({kind.__module__.partition(".")[0] for kind in kinds} | _modules_of(plugin))
    return [kernel.describe(), *map(_fingerprint, packages)]


@functools.cache
def _modules_of(plugin: str) -> set[str]:
    """The top-level modules that were installed with a plugin. Its Triton code may be in any of them."""
    modules = set()
    for entry in metadata.entry_points(group="engine", name=plugin):
        modules.add(entry.module.partition(".")[0])
        if entry.dist:
            modules.update((entry.dist.read_text("top_level.txt") or "").split())
            modules.update(path.parts[0].removesuffix(".py") for path in entry.dist.files or () if path.suffix == ".py")
    return {name for name in modules if name.isidentifier()}


@functools.cache
def _fingerprint(package: str) -> str:
    """A hash of a module's or package's source."""
    try:
        found = importlib.util.find_spec(package)
    except ValueError:  # a script's __main__
        found = None
    file = found.origin if found and found.has_location else None
    if file is None:
        return ""
    files = sorted(Path(file).parent.rglob("*.py")) if file.endswith("__init__.py") else [Path(file)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@contextlib.contextmanager
def claim(path: Path, *, wait: bool) -> Iterator[bool]:
    """Keeps other processes from working on a verdict meanwhile. Without `wait`, gives False if one already is."""
    with contextlib.ExitStack() as stack:
        taken = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            taken = True
        except OSError:
            pass  # the folder is read-only or has no locks, so each process works for itself
        yield not taken


def recall(path: Path) -> Verdict | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Verdict)
    except (OSError, msgspec.DecodeError):  # an empty or half-written file only costs another trial
        return None


def remember(path: Path, verdict: Verdict) -> None:
    if verdict.lasting:
        with contextlib.suppress(OSError):  # a read-only home must not stop the server
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(verdict))
