"""A process that compiles and tries kernels. If one aborts the compiler or faults the GPU, only this dies."""

import contextlib
import functools
from typing import Any, cast

import torch

from engine.planner.operation import Operation
from engine.planner.ranking import rank
from engine.planner.selftest.checks import checks_for
from engine.planner.selftest.timing import time_calls
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.platform.registry import Plugin, Registry
from engine.spec.examples import MismatchError, Random
from engine.spec.kernel import Kernel, Spec
from engine.spec.op import Op
from engine.spec.target import Build, Target
from engine.utils.console import last_line
from engine.utils.process import connect_to_parent

_LITTLE_MEMORY = 2**30


@functools.cache
def _compile_only(plugin: Plugin, target: Target) -> list[Build]:
    return plugin.toolchain.compile_only(target) if plugin.toolchain else []


@functools.cache
def _registry() -> Registry:
    return Registry.load()


@functools.cache
def _rank(spec: Spec, target: Target, name: str) -> Operation:
    """The spec's kernels, without those of the families that cannot matter to this plugin's."""
    plugins = _registry().plugins
    own = plugins[name]
    asked = [each for each in plugins.values() if each is own or not (each.family and own.family)]
    return rank(spec, target, asked, _registry())


def _compare(trial: Trial, op: Op[Any], kernel: Kernel[Any], device: torch.device) -> None:
    if trial.phases is not None:
        op.compare(kernel, trial.tokens, trial.phases, device)
        return
    for check in checks_for(op, kernel, [trial.tokens]):
        if check.tokens == trial.tokens:
            op.compare(kernel, check.tokens, check.phases, device)


def _try(trial: Trial, plugin: Plugin, op: Op[Any], kernel: Kernel[Any], device: torch.device) -> Verdict:
    if plugin.toolchain and (problem := plugin.toolchain.problem(trial.target)):
        return Verdict(problem, lasting=False, harmless=True, untried=True)
    if trial.task == "time":
        return Verdict(seconds=time_calls(op.timed_calls(kernel, trial.tokens, Random(device))))
    if trial.task == "compare":
        _compare(trial, op, kernel, device)
        if trial.context and not (plugin.toolchain and plugin.toolchain.interpreted):  # or it would take hours
            op.compare_at_scale(kernel, trial.phases or (), trial.context, device)
        return Verdict()
    builds = _compile_only(plugin, trial.target)
    known = len(builds)
    with contextlib.suppress(MismatchError):  # nothing ran
        _compare(trial, op, kernel, device)
    return Verdict(builds=builds[known:])


def _is_short_of_memory(device: torch.device) -> bool:
    """Whether the GPU is so full that a library may have failed for that reason alone."""
    try:
        return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _LITTLE_MEMORY
    except RuntimeError:  # the kernel has faulted the context
        return False


def _judge(trial: Trial) -> Verdict:
    device = torch.device(trial.device)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        spec = cast(Spec, _registry().decode_spec(trial.spec))
        operation = _rank(spec, trial.target, trial.label.partition("/")[0])
        if (named := operation.find(trial.label)) is None:
            return Verdict("its plugin did not offer it in another process", lasting=False, harmless=True)
        kernel = named.kernel.with_tuning(dict(trial.choices)) if trial.choices else named.kernel
        return _try(trial, _registry().plugins[named.plugin], operation.op, kernel, device)
    except MismatchError as error:
        return Verdict(str(error))
    except Exception as error:
        crowded = isinstance(error, MemoryError | torch.OutOfMemoryError) or _is_short_of_memory(device)
        lasting = not (crowded or isinstance(error, OSError))
        unlaunched = type(error).__name__ == "OutOfResources"
        failure = f"it raised {type(error).__name__}: {last_line(error)}"
        return Verdict(failure, lasting, harmless=unlaunched, crowded=crowded)
    finally:
        torch.cuda.empty_cache()


def main() -> None:
    channel = connect_to_parent(Trial)
    with contextlib.suppress(EOFError, BrokenPipeError), torch.inference_mode():
        while True:
            channel.send(_judge(channel.receive()))


main()
