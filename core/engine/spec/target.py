"""Cards and families as plain data, so that the plan for any machine can be made on any other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import msgspec
import torch


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """One GPU: detected, or named from a plugin's list of cards."""

    name: str
    arch: str
    """Such as gfx942, sm_90 or cpu."""
    compute_units: int
    memory_bytes: int
    lds_bytes: int
    """The most shared memory (LDS) that one program may use."""
    bandwidth: int = 0
    """The peak memory bandwidth, in bytes a second. 0: unknown."""
    shares_host_memory: bool = False
    """For a listed card: whether `memory_bytes` is also all that its host has, as on MI300A."""


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The GPUs that a plugin serves. One family is picked; the others are never asked for kernels."""

    archs: tuple[str, ...]
    cards: tuple[Target, ...]
    dtypes: tuple[torch.dtype, ...]
    """The dtypes that the chip is fast at, the default first."""
    fp8: torch.dtype = torch.float8_e4m3fn
    """The chip's own flavour of FP8, which an FP8 cache uses."""
    priority: int = 100
    """Decides between families that serve the same arch."""


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """One compiled kernel."""

    name: str
    lds_bytes: int
    scratch_bytes: int
    registers: int
    assembly: str
    matrix_instructions: tuple[str, ...] = ()
    tile: tuple[tuple[str, int], ...] = ()
    """Its constants that are plain numbers, by name."""


def too_large(builds: Sequence[Build], card: Target) -> str | None:
    """Why a build exceeds the card's LDS. The compiler lets that pass, and only the launch would fail."""
    for build in builds:
        if build.lds_bytes > card.lds_bytes:
            return f"{build.name} needs {build.lds_bytes} bytes of LDS, and the chip has {card.lds_bytes}"
    return None


class Toolchain(ABC):
    """The compiler behind a family's kernels. A process launches, interprets or only compiles."""

    @property
    @abstractmethod
    def interpreted(self) -> bool:
        """Whether kernels run on the CPU, with no card."""

    @property
    @abstractmethod
    def version(self) -> str:
        """Changes whenever the compiled code could."""

    @abstractmethod
    def problem(self, target: Target) -> str | None:
        """Why kernels cannot run here, with the fix."""

    @abstractmethod
    def compile_only(self, target: Target) -> list[Build]:
        """From now on, launches only compile for `target`. The list grows with each new kernel."""

    @property
    def launches(self) -> int:
        """How many launches there have been since `compile_only`, built or not. 0 if it does not count them."""
        return 0

    def share_work(self, claim: Callable[[str], bool]) -> None:  # noqa: B027 (without it, each process builds all)
        """After `compile_only`: other processes make the same launches, so build only those that `claim` grants.

        Its argument names a kernel, alike in every process.
        """

    def prepare(self) -> str | None:
        """Readies this process, and those that it starts, to compile. Returns what the operator should know."""
        return None
