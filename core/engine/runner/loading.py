"""Fills a plan's layers with weights."""

from engine.console import progress
from engine.layers.base import Layer, Reader
from engine.planning.plan import Plan


def load_weights(plan: Plan, reader: Reader) -> None:
    def weight(layer: Layer) -> int:
        return sum(part.wanted_shape.numel() for part in layer.stored)

    with progress("Loading weights", sum(map(weight, plan.layers))) as advance:
        for layer in plan.layers:
            layer.load(reader, plan.kernel(layer.spec) if layer.spec else None)
            advance(weight(layer))
