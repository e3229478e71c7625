"""Asks the plugins for one spec's kernels, and ranks their answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from engine.planner.operation import Candidate, Operation
from engine.planner.tuning.table import Tuned
from engine.platform.registry import REFERENCE, Plugin, Registry
from engine.spec.cache import KVLayout
from engine.spec.kernel import Refusal, Spec, features_in_use
from engine.spec.target import Target
from engine.utils.errors import EngineError


def rank(
    spec: Spec, target: Target, plugins: Sequence[Plugin], registry: Registry | None = None, tuned: Tuned | None = None
) -> Operation:
    """The kernels that `plugins` offer for a spec, above its operation's reference."""
    registry = registry or Registry.load()
    operation = Operation(registry.op_for(spec), spec)
    op = operation.op
    layouts: list[tuple[str, KVLayout | None]] = [(REFERENCE, None)]
    if cache := op.cache(spec):
        owners = dict.fromkeys([*plugins, registry.plugins[REFERENCE]])
        layouts = _ask(operation, list(owners), "engine_kv_layout", KVLayout, target=target, spec=cache)

    def collect(hook: str) -> None:
        for layout_plugin, layout in layouts:
            arguments = {"target": target, "spec": spec, "layout": layout}
            for plugin, kernel in _ask(operation, plugins, hook, op.kernel_type, **arguments):
                _admit(operation, Candidate(plugin, kernel, layout_plugin=layout_plugin))

    for hook in dict.fromkeys([op.hook, "engine_kernel"]):
        collect(hook)
    operation.collect_fallbacks = partial(collect, "engine_fallback_kernel")
    for layout_plugin, layout in layouts:
        operation.candidates.append(Candidate(REFERENCE, _reference(operation, layout, registry), False, layout_plugin))
    operation.candidates.sort(key=lambda candidate: (-candidate.kernel.priority, candidate.label))
    _add_tuned(operation, tuned or Tuned.load(target, registry))
    return operation


def _ask(
    operation: Operation, plugins: Sequence[Plugin], hook: str, wanted: type, **arguments: object
) -> list[tuple[str, Any]]:
    """The valid answers to a hook, each with its plugin's name. The others become the operation's refusals."""
    found = []
    for plugin in plugins:
        problems = []
        try:
            answers = plugin.ask(hook, **arguments)
        except Exception as error:  # the next in rank can still serve
            answers = []
            problems.append(f"its hook raised {type(error).__name__}: {error}")
        for answer in answers:
            if isinstance(answer, Refusal):
                _refuse(operation, f"{plugin.name}/{answer.name}", answer.reason)
            elif isinstance(answer, wanted) and hasattr(answer, "name"):
                found.append((plugin.name, answer))
            else:
                problems.append(f"its hook returned {answer!r}, not a {wanted.__name__} with a `name`")
        for problem in problems:
            operation.mistakes.append(_refuse(operation, f"{plugin.name}/{hook.removeprefix('engine_')}", problem))
    return found


def _refuse(operation: Operation, name: str, reason: str) -> Refusal:
    refusal = Refusal(name, reason)
    if refusal not in operation.refusals:
        operation.refusals.append(refusal)
    return refusal


def _admit(operation: Operation, candidate: Candidate) -> None:
    kernel = candidate.kernel
    unknown = [f"{name}={value}" for name, value in features_in_use(operation.spec) if name not in kernel.features]
    if unknown:
        _refuse(operation, candidate.label, f"its `features` do not cover {', '.join(unknown)}")
        return
    if "verify" in operation.phases and not kernel.verifies:
        _refuse(operation, candidate.label, "it does not verify drafts, which --speculative-config needs")
    operation.candidates.append(candidate)


def _reference(operation: Operation, layout: KVLayout | None, registry: Registry) -> Any:
    op = operation.op
    try:
        kernel = op.reference(operation.spec, layout)
        missing = [phase for phase in op.phases(operation.spec) if not kernel.takes(phase)]
    except Exception as error:
        raise EngineError(
            f"Plugin {registry.owner_of(op)} has no reference for {op.name}: {type(error).__name__}: {error}. "
            "Correct its Op.reference."
        ) from error
    if missing:
        raise EngineError(f"Plugin {registry.owner_of(op)}: the reference for {op.name} must take {missing[0]} too.")
    kernel.priority = 0
    if not hasattr(kernel, "name"):
        kernel.name = op.name
    return kernel


def _add_tuned(operation: Operation, tuned: Tuned) -> None:
    """Ranks each kernel's tuned form just above the shipped one."""
    shipped, operation.candidates = operation.candidates, []
    for each in shipped:
        try:
            if choices := tuned.choices(each.label, operation.spec):
                operation.candidates.append(replace(each, kernel=each.kernel.with_tuning(choices), tuned=True))
        except ValueError as error:
            _refuse(operation, f"{each.label} (tuned)", f"{error}. Run `engine tune` again")
        operation.candidates.append(each)
