"""Made-up steps that launch every compiled kernel, so that none is compiled while serving.

They also reach a step's peak memory. On meta tensors, they show what a plan would compile.
"""

from collections.abc import Iterable, Iterator

from engine.planner.plan import Plan
from engine.scheduler.step import Admission, Draft, NewBlocks, Row, Sampling, Step
from engine.worker.model_runner import ModelRunner

_COSTLIEST = Sampling(temperature=1, top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)


def variants(plan: Plan) -> list[int]:
    return sorted({count for spec in plan.operations for count in plan.kernel(spec).variants})


def warm_up(runner: ModelRunner, counts: Iterable[int]) -> None:
    runner.allocate(1)
    for step in _steps(runner.plan, sorted(counts)):
        launched = runner.sample(runner.forward(step, whole=True))  # as for prompt logprobs
        if runner.device.type != "meta":
            launched.wait()


def _steps(plan: Plan, counts: list[int]) -> Iterator[Step]:
    for count in counts:
        if count <= plan.max_num_seqs:
            yield _step(plan, [1] * count)
        if 1 < count <= plan.token_budget:
            yield _step(plan, _lengths(plan, count, rows=1))
    yield _step(plan, [1] * plan.max_num_seqs)
    yield _step(plan, _lengths(plan, plan.token_budget, plan.max_num_seqs))
    if plan.drafts:
        # A drafter has one token a row, and the model's head has all of them.
        reaching = {rows for count in counts for rows in (count, -(-count // (1 + plan.drafts)))}
        for rows in sorted({min(rows, plan.verified_rows) for rows in (*reaching, plan.verified_rows)}):
            yield _verifying(plan, rows)


def _verifying(plan: Plan, rows: int) -> Step:
    length = min(2 + plan.drafts, plan.max_length)
    step = _step(plan, [length] * rows)
    step.rows = [Row(req_index, min(1, length - 1), [0], True) for req_index in range(rows)]
    step.drafts = [Draft(max(length - 2, 0), [])] * rows
    return step


def _lengths(plan: Plan, tokens: int, rows: int) -> list[int]:
    """Spreads the tokens over at least so many rows, as far as the seats and the context allow."""
    rows = min(max(rows, -(-tokens // plan.max_length)), plan.max_num_seqs)
    return [min((tokens + row) // rows, plan.max_length) for row in range(rows)]


def _step(plan: Plan, lengths: list[int]) -> Step:
    return Step(
        rows=[Row(req_index, 0, [0] * length, True) for req_index, length in enumerate(lengths)],
        admissions=[Admission(req_index, _COSTLIEST, [0], []) for req_index in range(len(lengths))],
        new_blocks=[
            NewBlocks(req_index, 0, 0, [0] * -(-length // plan.page_size)) for req_index, length in enumerate(lengths)
        ],
    )
