"""Tries each chosen kernel on the device, in child processes, and demotes those that fail."""

from collections.abc import Sequence
from typing import Any, cast

from engine.planner.plan import Plan, launched_variants
from engine.planner.ranking import Operation
from engine.planner.selftest import verdicts
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.selftest.verdicts import Trial
from engine.platform.registry import REFERENCE
from engine.utils.console import log, progress


def self_test(plan: Plan) -> None:
    """The trials also fill the compiler's cache, in parallel."""
    untried = list(plan.operations.values())
    while untried := [operation for operation in untried if operation.chosen.plugin != REFERENCE]:
        failures = _failures(plan, untried)
        untried = [operation for operation in untried if operation.spec in failures]
        for operation in untried:
            label, (tokens, failure) = operation.chosen.label, failures[operation.spec]
            operation.demote(f"failed its self-test at {tokens} tokens: {failure}")
            log.warning(
                "SELF-TEST FAILED: %s, for %s: %s. Demoted it; using %s. To test again, delete %s",
                *(label, operation.describe(), failure, operation.chosen.label, verdicts.folder()),
            )


def _failures(plan: Plan, operations: Sequence[Operation]) -> dict[Any, tuple[int, str]]:
    placement = plan.placement
    toolchain = placement.family.toolchain if placement.family else None
    paths = {}
    for operation in operations:
        chosen = operation.chosen
        for tokens in launched_variants(plan, operation.spec):
            trial = Trial(placement.target, str(placement.device), cast(Any, operation.spec), chosen.label, tokens)
            paths[trial] = verdicts.path_for(trial, chosen.kernel, toolchain.version if toolchain else "")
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
    return {trial.spec: (trial.tokens, said.failure) for trial, said in known.items() if said and said.failure}
