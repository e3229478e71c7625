"""Tries each chosen kernel on the device, in child processes, and demotes those that fail."""

import contextlib
import os
import queue
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch

from engine.console import log, progress
from engine.planning.plan import Plan
from engine.planning.ranking import Operation
from engine.process import Child
from engine.registry import REFERENCE
from engine.selftest import verdicts
from engine.selftest.verdicts import Trial, Verdict

_PATIENCE_SECONDS = 300  # for one compile and launch; the interpreter gets as long as it needs
_MOST_CHILDREN = 8
_CHILD_BYTES = 2 * 2**30  # a process's own share of the GPU, before any weights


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
        for tokens in chosen.kernel.variants:
            if tokens <= (plan.seats if operation.spec is plan.model.head.spec else plan.token_budget):
                trial = Trial(placement.target, str(placement.device), cast(Any, operation.spec), chosen.label, tokens)
                paths[trial] = verdicts.path_for(trial, chosen.kernel, toolchain.version if toolchain else "")
    known = {trial: verdicts.recall(path) for trial, path in paths.items()}
    if new := [trial for trial, verdict in known.items() if verdict is None]:
        with progress("Compiling and testing kernels", len(new)) as advance:
            for trial, verdict in zip(new, _run(plan, new), strict=True):
                verdicts.remember(paths[trial], verdict)
                known[trial] = verdict
                advance(1)
    return {trial.spec: (trial.tokens, said.failure) for trial, said in known.items() if said and said.failure}


def _count_children(plan: Plan) -> int:
    count = min(len(os.sched_getaffinity(0)) // plan.placement.neighbours, _MOST_CHILDREN)
    if plan.placement.device.type == "cuda":
        largest = max(layer.nbytes for layer in plan.layers)
        free, _ = torch.cuda.mem_get_info(plan.placement.device)
        count = min(count, free // plan.placement.sharers // (_CHILD_BYTES + 2 * largest))
    return max(count, 1)


def _run(plan: Plan, trials: Sequence[Trial]) -> Iterator[Verdict]:
    patience = _PATIENCE_SECONDS if plan.placement.device.type == "cuda" else None
    idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def attempt(trial: Trial) -> Verdict:
        try:
            child = idle.get_nowait()
        except queue.Empty:
            child = Child("engine.selftest", Verdict)
        verdict = _ask(child, trial, patience)
        if verdict.failure:
            child.close()  # a kernel that failed may have damaged its process
        else:
            idle.put(child)
        return verdict

    try:
        with ThreadPoolExecutor(_count_children(plan)) as threads:
            yield from threads.map(attempt, trials)
    finally:
        while not idle.empty():
            idle.get().close()


def _ask(child: Child, trial: Trial, patience: float | None) -> Verdict:
    with contextlib.suppress(EOFError, OSError):
        child.send(trial)
        if not child.connection.poll(patience):
            return Verdict(f"it gave no result in {patience} seconds", lasting=False)
        verdict: Verdict = child.receive()
        return verdict
    return Verdict(f"its process {child.cause_of_death()}", lasting=child.process.returncode != -signal.SIGKILL)
