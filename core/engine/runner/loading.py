"""Fills a plan's layers with weights."""

from engine.checkpoint.stored import Reader
from engine.console import progress
from engine.planning.plan import Plan


def load_weights(plan: Plan, reader: Reader) -> None:
    with progress("Loading weights", plan.weight_bytes) as advance:
        for layer in plan.layers:
            layer.load(reader, plan.kernel(layer.spec) if layer.spec else None)
            advance(layer.nbytes)
