"""Makes the ranks of a tensor-parallel group, or all that share spread experts, use the same kernels.

Each rank routes tokens to experts for itself. Kernels that round differently would break a near-tie differently.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from engine.planner.operation import Operation
from engine.planner.plan import Plan
from engine.planner.selftest.trials import self_test


def agree_on_kernels(plan: Plan, all_gather: Callable[[Any], list[Any]]) -> None:
    """Demotes each kernel that another rank of the group cannot use. Every rank of the replica must call it."""
    parallel = plan.parallel
    size = parallel.size * parallel.replicas.size
    if size == 1:
        return
    group = slice(parallel.stage * size, (parallel.stage + 1) * size)
    operations = _by_place(plan)
    while True:
        chosen = {
            spec: [(candidate.label, phase) for phase, candidate in operation.assignment.items()]
            for spec, operation in plan.operations.items()
        }
        own = [(place, *choice) for place, operation in operations.items() for choice in chosen[operation.spec]]
        wanted = dict.fromkeys(tuple(choice) for choices in all_gather(own)[group] for choice in choices)
        refused = [
            (place, label, phase)
            for place, label, phase in wanted
            if place in operations and not operations[place].can_run(label, phase)
        ]
        refused_by_rank = all_gather(refused)
        if not any(refused_by_rank):
            return
        changed = {}
        for rank, choices in enumerate(refused_by_rank[group], group.start):
            for place, label, phase in choices:
                operation = operations.get(place)
                if operation and operation.can_run(label, phase):
                    operation.demote(label, phase, f"rank {rank} cannot use it")
                    changed[operation.spec] = operation
        self_test(plan, list(changed.values()))


def _by_place(plan: Plan) -> dict[str, Operation]:
    """Each layer's operation, under a name that it has on every rank. Its spec may differ with the rank's share."""
    counts: Counter[str] = Counter()
    operations = {}
    for spec in (*(layer.spec for layer in (*plan.layers, *plan.tower_layers)), plan.sampling):
        if spec:
            kind = type(spec).__name__
            counts[kind] += 1
            operations[f"{kind} {counts[kind]}"] = plan.operations[spec]
    return operations
