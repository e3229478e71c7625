"""What stands between a launch and Triton's compiler: workarounds for its faults, and compiling without a card."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.plugin import Build, Target
from engine_kernels.chip import lanes

_MATRIX_INSTRUCTION = re.compile(r"^\s*(v_(?:mfma|wmma|dot)\w+?(?=_e32|_e64|_dpp|\s)|w?g?mma\.\w+)", re.MULTILINE)
_MFMA_LAYOUT = re.compile(r"^(#\w+) = #ttg\.amd_mfma<.*instrShape = \[(\d+)", re.MULTILINE)
_LEFT_OPERAND = re.compile(
    r"tt\.dot .*? : tensor<[\dx]*?(\d+)x[a-z]\w*, #ttg\.dot_op<.*?parent = (#\w+), kWidth = (\d+)"
)
_MFMA_LANES = 64


def prepare_constants(kernel: Any, arguments: tuple[object, ...], constants: dict[str, Any]) -> dict[str, Any]:
    """A launch's constants and options, in the form that Triton compiles correctly."""
    for function in (kernel, *constants.values()):
        if isinstance(function, type(kernel)) and function.hash is None:
            _hash_helpers_first(function)
    constants = {
        name: _with_constexpr_fields(value) if hasattr(value, "__dataclass_fields__") else value
        for name, value in constants.items()
    }
    if constants.get("kpack", 1) > 1 and _pads_a_dot(kernel.warmup(*arguments, grid=(1,), **constants)):
        constants["kpack"] = 1
    return constants


@functools.cache
def _pads_a_dot(compiled: Any) -> bool:
    """Whether a dot's K is less than its waves load at once, which `kpack` multiplies.

    Before Triton 3.8, such a dot repeats its operands and then halves its result, accumulator included.
    """
    ir = compiled.asm["ttgir"]
    lane_groups = {layout: _MFMA_LANES // int(rows) for layout, rows in _MFMA_LAYOUT.findall(ir)}
    return any(int(k) < int(k_width) * lane_groups.get(layout, 0) for k, layout, k_width in _LEFT_OPERAND.findall(ir))


@functools.cache
def _with_constexpr_fields(record: Any) -> Any:
    """Triton takes a constant's attributes as they are, and accepts plain numbers only in some places.

    It keys its cache on a constant's repr, so that must change with the source of any function in it.
    """
    import triton
    import triton.language as tl

    values = {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}
    values = {
        name: _with_constexpr_fields(each) if hasattr(each, "__dataclass_fields__") else each
        for name, each in values.items()
    }
    keys = {
        name: _hash_helpers_first(each) if isinstance(each, triton.JITFunction) else each
        for name, each in values.items()
    }
    label = f"{type(record).__name__}_{hashlib.sha256(repr(keys).encode()).hexdigest()[:32]}"
    namespace = {"__repr__": lambda _: label}
    kind = dataclasses.make_dataclass(label, list(values), namespace=namespace, frozen=True, eq=False, repr=False)
    return kind(*map(tl.constexpr, values.values()))


def _hash_helpers_first(function: Any, callers: tuple[Any, ...] = ()) -> str:
    """Computes a kernel's cache key after those of the functions that it calls.

    Before Triton 3.8, a key holds the constants of only those functions that were hashed earlier. So it would depend on
    the order of launches, and one process would miss what another had compiled.
    """
    source = function.fn
    for helper in map(source.__globals__.get, source.__code__.co_names):
        if isinstance(helper, type(function)) and helper.hash is None and helper.fn not in (source, *callers):
            _hash_helpers_first(helper, (source, *callers))
    return str(function.cache_key)


@dataclass
class OfflineDriver:
    """Stands in for Triton's GPU driver, so that launches only compile for a card that need not be here."""

    target: Target
    builds: list[Build] = field(default_factory=list)
    launches: int = 0
    claim: Callable[[str], bool] = lambda _: True
    _hashes: set[str] = field(default_factory=set)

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

    def compile(self, kernel: Any, arguments: tuple[object, ...], constants: dict[str, Any]) -> None:
        self.launches += 1
        # Triton tells more launches apart than this name does. The process that claims the name builds them all.
        if not self.claim(repr((kernel.__name__, [getattr(each, "dtype", None) for each in arguments], constants))):
            return
        constants = prepare_constants(kernel, arguments, constants)
        compiled = kernel.warmup(*arguments, grid=(1,), **constants)
        if compiled.hash not in self._hashes:
            self._hashes.add(compiled.hash)
            self.builds.append(_describe(compiled, constants))


def _describe(compiled: Any, constants: dict[str, Any]) -> Build:
    assembly = compiled.asm.get("amdgcn") or compiled.asm["ptx"]

    def figure(name: str) -> int:
        found = re.search(rf"\.{name}:\s*(\d+)", assembly)
        return int(found[1]) if found else 0  # PTX comes before register allocation

    return Build(
        name=compiled.name,
        lds_bytes=compiled.metadata.shared,
        scratch_bytes=figure("private_segment_fixed_size"),
        registers=figure("vgpr_count"),
        assembly=assembly,
        matrix_instructions=tuple(sorted(set(_MATRIX_INSTRUCTION.findall(assembly)))),
        tile=tuple((name, value) for name, value in constants.items() if type(value) is int),
    )
