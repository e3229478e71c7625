"""What is checked, as plain data from which any process can make the same plans."""

from typing import Any

import msgspec
import torch

from engine.config.options import Options
from engine.model.layers.config import Config
from engine.planner.plan import Plan, make_plan, parallel_for
from engine.platform.placement import Placement, find_card
from engine.platform.registry import Registry
from engine.spec.specs import AnySpec


class Demotion(msgspec.Struct, frozen=True):
    spec: AnySpec
    label: str
    reason: str


class Setup(msgspec.Struct, frozen=True):
    options: Options
    card: str
    config: dict[str, Any]
    tensors: list[str] = []
    """The checkpoint's, if it is at hand."""
    demotions: list[Demotion] = []

    def plan(self, registry: Registry, rank: int = 0) -> Plan:
        family, card = find_card(registry, self.card, self.options.plugin)
        placement, parallel = Placement(card, torch.device("meta"), family), parallel_for(self.options, rank)
        plan = make_plan(self.options, Config(self.config), registry, placement, frozenset(self.tensors), parallel)
        self.demote(plan)
        return plan

    def demote(self, plan: Plan) -> None:
        for spec, label, reason in map(msgspec.structs.astuple, self.demotions):
            if spec in plan.operations and plan.operations[spec].chosen.label == label:
                plan.operations[spec].demote(reason)

    def with_options(self, **changes: Any) -> "Setup":
        return msgspec.structs.replace(self, options=msgspec.structs.replace(self.options, **changes))
