"""The one place where kernels are launched, or only compiled."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.plugin import Build, Target
from engine_kernels.chip import lanes

_MATRIX_INSTRUCTION = re.compile(r"^\s*(v_(?:mfma|wmma|dot)\w+?(?=_e32|_e64|_dpp|\s)|w?g?mma\.\w+)", re.MULTILINE)


@dataclass
class _Recording:
    target: Target
    builds: list[Build] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    claim: Callable[[str], bool] = lambda _: True

    # Triton asks its driver these three things before it compiles.
    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        arch = self.target.arch
        if arch.startswith("sm_"):
            return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
        return GPUTarget("hip", arch, lanes(self.target))

    def get_current_device(self) -> str:
        return self.target.arch  # Triton keeps a cache for each device

    def get_current_stream(self, device: object) -> int:
        return 0

    def add(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], constants: dict[str, Any]) -> None:
        # Triton tells more launches apart than this name does. Whoever has the name builds them all.
        if not self.claim(repr((kernel.__name__, [getattr(each, "dtype", None) for each in arguments], constants))):
            return
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        if compiled.hash in self.seen:
            return
        self.seen.add(compiled.hash)
        assembly = compiled.asm.get("amdgcn") or compiled.asm["ptx"]

        def figure(name: str) -> int:
            found = re.search(rf"\.{name}:\s*(\d+)", assembly)
            return int(found[1]) if found else 0  # PTX comes before register allocation

        self.builds.append(
            Build(
                name=compiled.name,
                lds_bytes=compiled.metadata.shared,
                scratch_bytes=figure("private_segment_fixed_size"),
                registers=figure("vgpr_count"),
                assembly=assembly,
                matrix_instructions=tuple(sorted(set(_MATRIX_INSTRUCTION.findall(assembly)))),
                tile=tuple((name, value) for name, value in constants.items() if type(value) is int),
            )
        )


_recording: _Recording | None = None


def compile_only(target: Target) -> list[Build]:
    global _recording
    import triton

    _recording = _Recording(target)
    triton.runtime.driver.set_active(_recording)
    return _recording.builds


def share_work(claim: Callable[[str], bool]) -> None:
    if _recording:
        _recording.claim = claim


@functools.cache
def _for_compiler(record: Any) -> Any:
    """Triton takes a constant's attributes as they are, and accepts plain numbers only in some places."""
    import triton.language as tl

    names = [each.name for each in dataclasses.fields(record)]
    kind = dataclasses.make_dataclass(type(record).__name__, names, frozen=True, eq=False)
    return kind(*(tl.constexpr(getattr(record, name)) for name in names))


def _hash_helpers_first(function: Any, callers: tuple[Any, ...] = ()) -> str:
    """Before Triton 3.8, a cache key holds the constants of only those helpers that were hashed earlier.

    So it would depend on the order of launches, and one process would miss what another had compiled.
    """
    source = function.fn
    for helper in map(source.__globals__.get, source.__code__.co_names):
        if isinstance(helper, type(function)) and helper.hash is None and helper.fn not in (source, *callers):
            _hash_helpers_first(helper, (source, *callers))
    return str(function.cache_key)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Use it in place of `kernel[grid](...)`, so that the kernel can be compiled without its card.

    A constant may be a frozen dataclass, whose fields the kernel then reads as constants. None may be named `value`
    or `type`, which are Triton's own.
    """
    if hasattr(kernel, "device_caches"):  # not the interpreter's
        if kernel.hash is None:
            _hash_helpers_first(kernel)
        for name, constant in constants.items():
            if hasattr(constant, "__dataclass_fields__"):
                constants[name] = _for_compiler(constant)
    else:
        from engine_kernels import emulation

        emulation.install()
    if _recording:
        _recording.add(kernel, grid, arguments, constants)
    else:
        kernel[grid](*arguments, **constants)
