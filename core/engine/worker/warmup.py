"""Made-up steps that launch every compiled kernel, so that none is compiled while serving.

They also reach a step's peak memory. On meta tensors, they show what a plan would compile.
"""

from collections.abc import Iterable, Iterator

from engine.planner.plan import Plan
from engine.scheduler.step import Admission, Draft, ImageTokens, NewBlocks, Row, Sampling, Step
from engine.worker.buckets import Buckets
from engine.worker.model_runner import ModelRunner

_COSTLIEST = Sampling(temperature=1, top_k=2, top_p=0.9, presence_penalty=1, logprobs=1)


def variants(plan: Plan) -> list[int]:
    """The numbers of tokens at which any kernel starts to launch another compiled form."""
    factors = {(layer.spec, layer.token_factor) for layer in plan.layers if layer.spec}
    counts = {-(-count // factor) for spec, factor in factors for count in plan.kernel(spec).variants}
    if plan.sampling:
        counts.update(plan.sampler.variants)
        if plan.parallel.divides_sampling:
            counts.update(count * plan.parallel.size for count in plan.sampler.variants if count > 1)
    return sorted(counts)


def warm_up(runner: ModelRunner, counts: Iterable[int]) -> None:
    plan, groups = runner.plan, runner.builder.block_tables.groups
    counts = sorted(counts)
    runner.allocate(dict.fromkeys(groups, 1))
    if runner.encoder:
        runner.encoder.warm_up()
    for step in _steps(plan, counts, len(groups)):
        launched = runner.sample(runner.forward(step, whole=True))  # as for prompt logprobs
        if runner.device.type != "meta":
            launched.wait()
    # On a device, graph capture launches the captured-prefill forms.
    if runner.device.type == "meta" and not plan.why_eager_prefill:
        buckets = Buckets.for_plan(plan, prefill=True)
        for count in counts:
            step = _step(plan, _lengths(plan, max(count, 2), rows=1), len(groups))
            if bucket := buckets.for_step(step):
                runner.run_graphed_parts(step, bucket)


def _steps(plan: Plan, counts: list[int], num_groups: int) -> Iterator[Step]:
    for count in counts:
        if count <= plan.max_num_seqs:
            yield _step(plan, [1] * count, num_groups)
        if 1 < count <= plan.token_budget:
            yield _step(plan, _lengths(plan, count, rows=1), num_groups)
    yield _step(plan, [1] * plan.max_num_seqs, num_groups)
    largest = _step(plan, _lengths(plan, plan.token_budget, plan.max_num_seqs), num_groups)
    if plan.vision:
        largest.image_tokens = [ImageTokens(0, 0, [0])]  # a step with any image token gathers features for all
    yield largest
    if plan.drafts:
        # A drafter's pass has one token a row, and the model's has all of them.
        reaching = {rows for count in counts for rows in (count, -(-count // (1 + plan.drafts)))}
        for rows in sorted({min(rows, plan.verified_rows) for rows in (*reaching, plan.verified_rows)}):
            yield _verify_step(plan, rows, num_groups)


def _verify_step(plan: Plan, rows: int, num_groups: int) -> Step:
    length = min(2 + plan.drafts, plan.max_length)
    step = _step(plan, [length] * rows, num_groups)
    step.rows = [Row(req_index, min(1, length - 1), [0], True) for req_index in range(rows)]
    step.drafts = [Draft(max(length - 2, 0), [])] * rows
    return step


def _lengths(plan: Plan, tokens: int, rows: int) -> list[int]:
    """Spreads the tokens over at least so many rows, as far as `max_num_seqs` and the context allow."""
    rows = min(max(rows, -(-tokens // plan.max_length)), plan.max_num_seqs)
    return [min((tokens + row) // rows, plan.max_length) for row in range(rows)]


def _step(plan: Plan, lengths: list[int], num_groups: int) -> Step:
    """Prompts of these lengths, which all write to block 0."""
    step = Step()
    for req_index, length in enumerate(lengths):
        step.rows.append(Row(req_index, 0, [0] * length, True))
        step.admissions.append(Admission(req_index, _COSTLIEST, [0], []))
        block_ids = [0] * -(-length // plan.page_size)
        step.new_blocks += [NewBlocks(req_index, group, 0, block_ids) for group in range(num_groups)]
    return step
