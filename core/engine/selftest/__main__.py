"""A process that compiles and tries kernels. If one aborts the compiler or faults the GPU, only this dies."""

import contextlib

import torch

from engine.planning.ranking import rank
from engine.process import connect_to_parent
from engine.registry import Registry
from engine.selftest.cases import compare
from engine.selftest.inputs import MismatchError
from engine.selftest.verdicts import Trial, Verdict


def _judge(trial: Trial, registry: Registry) -> Verdict:
    device = torch.device(trial.device)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        candidates = rank(trial.spec, trial.target, list(registry.plugins.values())).candidates
        compare(next(each.kernel for each in candidates if each.label == trial.label), trial.tokens, device)
    except MismatchError as error:
        return Verdict(str(error))
    except Exception as error:
        # Compilers quote the source first and give the reason last.
        reason = (str(error).strip().splitlines() or [""])[-1]
        passing = isinstance(error, OSError | MemoryError) or "out of memory" in str(error)
        return Verdict(f"it raised {type(error).__name__}: {reason}", lasting=not passing)
    finally:
        torch.cuda.empty_cache()
    return Verdict()


def main() -> None:
    channel = connect_to_parent(Trial, lambda _, dtype: getattr(torch, dtype.removeprefix("torch.")))
    registry = Registry.load()
    with contextlib.suppress(EOFError, BrokenPipeError), torch.inference_mode():
        while True:
            channel.send(_judge(channel.receive(), registry))


main()
