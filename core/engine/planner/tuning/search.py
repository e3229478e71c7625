"""Hill-climbs from each kernel's shipped settings to faster ones. A choice is timed only once its results are right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from engine.planner.operation import Candidate, Operation
from engine.planner.plan import Plan, most_tokens
from engine.planner.selftest.pool import Pool
from engine.planner.selftest.verdicts import Trial
from engine.spec.kernel import Kernel, Tunable
from engine.utils.console import progress

_WORTHWHILE = 0.97  # of the time so far; less of a gain could be noise


class Gain(NamedTuple):
    """The outcome of the search for one setting. The times are in seconds."""

    setting: str
    tokens: int
    before: float
    after: float
    choice: str | None
    """None if the shipped one stays."""
    rejected: int
    """Choices that did not compile, or gave wrong results."""


@dataclass
class _Climb:
    """The state of the search for one setting."""

    base: Trial
    name: str
    seconds: dict[str | None, float] = field(default_factory=dict)
    rejected: set[str | None] = field(default_factory=set)
    best: str | None = None

    def trial(self, choice: str | None, task: Any) -> Trial:
        return msgspec.structs.replace(self.base, task=task, choices=((self.name, choice),) if choice else ())

    def untried(self, shipped: Candidate) -> list[str | None]:
        kernel = shipped.kernel.with_tuning({self.name: self.best}) if self.best else shipped.kernel
        near = [choice for each in kernel.tunables() if each.name == self.name for choice in each.choices]
        return [choice for choice in (None, *near) if choice not in self.seconds and choice not in self.rejected]


def shipped(operation: Operation) -> list[Candidate]:
    """The kernels in use, without the tuning that they already have."""
    labels = {replace(each, tuned=False).label for each in operation.in_use}
    return [each for each in operation.candidates if each.label in labels]


def _tunables(plan: Plan, operation: Operation, kernel: Kernel[Any]) -> Iterator[Tunable]:
    most = most_tokens(plan, operation.spec)
    for tunable in kernel.tunables():
        if max(count for count in kernel.variants if count <= tunable.tokens) <= most:  # or it is never launched
            yield msgspec.structs.replace(tunable, tokens=min(tunable.tokens, most))


def tune(plan: Plan, operation: Operation, candidate: Candidate, pool: Pool, rounds: int) -> list[Gain]:
    """Searches each of one kernel's settings, for so many rounds."""
    placement, spec = plan.placement, operation.spec
    climbs = [
        _Climb(Trial(placement.target, str(placement.device), spec, candidate.label, each.tokens), each.name)
        for each in _tunables(plan, operation, candidate.kernel)
    ]
    for _ in range(rounds):
        if steps := [(climb, choice) for climb in climbs for choice in climb.untried(candidate)]:
            _measure(steps, pool, operation.describe())
        for climb in (climb for climb in climbs if None in climb.seconds):
            fastest = min(climb.seconds, key=climb.seconds.__getitem__)
            if climb.seconds[fastest] < _WORTHWHILE * climb.seconds[climb.best]:
                climb.best = fastest
    return [
        Gain(each.name, each.base.tokens, each.seconds[None], each.seconds[each.best], each.best, len(each.rejected))
        for each in climbs
        if None in each.seconds
    ]


def _measure(steps: Sequence[tuple[_Climb, str | None]], pool: Pool, title: str) -> None:
    """Compares these choices with the reference, in parallel, and then times the right ones, one at a time."""
    with progress(title, 2 * len(steps)) as advance:
        for task in ("compare", "time"):
            steps = [(climb, choice) for climb, choice in steps if choice not in climb.rejected]
            verdicts = pool.run([climb.trial(choice, task) for climb, choice in steps], alone=task == "time")
            for (climb, choice), verdict in zip(steps, verdicts, strict=True):
                if verdict.failure:
                    climb.rejected.add(choice)
                elif task == "time":
                    climb.seconds[choice] = verdict.seconds
                advance(1 + (task == "compare" and verdict.failure is not None))
