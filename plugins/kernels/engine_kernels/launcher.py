"""The one place where kernels are launched, interpreted, or only compiled.

Triton binds a kernel's arguments anew at every launch, which takes the host longer than most kernels run. So a launch
goes through Triton only the first time. Later ones with the same specialization call the compiled kernel directly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from engine.plugin import Build, Target
from engine_kernels import compiler

_NEWEST_KNOWN_TRITON = (3, 8)  # a later one may specialize on more than `_specialize` tells apart
_INT32_LIMIT = 2**31


class _Bound(NamedTuple):
    """A compiled kernel, ready to be called with a launch's positional arguments."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    """What `run` takes between the stream and the arguments."""
    constants: tuple[Any, ...]
    """What it takes after them."""
    kernel: Any
    """Keeps the kernel alive, and so its id unique."""


class _Device(NamedTuple):
    """What a launch needs of Triton's driver."""

    current: Callable[[], int]
    current_stream: Callable[[int], int]
    has_pointer_range: bool
    """Whether kernels are specialized for tensors under 2 GiB, as AMD's are."""


_bound: dict[tuple[Any, ...], _Bound] = {}
_device: _Device | None = None  # known after the first launch on a card
_offline: compiler.OfflineDriver | None = None


def compile_only(target: Target) -> list[Build]:
    """From now on, launches only compile for `target`. The list grows with each new build."""
    global _device, _offline
    import triton

    _device = None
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
    if _device is None:
        _launch_through_triton(kernel, grid, arguments, constants)
        return
    current, current_stream, has_pointer_range = _device
    device = current()
    specialization, values = _specialize(arguments, has_pointer_range)
    key = (id(kernel), device, *constants, *constants.values(), *specialization)
    try:
        run, handles, trailing, _ = _bound[key]
    except (KeyError, TypeError):  # a first launch, or an option that has no hash
        pass
    else:
        rank = len(grid)
        y = grid[1] if rank > 1 else 1
        z = grid[2] if rank > 2 else 1
        run(grid[0], y, z, current_stream(device), *handles, *values, *trailing)
        return
    if bound := _launch_through_triton(kernel, grid, arguments, constants):
        _bound[key] = bound


def _specialize(arguments: tuple[Any, ...], has_pointer_range: bool) -> tuple[list[object], list[object]]:
    """All that Triton could specialize the arguments on, and the arguments with each tensor as its address."""
    key: list[object] = []
    values: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            address = argument.data_ptr()
            key += (argument.dtype, address & 15 == 0, argument.is_cuda)
            if has_pointer_range:
                size = argument.ptr_range() if hasattr(argument, "ptr_range") else argument.untyped_storage().size()
                key.append(size < _INT32_LIMIT)
            values.append(address)
            continue
        if kind is int:
            key += (kind, argument == 1, argument & 15 == 0, -_INT32_LIMIT <= argument < _INT32_LIMIT, argument < 2**63)
        elif kind is bool:
            key += (kind, argument)
        else:
            key.append(kind)
        values.append(argument)
    return key, values


def _launch_through_triton(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], constants: dict[str, Any]
) -> _Bound | None:
    """Launches, interprets or only compiles. Returns the binding for later launches like it, if they can have one."""
    global _device
    if not hasattr(kernel, "device_caches"):  # it is the interpreter's
        from engine_kernels import emulation

        emulation.install()
        kernel[grid](*arguments, **constants)
        return None
    if _offline:
        _offline.compile(kernel, arguments, constants)
        return None
    import triton

    constants = compiler.prepare_constants(kernel, arguments, constants)
    compiled = kernel[grid](*arguments, **constants)
    if _device is None:
        driver = triton.runtime.driver.active
        is_amd = driver.get_current_target().backend == "hip"
        _device = _Device(driver.get_current_device, driver.get_current_stream, is_amd)
    if not _can_bind(kernel, arguments, constants):
        return None
    trailing = tuple(constants.get(param.name, param.default) for param in kernel.params[len(arguments) :])
    return _Bound(compiled.run, (compiled.function, compiled.packed_metadata, None, None, None), trailing, kernel)


def _can_bind(kernel: Any, arguments: tuple[object, ...], constants: dict[str, Any]) -> bool:
    """Whether `launch`'s key decides the build, and Triton would do nothing else that a direct call leaves out."""
    import triton

    if tuple(int(part) for part in triton.__version__.split(".")[:2]) > _NEWEST_KNOWN_TRITON:
        return False
    runtime = triton.knobs.runtime
    hooks = (runtime.launch_enter_hook, runtime.launch_exit_hook)  # a profiler's
    if kernel.pre_run_hooks or any(getattr(hook, "calls", hook) for hook in hooks):
        return False
    if any(param.is_constexpr != (index >= len(arguments)) for index, param in enumerate(kernel.params)):
        return False
    if any(isinstance(value, dict | list) for value in constants.values()):
        return False
    return all(
        argument.is_cuda if type(argument) is Tensor else type(argument) in (int, float, bool, type(None))
        for argument in arguments
    )
