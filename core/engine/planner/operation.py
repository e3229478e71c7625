"""One spec's ranked kernels, and which of them runs each phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.planner.phased import PhasedKernel
from engine.platform.registry import REFERENCE
from engine.spec.kernel import Kernel, Phase, Refusal, Spec
from engine.spec.op import Op

Assignment = dict[Phase | None, "Candidate"]
"""The kernel of each phase. An operation without phases has the one key None."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A kernel, and where it came from."""

    plugin: str
    kernel: Kernel[Any]
    tuned: bool = False
    layout_plugin: str = REFERENCE

    @property
    def layout(self) -> Any:
        return getattr(self.kernel, "layout", None)

    @property
    def label(self) -> str:
        """Its name in the plan and in tuned tables."""
        layout = f" on {self.layout.name}" if self.layout else ""
        return f"{self.plugin}/{self.kernel.name}{layout}{' (tuned)' if self.tuned else ''}"

    @property
    def is_oracle(self) -> bool:
        """Whether it is what the self-test compares with: the reference, on the reference's own layout."""
        return self.plugin == self.layout_plugin == REFERENCE


@dataclass
class Operation:
    """A spec, with the kernels that accept it and the reasons of those that do not."""

    op: Op[Any]
    spec: Spec
    candidates: list[Candidate] = field(default_factory=list)
    """By falling priority."""
    refusals: list[Refusal] = field(default_factory=list)
    mistakes: list[Refusal] = field(default_factory=list)
    """Those of the refusals that stand for a hook's exception or invalid answer."""
    demoted: set[tuple[str, Phase | None]] = field(default_factory=set)
    """The labels and phases that failed."""
    collect_fallbacks: Callable[[], None] | None = None
    """Appends the plugins' fallback kernels to `candidates`. None once it has run."""
    _kernel: Kernel[Any] | None = None

    @property
    def phases(self) -> tuple[Phase | None, ...]:
        return self.op.phases(self.spec) or (None,)

    @property
    def assignment(self) -> Assignment:
        return self._assignments()[0]

    @property
    def chosen(self) -> Candidate:
        """The kernel that runs it, or that runs its decode phase."""
        return self.assignment[self.phases[0]]

    @property
    def in_use(self) -> dict[Candidate, list[Phase]]:
        """The kernels that run it, each with its phases."""
        used: dict[Candidate, list[Phase]] = {}
        for phase, candidate in self.assignment.items():
            used.setdefault(candidate, []).extend([phase] if phase else [])
        return used

    @property
    def captured_by(self) -> Candidate | None:
        """The kernel in use that takes the whole of a captured prefill, whose rows only the device can tell apart."""
        if not all(each.kernel.captures_prefill for each in self.in_use):
            return None
        able = (each for each in self.in_use if self._serves(each, "decode") and self._serves(each, "prefill"))
        return next(able, None)

    @property
    def kernel(self) -> Kernel[Any]:
        """What its layers call."""
        if self._kernel is None:
            if len(self.in_use) == 1:
                self._kernel = self.chosen.kernel
            else:
                kernels = {phase: each.kernel for phase, each in self.assignment.items() if phase}
                captured_as = self.in_use[self.captured_by][0] if self.captured_by else None
                self._kernel = PhasedKernel(kernels, self.op.token_arguments, captured_as)
        return self._kernel

    @property
    def label(self) -> str:
        """The kernels in use, for people."""
        if len(self.in_use) == 1:
            return self.chosen.label
        return "; ".join(f"{' and '.join(phases)}: {each.label}" for each, phases in self.in_use.items())

    @property
    def runners_up(self) -> list[Candidate]:
        """The kernels that rank below those in use. The reference is listed once, not for every layout."""
        return [
            each
            for each in self.candidates
            if each not in self.in_use and self._serves_any(each) and (each.plugin != REFERENCE or each.is_oracle)
        ]

    def describe(self) -> str:
        return f"{self.op.name} {self.spec.describe()}"

    def demote(self, label: str, phase: Phase | None, reason: str) -> None:
        """Stops using a kernel for one phase. Without a phase, for all."""
        self.demoted.update((label, each) for each in ([phase] if phase else self.phases))
        self.refusals.append(Refusal(f"{label} for {phase}" if phase else label, reason))
        self._add_fallbacks()
        self._kernel = None

    def find(self, label: str) -> Candidate | None:
        """The candidate with this label, which may be a fallback kernel."""
        if all(each.label != label for each in self.candidates):
            self._add_fallbacks()
        return next((each for each in self.candidates if each.label == label), None)

    def can_run(self, label: str, phase: Phase | None) -> bool:
        candidate = self.find(label)
        return candidate is not None and self._serves(candidate, phase)

    def _add_fallbacks(self) -> None:
        if collect := self.collect_fallbacks:
            self.collect_fallbacks = None
            collect()
            self.candidates.sort(key=lambda each: -each.kernel.priority)
            self._kernel = None

    def replace_kernels(self, kernels: Sequence[Kernel[Any]]) -> None:
        """Puts a stand-in in the place of each candidate's kernel."""
        self.candidates = [replace(each, kernel=own) for each, own in zip(self.candidates, kernels, strict=True)]
        self._kernel = None

    def _serves(self, candidate: Candidate, phase: Phase | None) -> bool:
        return (phase is None or candidate.kernel.takes(phase)) and (candidate.label, phase) not in self.demoted

    def _serves_any(self, candidate: Candidate) -> bool:
        return any(self._serves(candidate, phase) for phase in self.phases)

    def _assignments(self) -> list[Assignment]:
        """The ways to run every phase, the best first. Kernels can share an operation only if they share a layout."""
        groups: dict[object, list[Candidate]] = {}
        for candidate in self.candidates:
            groups.setdefault(candidate.layout or candidate, []).append(candidate)
        ranked = []
        for group in groups.values():
            assignment: Assignment = {}
            for phase in self.phases:
                if best := next((each for each in group if self._serves(each, phase)), None):
                    assignment[phase] = best
            if len(assignment) == len(self.phases):
                ranked.append((self._merit(assignment), assignment))
        return [assignment for _, assignment in sorted(ranked, key=lambda pair: pair[0], reverse=True)]

    def _merit(self, assignment: Assignment) -> tuple[int, ...]:
        """An assignment's sort key: its kernels' priorities, decode first.

        One that falls back to the reference, for verify or for a phase in which its own kernels were demoted, ranks
        below those that do not.
        """
        own = [each for each in assignment.values() if each.plugin != REFERENCE]
        fell_back = any(
            each.plugin == REFERENCE and (phase == "verify" or any(other.kernel.takes(phase) for other in own))
            for phase, each in assignment.items()
            if phase
        )
        priorities = [each.kernel.priority for each in assignment.values()]
        whole = max(priorities) > 0 and not fell_back
        return whole, *priorities, all(each.is_oracle for each in assignment.values())
