"""Fills a plan's layers with weights."""

from engine.model.checkpoint.stored import Reader
from engine.planner.plan import Plan
from engine.utils.console import progress


def load_weights(plan: Plan, reader: Reader, drafter_reader: Reader | None = None) -> None:
    """`drafter_reader` is for the layers of a drafter that has a checkpoint of its own."""
    drafter_layers = plan.speculation.layers if plan.speculation else []
    with progress("Loading weights", plan.weight_bytes) as advance:
        for layer in plan.layers:
            source = drafter_reader if drafter_reader and layer in drafter_layers else reader
            layer.load(source, plan.kernel(layer.spec) if layer.spec else None)
            advance(layer.nbytes)
