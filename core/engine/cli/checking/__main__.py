"""A process that runs the real warm-up on meta tensors, while launches only compile. If LLVM aborts, only this dies."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.cli.checking.builds import Began, Ended, Finished, Job
from engine.cli.checking.launches import count_launches
from engine.model.checkpoint.readers import DummyReader
from engine.planner.operation import Candidate
from engine.platform.registry import REFERENCE, Registry
from engine.spec.batch import Batch
from engine.spec.op import Op
from engine.spec.target import Build
from engine.spec.wire import encode_spec
from engine.utils.console import last_line, log
from engine.utils.process import Channel, connect_to_parent
from engine.worker.loading import load_weights
from engine.worker.model_runner import ModelRunner
from engine.worker.warmup import variants, warm_up

_META = torch.device("meta")


class _NoValuesError(Exception):
    """A PyTorch call failed on meta tensors, as any does that reads their values."""


class _MayReadValues(TorchFunctionMode):
    """Tells PyTorch's errors apart from the compiler's and from the kernel's own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            raise _NoValuesError from error


class _Watched:
    """Stands in for a kernel, and tells the parent what each new kind of call compiles."""

    def __init__(self, op: Op[Any], chosen: Candidate, builds: list[Build], parent: Channel) -> None:
        self._op, self._chosen, self._builds, self._parent = op, chosen, builds, parent
        self._seen: set[object] = set()
        self.idle = chosen.plugin == REFERENCE and not op.reference_is_usual
        """It is not called: it compiles nothing, or has failed."""
        self.counting = False
        """Every call goes through, so that its launches can be counted."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen.kernel, name)

    def __call__(self, x: Tensor, *rest: object, **named: object) -> Tensor | None:
        kernel, known = self._chosen.kernel, len(self._builds)
        batches = [each for each in rest if isinstance(each, Batch)]
        given = [name for name, value in named.items() if value is not None]
        forms = [(each.num_decodes, each.drafts, each.spans, each.counts is None, each.writes_only) for each in batches]
        kind = len(x), *given, *forms
        if self.counting:
            result: Tensor | None = kernel(x, *rest, **named)  # type: ignore[operator]
            return result
        if not self.idle and kind not in self._seen:
            self._seen.add(kind)
            variant = max((count for count in kernel.variants if count <= len(x)), default=1)
            self._parent.send(Began(encode_spec(kernel.spec), self._chosen.label, variant))
            failure = None
            try:
                with contextlib.nullcontext() if kernel.capturable else _MayReadValues():
                    kernel(x, *rest, **named)  # type: ignore[operator]
            except _NoValuesError:
                self.idle = True
            except Exception as error:
                self.idle = True
                failure = f"it raised {type(error).__name__}: {last_line(error)}"
            self._parent.send(Ended(self._builds[known:], failure))
        return self._op.meta_result(kernel.spec, x, *rest)


def _claim(folder: Path, name: str, won: set[str]) -> bool:
    """Whether a piece of work is this child's. The first child to create its file gets it."""
    try:
        (folder / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return name in won
    won.add(name)
    return True


def _count(runner: ModelRunner) -> dict[int, int]:
    """A decode step's launches by batch size. Empty for a pooling model, or if a kernel cannot run on meta tensors."""
    plan = runner.plan
    family = plan.placement.family
    kernels: list[Any] = [each.kernel for operation in plan.operations.values() for each in operation.in_use]
    if plan.pooling or not family or not family.toolchain or any(kernel.idle for kernel in kernels):
        return {}
    family.toolchain.share_work(lambda _: False)
    for kernel in kernels:
        kernel.counting = True
    return count_launches(runner, family.toolchain)


@torch.inference_mode()
def main() -> None:
    log.setLevel("WARNING")
    parent, registry = connect_to_parent(Job), Registry.load()
    job: Job = parent.receive()
    builds: list[Build] = []
    won: set[str] = set()
    runners = []
    for rank in job.ranks:
        plan = job.setup.plan(registry, rank)
        if rank == job.ranks[0] and (family := plan.placement.family) and family.toolchain:
            builds = family.toolchain.compile_only(plan.placement.target)
            family.toolchain.share_work(lambda name: _claim(Path(job.claims), name, won))
        for operation in plan.operations.values():
            watched: list[Any] = [_Watched(operation.op, each, builds, parent) for each in operation.candidates]
            operation.replace_kernels(watched)
        load_weights(plan, DummyReader(_META, plan.max_length))
        runners.append(ModelRunner(plan, _META))
        warm_up(runners[-1], variants(plan))
    counts_here = _claim(Path(job.claims), "the count of launches", won)
    parent.send(Finished(_count(runners[0]) if counts_here else {}))


main()
