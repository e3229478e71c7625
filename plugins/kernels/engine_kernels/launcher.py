"""The one place where kernels are launched, interpreted, or only compiled.

Triton binds a kernel's arguments anew at every launch, which takes the host longer than most kernels run. So a launch
goes through Triton only the first time. Later ones with the same specialization call the compiled kernel directly.
"""

from collections.abc import Callable
from typing import Any

from engine.plugin import Build, Target
from engine_kernels import binding, compiler

_bound: dict[tuple[Any, ...], list[binding.Bound]] = {}
"""For a kernel and its keywords, the specializations that have been launched."""
_offline: compiler.OfflineDriver | None = None


def compile_only(target: Target) -> list[Build]:
    """From now on, launches only compile for `target`. The list grows with each new build."""
    global _offline
    import triton

    _bound.clear()
    _offline = compiler.OfflineDriver(target)
    triton.runtime.driver.set_active(_offline)
    return _offline.builds


def share_work(claim: Callable[[str], bool]) -> None:
    if _offline:
        _offline.claim = claim


def count_launches() -> int:
    """The launches since `compile_only`."""
    return _offline.launches if _offline else 0


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Use it in place of `kernel[grid](...)`, so that the kernel can be compiled without its card.

    A constant may be a frozen dataclass, whose fields the kernel then reads as constants. None may be named `value`
    or `type`, which are Triton's own. A launch is cheapest if its positional arguments are all the tensors, numbers and
    None, and its keywords are all the constants and options.
    """
    key = (id(kernel), len(arguments), *constants, *constants.values())
    try:
        specializations = _bound[key]
    except (KeyError, TypeError):  # a first launch, or an option that has no hash
        specializations = []
    for bound in specializations:
        if bound(grid, arguments):
            return
    if new := _launch_through_triton(kernel, grid, arguments, constants):
        _bound[key] = [*specializations, new]


def _launch_through_triton(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], constants: dict[str, Any]
) -> binding.Bound | None:
    """Launches, interprets or only compiles. Returns the binding for later launches like it, if they can have one."""
    if not hasattr(kernel, "device_caches"):  # it is the interpreter's
        from engine_kernels import emulation

        emulation.install()
        kernel[grid](*arguments, **constants)
        return None
    if _offline:
        _offline.compile(kernel, arguments, constants)
        return None
    constants = compiler.prepare_constants(kernel, arguments, constants)
    compiled = kernel[grid](*arguments, **constants)
    if binding.can_bind(kernel, arguments, constants):
        return binding.bind(kernel, compiled, arguments, constants)
    return None
