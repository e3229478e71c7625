"""Compiles a model's kernels in child processes, and demotes those that would fail on the card."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from typing import Any, NamedTuple, cast

import msgspec

from engine.cli.checking.setup import Demotion, Setup
from engine.planner.plan import Plan, launched_variants
from engine.platform.registry import Registry
from engine.spec.kernel import Spec
from engine.spec.target import Build, too_large
from engine.utils.console import progress
from engine.utils.cpus import usable_cpus
from engine.utils.errors import EngineError
from engine.utils.process import Child

_MOST_CHILDREN = 8


class Job(msgspec.Struct, frozen=True):
    """What each compiling child is given."""

    setup: Setup
    ranks: list[int]
    claims: str
    """A folder in which the children say which kernels they have taken."""


class Began(msgspec.Struct, frozen=True, tag=True):
    """A child starts on a call of a kernel."""

    spec: dict[str, Any]
    label: str
    variant: int


class Ended(msgspec.Struct, frozen=True, tag=True):
    """That call is compiled."""

    builds: list[Build]
    failure: str | None = None


class Finished(msgspec.Struct, frozen=True, tag=True):
    """A child has run all its ranks."""

    launches: dict[int, int] = {}
    """`Compiled.launches`, from the one child that counted them."""


class Compiled(NamedTuple):
    """What compiling a model's ranks shows."""

    builds: dict[Spec, list[Build]]
    launches: dict[int, int]
    """Kernel launches in the first rank's decode step, by batch size. Empty if any operation falls back."""


def compile_ranks(setup: Setup, plans: Sequence[Plan], registry: Registry) -> Compiled:
    """Builds each operation's kernel. One that cannot be built is demoted, in `setup` and in `plans`."""
    ranks = {frozenset(plan.operations): rank for rank, plan in reversed(list(enumerate(plans)))}
    variants = {(spec, count) for plan in plans for spec in plan.operations for count in launched_variants(plan, spec)}
    while True:
        builds: dict[Spec, list[Build]] = {}
        launches: dict[int, int] = {}
        done, known = set(), len(setup.demotions)
        with progress("Compiling kernels", len(variants)) as advance, tempfile.TemporaryDirectory() as claims:
            for call, ended in _calls(Job(setup, sorted(ranks.values()), claims), launches):
                spec = cast(Spec, registry.decode_spec(call.spec))
                own = builds.setdefault(spec, [])
                own += [build for build in ended.builds if build not in own]
                if failure := ended.failure or too_large(ended.builds, plans[0].placement.target):
                    setup.demotions.append(Demotion(call.spec, call.label, failure))
                if (variant := (spec, call.variant)) in variants and variant not in done:
                    done.add(variant)
                    advance(1)
        if len(setup.demotions) == known:
            return Compiled(builds, launches)
        for plan in plans:
            setup.demote(plan, registry)


def _calls(job: Job, launches: dict[int, int]) -> Iterator[tuple[Began, Ended]]:
    """Runs the children, and yields each call that they compile. It fills in `launches` at the end."""
    with ExitStack() as stack:
        children: dict[Any, Child] = {}
        for _ in range(min(usable_cpus(), _MOST_CHILDREN)):
            child = stack.enter_context(closing(Child("engine.cli.checking", Began | Ended | Finished)))
            children[child.connection] = child
        for child in children.values():
            child.send(job)
        calls: dict[Child, Began] = {}
        while children:
            for connection in wait(list(children)):
                child = children[connection]
                try:
                    message = child.receive()
                except EOFError:
                    cause = child.cause_of_death()
                    if child not in calls or "SIGKILL" in cause:
                        raise EngineError(f"A compiling process {cause}. Any reason that it gave is above.") from None
                    yield calls.pop(child), Ended([], f"the compiler {cause}")
                    message = Finished()
                if isinstance(message, Began):
                    calls[child] = message
                elif isinstance(message, Ended):
                    yield calls.pop(child), message
                else:
                    launches.update(message.launches)
                    del children[cast(Any, connection)]
