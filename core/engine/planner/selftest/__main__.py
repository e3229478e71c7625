"""A process that compiles and tries kernels. If one aborts the compiler or faults the GPU, only this dies."""

import contextlib
import functools
from typing import Any

import torch

from engine.planner.ranking import rank
from engine.planner.selftest.cases import compare
from engine.planner.selftest.inputs import MismatchError
from engine.planner.selftest.timing import time_call
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.platform.registry import Plugin, Registry
from engine.spec.kernel import Kernel
from engine.spec.specs import decode_dtype
from engine.spec.target import Build, Target
from engine.utils.console import last_line
from engine.utils.process import connect_to_parent


@functools.cache
def _compile_only(plugin: Plugin, target: Target) -> list[Build]:
    return plugin.toolchain.compile_only(target) if plugin.toolchain else []


def _try(trial: Trial, plugin: Plugin, kernel: Kernel[Any], device: torch.device) -> Verdict:
    if plugin.toolchain and (problem := plugin.toolchain.problem(trial.target)):
        return Verdict(problem, lasting=False, harmless=True, untried=True)
    if trial.task == "time":
        return Verdict(seconds=time_call(kernel, trial.tokens, device))
    if trial.task == "compare":
        compare(kernel, trial.tokens, device)
        return Verdict()
    builds = _compile_only(plugin, trial.target)
    known = len(builds)
    with contextlib.suppress(MismatchError):  # nothing ran
        compare(kernel, trial.tokens, device)
    return Verdict(builds=builds[known:])


def _judge(trial: Trial, registry: Registry) -> Verdict:
    device = torch.device(trial.device)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        candidates = rank(trial.spec, trial.target, list(registry.plugins.values())).candidates
        chosen = next(each for each in candidates if each.label == trial.label)
        kernel = chosen.kernel.with_tuning(dict(trial.choices)) if trial.choices else chosen.kernel
        return _try(trial, registry.plugins[chosen.plugin], kernel, device)
    except MismatchError as error:
        return Verdict(str(error))
    except Exception as error:
        passing = isinstance(error, OSError | MemoryError) or "out of memory" in str(error)
        unlaunched = type(error).__name__ == "OutOfResources"
        return Verdict(f"it raised {type(error).__name__}: {last_line(error)}", not passing, harmless=unlaunched)
    finally:
        torch.cuda.empty_cache()


def main() -> None:
    channel, registry = connect_to_parent(Trial, decode_dtype), Registry.load()
    with contextlib.suppress(EOFError, BrokenPipeError), torch.inference_mode():
        while True:
            channel.send(_judge(channel.receive(), registry))


main()
