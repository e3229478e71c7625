"""Moved to `engine.model.ops`."""

from typing import Any

from engine.model.ops.linear import linear_weights
from engine.model.ops.moe import moe_weights
from engine.planner.selftest.checks import checks_for
from engine.platform.registry import Registry

__all__ = ["compare", "linear_weights", "moe_weights"]


def compare(kernel: Any, tokens: int, device: Any) -> None:
    op = Registry.load().op_for(kernel.spec)
    for check in checks_for(op, kernel, [tokens]):
        if (check.tokens == 1) == (tokens == 1):
            op.compare(kernel, *check, device)
