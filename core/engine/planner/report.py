"""The plan, for people."""

from engine.planner.plan import Plan
from engine.platform.registry import REFERENCE
from engine.spec.kernel import dtype_name
from engine.utils.console import size


def _graphs(plan: Plan) -> str:
    if plan.why_eager:
        return f"off ({plan.why_eager})"
    return f"on for decode steps only ({plan.why_eager_prefill})" if plan.why_eager_prefill else "on"


def describe(plan: Plan) -> str:
    target, family = plan.placement.target, plan.placement.family
    lines = [
        f"Plan for {plan.architecture} on {target.name} ({target.arch}), plugin {family.name if family else REFERENCE}",
        f"  {dtype_name(plan.dtype)}, {size(plan.weight_bytes)} of weights, context {plan.max_length}, "
        f"{plan.max_num_seqs} requests and {plan.token_budget} tokens a step",
        f"  graphs: {_graphs(plan)}",
    ]
    if plan.pooling:
        lines.append(f"  it {plan.pooling.describe()}")
    if plan.host_bytes:
        lines.append(f"  {size(plan.host_bytes)} more of weights stay in the host's memory")
    if speculation := plan.speculation:
        lines.append(f"  drafts: up to {plan.drafts} by {speculation.method}, for up to {plan.verified_rows} requests")
    if plan.vision:
        weights = size(sum(layer.nbytes for layer in plan.tower_layers))
        lines.append(f"  images: up to {plan.vision.max_features} tokens each, by a tower of {weights}")
    if (parallel := plan.parallel).size * parallel.stages > 1:
        lines.append(
            f"  this is the first of {parallel.size} tensor × {parallel.stages} pipeline ranks, over {plan.backend}"
        )
    if parallel.dcp.size > 1:
        lines.append(f"  KV cache: sharded over {parallel.dcp.size} ranks, in blocks of {plan.page_size} tokens")
    if plan.spread_layers:
        lines.append(f"  experts: spread over {parallel.replicas.size} replicas, which step together")
    width = max(len(operation.describe()) for operation in plan.operations.values())
    for operation in plan.operations.values():
        ranking = ", then ".join([operation.label, *(candidate.label for candidate in operation.runners_up)])
        lines.append(f"  {operation.describe():<{width}}  {ranking}")
        lines += [f"      not {refusal.name}: {refusal.reason}" for refusal in operation.refusals]
    return "\n".join(lines)
