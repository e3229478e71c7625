"""What is checked, as plain data from which any process can make the same plans."""

from typing import Any

import msgspec
import torch

from engine.config.options import Options
from engine.model.layers.config import Config
from engine.planner.plan import Plan, make_plan, parallel_for
from engine.planner.vision import ProcessorSettings
from engine.platform.placement import Placement, find_card
from engine.platform.registry import Registry


class Demotion(msgspec.Struct, frozen=True):
    """A kernel that cannot be built for the card."""

    spec: dict[str, Any]
    label: str
    reason: str


class Setup(msgspec.Struct, frozen=True):
    """The inputs of every rank's plan."""

    options: Options
    card: str
    config: dict[str, Any]
    tensors: list[str] = []
    """The checkpoint's, if it is at hand."""
    demotions: list[Demotion] = []
    processor_settings: ProcessorSettings = {}

    def plan(self, registry: Registry, rank: int = 0) -> Plan:
        family, card = find_card(registry, self.card, self.options.plugin)
        placement, parallel = Placement(card, torch.device("meta"), family), parallel_for(self.options, rank)
        config, tensors = Config(self.config), frozenset(self.tensors)
        plan = make_plan(self.options, config, registry, placement, tensors, parallel, self.processor_settings)
        self.demote(plan, registry)
        return plan

    def demote(self, plan: Plan, registry: Registry) -> None:
        for demotion in self.demotions:
            spec = registry.decode_spec(demotion.spec)
            if spec in plan.operations and any(each.label == demotion.label for each in plan.operations[spec].in_use):
                plan.operations[spec].demote(demotion.label, None, demotion.reason)

    def without_images(self, reason: str) -> "Setup":
        return msgspec.structs.replace(self, processor_settings=reason)

    def with_options(self, **changes: Any) -> "Setup":
        return msgspec.structs.replace(self, options=msgspec.structs.replace(self.options, **changes))
