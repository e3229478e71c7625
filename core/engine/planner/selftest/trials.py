"""Tries each chosen kernel on the device, in child processes, and demotes those that fail."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.planner.operation import Operation
from engine.planner.plan import Plan, launched_variants
from engine.planner.selftest import verdicts
from engine.planner.selftest.checks import checks_for
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.selftest.verdicts import Trial
from engine.utils.console import log, progress


def self_test(plan: Plan) -> None:
    """Demotes kernels until all that are in use agree with the reference. This also fills the compiler's cache."""
    untried = list(plan.operations.values())
    while untried:
        failures = _failures(plan, dict(_trials(plan, untried)))
        untried = [operation for operation in untried if _demote(operation, failures)]


def _trials(plan: Plan, operations: Sequence[Operation]) -> Iterator[tuple[Trial, Path]]:
    """Each trial, with the file that remembers its verdict."""
    placement = plan.placement
    toolchain = placement.family.toolchain if placement.family else None
    for operation in operations:
        for candidate, phases in operation.in_use.items():
            if candidate.is_oracle:
                continue
            variants = set(launched_variants(plan, operation.spec)).intersection(candidate.kernel.variants)
            for tokens, rows in checks_for(operation.op, candidate.kernel, sorted(variants), phases):
                trial = Trial(
                    placement.target, str(placement.device), operation.spec, candidate.label, tokens, phases=rows
                )
                yield (
                    trial,
                    verdicts.path_for(
                        trial, candidate.plugin, candidate.kernel, toolchain.version if toolchain else ""
                    ),
                )


def _demote(operation: Operation, failures: dict[Trial, str]) -> bool:
    """Demotes each kernel in the phases that it failed in. Returns whether there was any."""
    own = {(trial.label, trial.phases or (None,)): trial for trial in failures if trial.spec == operation.spec}
    for (label, (phase, *others)), trial in own.items():
        if any((label, (other,)) in own for other in others):
            continue  # the other rows in its batch may be at fault, so it is tried again without them
        operation.demote(label, phase, f"failed its self-test at {trial.tokens} tokens: {failures[trial]}")
        log.warning(
            "SELF-TEST FAILED: %s, for %s%s: %s. Demoted it; using %s. To test again, delete %s",
            *(label, f"{phase} of " if phase else "", operation.describe(), failures[trial]),
            *(operation.assignment[phase].label, verdicts.folder()),
        )
    return bool(own)


def _failures(plan: Plan, paths: dict[Trial, Path]) -> dict[Trial, str]:
    placement = plan.placement
    known = {trial: verdicts.recall(path) for trial, path in paths.items()}
    if new := [trial for trial, verdict in known.items() if verdict is None]:
        # Ranks start at different places, so that each finds most kernels in the cache that the others fill.
        first = len(new) * plan.parallel.rank // plan.parallel.size
        new = new[first:] + new[:first]
        room = 2 * max(layer.nbytes for layer in plan.layers)
        children = count_children(placement.device, room, neighbours=placement.neighbours, sharers=placement.sharers)
        with Pool(children) as pool, progress("Compiling and testing kernels", len(new)) as advance:
            for trial, verdict in zip(new, pool.run(new), strict=True):
                verdicts.remember(paths[trial], verdict)
                known[trial] = verdict
                advance(1)
    return {trial: verdict.failure for trial, verdict in known.items() if verdict and verdict.failure}
