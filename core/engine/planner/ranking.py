"""Asks the plugins for one operation, and ranks their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.planner.tuning import table
from engine.platform.registry import Plugin
from engine.spec.attention import PagedAttentionSpec
from engine.spec.cache import KVLayout
from engine.spec.gdn import DeltaRuleSpec
from engine.spec.kernel import Kernel, Refusal, Spec
from engine.spec.linear import LinearSpec
from engine.spec.mla import LatentAttentionSpec
from engine.spec.moe import MoeSpec
from engine.spec.sampling import SamplingSpec
from engine.spec.target import Target
from engine.utils.errors import EngineError

_HOOKS = {
    LinearSpec: "quantization",
    PagedAttentionSpec: "attention",
    LatentAttentionSpec: "attention",
    DeltaRuleSpec: "attention",
    MoeSpec: "moe",
    SamplingSpec: "sampling",
}


@dataclass(frozen=True)
class Candidate:
    plugin: str
    kernel: Kernel[Any]
    tuned: bool = False

    @property
    def label(self) -> str:
        layout = getattr(self.kernel, "layout", None)
        return f"{self.plugin}/{self.kernel.name}" + (f" on {layout.name}" if layout else "") + " (tuned)" * self.tuned


@dataclass
class Operation:
    spec: Spec
    candidates: list[Candidate] = field(default_factory=list)
    """The best first."""
    refusals: list[Refusal] = field(default_factory=list)

    @property
    def chosen(self) -> Candidate:
        return self.candidates[0]

    def describe(self) -> str:
        kind = "linear" if isinstance(self.spec, LinearSpec) else _HOOKS[type(self.spec)]
        return f"{kind} {self.spec.describe()}"

    def demote(self, reason: str) -> None:
        self.refusals.append(Refusal(self.candidates.pop(0).label, reason))


def rank(spec: Spec, target: Target, plugins: Sequence[Plugin]) -> Operation:
    operation = Operation(spec)

    def ask(hook: str, wanted: type, **arguments: object) -> list[tuple[str, Any]]:
        found = []
        for plugin in plugins:
            try:
                answers = plugin.ask(f"engine_{hook}", target=target, **arguments)
            except Exception as error:  # the next in rank can still serve
                answers = [Refusal(hook, f"its hook raised {type(error).__name__}: {error}")]
            for answer in answers:
                if isinstance(answer, wanted) and hasattr(answer, "name"):
                    found.append((plugin.name, answer))
                    continue
                if not isinstance(answer, Refusal):
                    answer = Refusal(hook, f"its hook returned {answer!r}, not a {wanted.__name__} with a `name`")
                refusal = Refusal(f"{plugin.name}/{answer.name}", answer.reason)
                if refusal not in operation.refusals:
                    operation.refusals.append(refusal)
        return found

    if isinstance(spec, DeltaRuleSpec):
        found = ask("attention", Kernel, spec=spec, layout=None)
    elif isinstance(spec, PagedAttentionSpec | LatentAttentionSpec):
        layouts = [layout for _, layout in ask("kv_layout", KVLayout, spec=spec.cache)]
        found = [answer for layout in layouts for answer in ask("attention", Kernel, spec=spec, layout=layout)]
    else:
        found = ask(_HOOKS[type(spec)], Kernel, spec=spec)
    candidates = [Candidate(plugin, kernel) for plugin, kernel in found]
    if getattr(spec, "drafts", 0):
        reason = "it does not verify drafts, which --speculative-config needs"
        operation.refusals += [Refusal(each.label, reason) for each in candidates if not each.kernel.verifies]
        candidates = [each for each in candidates if each.kernel.verifies]
    operation.candidates = sorted(candidates, key=lambda candidate: (-candidate.kernel.priority, candidate.label))
    _add_tuned(operation, target)
    return operation


def _add_tuned(operation: Operation, target: Target) -> None:
    """Each kernel as it was shipped stays next in rank."""
    try:
        stored = table.read(target)
    except EngineError:
        return  # the plan has a note on it
    shipped, operation.candidates = operation.candidates, []
    for each in shipped:
        try:
            if choices := stored.choices(each.label, operation.spec):
                operation.candidates.append(Candidate(each.plugin, each.kernel.with_tuning(choices), tuned=True))
        except ValueError as error:
            operation.refusals.append(Refusal(f"{each.label} (tuned)", f"{error}. Run `engine tune` again"))
        operation.candidates.append(each)
