"""Tries each chosen kernel on the device, in child processes, and demotes those that fail."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from engine.planner.operation import Operation
from engine.planner.plan import Plan, launched_variants
from engine.planner.selftest import verdicts
from engine.planner.selftest.checks import checks_for
from engine.planner.selftest.pool import Pool, count_children
from engine.planner.selftest.verdicts import Trial, Verdict
from engine.utils.console import log, progress

_BYTES_AT_SCALE = 2 * 2**30  # an allowance for each child, since only a few trials allocate a large cache


def self_test(plan: Plan, operations: Sequence[Operation] | None = None) -> None:
    """Demotes kernels until all that are in use agree with the reference. This also fills the compiler's cache."""
    untried = list(plan.operations.values()) if operations is None else operations
    while untried:
        failures = _failures(plan, dict(_trials(plan, untried)))
        untried = [operation for operation in untried if _demote(operation, failures)]


def _trials(plan: Plan, operations: Sequence[Operation]) -> Iterator[tuple[Trial, Path]]:
    """Each trial, with the file that remembers its verdict. Those with phases take longest, and come first."""
    placement = plan.placement
    for operation in sorted(operations, key=lambda each: None in each.phases):
        context = min(operation.op.long_context, plan.max_length)
        for candidate, phases in operation.in_use.items():
            if candidate.is_oracle:
                continue
            if phases and candidate is operation.captured_by:
                phases = list(dict.fromkeys([*phases, "decode", "prefill"]))
            variants = set(launched_variants(plan, operation.spec)).intersection(candidate.kernel.variants)
            version = plan.compiler_version(candidate.plugin)
            base = Trial(placement.target, str(placement.device), operation.spec, candidate.label, 0, context=context)
            for tokens, rows in checks_for(operation.op, candidate.kernel, sorted(variants), phases):
                trial = replace(base, tokens=tokens, phases=rows)
                yield trial, verdicts.path_for(trial, candidate.plugin, candidate.kernel, version)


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
    known = {trial: verdicts.recall(path) for trial, path in paths.items()}
    if new := {trial: paths[trial] for trial, verdict in known.items() if verdict is None}:
        placement = plan.placement
        room = max(2 * max(layer.nbytes for layer in plan.layers), _BYTES_AT_SCALE)
        children = count_children(placement.device, room, neighbours=placement.neighbours, sharers=placement.sharers)
        known |= _run(new, children)
        if crowded := {trial: new[trial] for trial, verdict in known.items() if verdict and verdict.crowded}:
            known |= _run(crowded, 1)
    return {trial: verdict.failure for trial, verdict in known.items() if verdict and verdict.failure}


def _run(paths: dict[Trial, Path], children: int) -> dict[Trial, Verdict]:
    """Runs these trials. Where a rank with an identical card has claimed one first, its verdict is used."""
    found: dict[Trial, Verdict] = {}

    def settle(trial: Trial, wait: bool) -> Verdict | None:
        with verdicts.claim(paths[trial], wait=wait) as claimed:
            if not claimed:
                return None
            if (verdict := verdicts.recall(paths[trial])) is None:
                verdict = pool.attempt(trial)
                verdicts.remember(paths[trial], verdict)
            return verdict

    with (
        Pool(children, {"OMP_NUM_THREADS": "1"}) as pool,
        ThreadPoolExecutor(children) as threads,
        progress("Compiling and testing kernels", len(paths)) as advance,
    ):
        for wait in (False, True):
            left = [trial for trial in paths if trial not in found]
            for trial, verdict in zip(left, threads.map(partial(settle, wait=wait), left), strict=True):
                if verdict:
                    found[trial] = verdict
                    advance(1)
    return found
