"""Fills a plan's layers with weights."""

from engine.model.checkpoint.stored import Reader
from engine.planner.plan import Plan
from engine.utils.console import progress


def load_weights(plan: Plan, reader: Reader) -> None:
    with progress("Loading weights", plan.weight_bytes) as advance:
        for layer in plan.layers:
            layer.load(reader, plan.kernel(layer.spec) if layer.spec else None)
            advance(layer.nbytes)
