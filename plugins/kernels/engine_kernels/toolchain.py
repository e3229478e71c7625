"""Triton as the engine's `Toolchain`: whether it can work on this machine, and compiling without a card."""

import functools
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from engine.plugin import Build, Target, Toolchain
from engine_kernels import cache, launcher

_FROM_TORCH = "PyTorch's GPU builds bring the right one: uninstall triton, and install PyTorch again."


@functools.cache
def _triton() -> Any:
    try:
        import triton
    except ImportError:
        return None
    return triton


class TritonToolchain(Toolchain):
    @property
    def interpreted(self) -> bool:
        return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

    @property
    def version(self) -> str:
        return f"{_triton() and _triton().__version__}{' interpreted' if self.interpreted else ''}"

    def problem(self, target: Target) -> str | None:
        offline = 'In a checkout of engine, run: pip install ".[offline]".'
        if _triton() is None:
            on_gpu = (torch.version.hip or torch.version.cuda) and not self.interpreted
            return f"Triton is not installed. {_FROM_TORCH if on_gpu else offline}"
        release = tuple(int(part) for part in _triton().__version__.split(".")[:2])
        if self.interpreted:
            return f"The interpreter of Triton {self.version} is too old. {offline}" if release < (3, 7) else None
        if release < (3, 6):
            return f"Triton {self.version} is older than 3.6. Install PyTorch 2.11 or later, which brings its own."
        if target.arch == "gfx1030" and release >= (3, 9):
            return f"Triton {self.version} does not support gfx1030. Install PyTorch 2.13.0, which brings 3.7."
        return _launcher_problem()

    def compile_only(self, target: Target) -> list[Build]:
        return launcher.compile_only(target)

    def share_work(self, claim: Callable[[str], bool]) -> None:
        launcher.share_work(claim)

    @property
    def launches(self) -> int:
        return launcher.count_launches()

    def prepare(self) -> str | None:
        if self.interpreted:
            return None
        # Before its first launch Triton hashes its own library, for half a second. That can go on beside the planning.
        threading.Thread(target=_triton().runtime.cache.triton_key).start()
        return cache.ensure_writable(Path(_triton().knobs.cache.dir))


def _launcher_problem() -> str | None:
    """Why Triton could not build the small C extension that it needs before its first launch."""
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        missing = f"CC names {named}, which is not there" if named else "there is none"
        return f"Triton needs a C compiler, and {missing}. Install one: sudo apt install gcc."
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"Triton needs Python's headers, and Python.h is missing. Install them: sudo apt install {package}."
    return None
