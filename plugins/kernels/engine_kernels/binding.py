"""Binds a launch: a function that checks for one specialization of the arguments, and calls its compiled kernel.

The function is generated as straight-line code, because a loop over the arguments would take twice as long.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Bound = Callable[[tuple[int, ...], tuple[object, ...]], bool]
"""Takes the grid and the positional arguments. Launches and returns True, unless they need another build."""

_NEWEST_KNOWN_TRITON = (3, 8)  # a later one may specialize on more than `_guards` checks
_INTEGER_RANGES = ((-(2**31), 2**31), (-(2**63), -(2**31)), (2**31, 2**63), (2**63, 2**64))
_SOURCE = """
def bound(grid, arguments):
    {names}, = arguments
    if {guards}:
        rank = len(grid)
        y = grid[1] if rank > 1 else 1
        z = grid[2] if rank > 2 else 1
        run(grid[0], y, z, current_stream(device), function, metadata, None, None, None, {values})
        return True
    return False
"""


def can_bind(kernel: Any, arguments: tuple[object, ...], constants: dict[str, Any]) -> bool:
    """Whether the keywords and the guards decide the build, and a direct call leaves out nothing that Triton does."""
    import triton

    if tuple(int(part) for part in triton.__version__.split(".")[:2]) > _NEWEST_KNOWN_TRITON:
        return False
    runtime = triton.knobs.runtime
    hooks = (runtime.launch_enter_hook, runtime.launch_exit_hook)  # a profiler's
    if kernel.pre_run_hooks or any(getattr(hook, "calls", hook) for hook in hooks):
        return False
    if any(param.is_constexpr != (index >= len(arguments)) for index, param in enumerate(kernel.params)):
        return False
    if not arguments or any(isinstance(value, dict | list) for value in constants.values()):
        return False
    return all(
        argument.is_cuda if type(argument) is Tensor else type(argument) in (int, float, bool, type(None))
        for argument in arguments
    )


def bind(kernel: Any, compiled: Any, arguments: tuple[object, ...], constants: dict[str, Any]) -> Bound:
    """Binds the launch for which Triton has just chosen `compiled`."""
    import triton

    driver = triton.runtime.driver.active
    current_device = driver.get_current_device
    if current_device is torch.cuda.current_device:
        current_device = torch._C._cuda_getDevice  # without the check that CUDA is initialized
    scope = {
        "Tensor": Tensor,
        "kernel": kernel,  # the launcher knows it by its id, so it must stay alive
        "run": compiled.run,
        "function": compiled.function,
        "metadata": compiled.packed_metadata,
        "device": current_device(),
        "current_device": current_device,
        "current_stream": driver.get_current_stream,
        "pointer_range": _pointer_range,
    }
    is_amd = driver.get_current_target().backend == "hip"
    names = [f"arg{index}" for index in range(len(arguments))]
    guards = ["current_device() == device"]
    values = []
    for name, param, argument in zip(names, kernel.params, arguments, strict=False):
        guards += _guards(name, param, argument, is_amd)
        if isinstance(argument, Tensor):
            scope[f"{name}_dtype"] = argument.dtype
            values.append(f"{name}_address")
        else:
            values.append(name)
    for index, param in enumerate(kernel.params[len(arguments) :]):
        scope[f"constant{index}"] = constants.get(param.name, param.default)
        values.append(f"constant{index}")
    exec(_SOURCE.format(names=", ".join(names), guards=" and ".join(guards), values=", ".join(values)), scope)
    bound: Bound = scope["bound"]
    return bound


def _guards(name: str, param: Any, argument: Any, is_amd: bool) -> list[str]:
    """The conditions under which Triton would specialize the variable `name` as it does `argument`."""
    if isinstance(argument, Tensor):
        guards = [f"type({name}) is Tensor", f"{name}.dtype is {name}_dtype", f"{name}.is_cuda"]
        guards.append(f"({name}_address := {name}.data_ptr()) & 15 {'!=' if argument.data_ptr() & 15 else '=='} 0")
        if is_amd:
            guards.append(f"pointer_range({name}) {'<' if _pointer_range(argument) < 2**31 else '>='} {2**31}")
        return guards
    if type(argument) is float:
        return [f"type({name}) is float"]
    if type(argument) is not int:
        return [f"{name} is {argument}"]  # None, True or False
    low, high = next((low, high) for low, high in _INTEGER_RANGES if low <= argument < high)
    guards = [f"type({name}) is int", f"{low} <= {name} < {high}"]
    if not param.do_not_specialize:
        guards.append(f"{name} {'==' if argument == 1 else '!='} 1")
        guards.append(f"{name} & 15 {'!=' if argument & 15 else '=='} 0")
    return guards


def _pointer_range(tensor: Any) -> int:
    """The size by which Triton's AMD back end decides whether 32-bit offsets reach all of a tensor."""
    size: int = tensor.ptr_range() if hasattr(tensor, "ptr_range") else tensor.untyped_storage().size()
    return size
