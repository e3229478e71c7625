"""Moved to `engine.model.ops`."""

from typing import Any

from engine.model.ops.gdn import compare_delta_drafts, compare_delta_rule
from engine.platform.registry import Registry

__all__ = ["compare_attention", "compare_delta_drafts", "compare_delta_rule", "make_case"]


def compare_attention(kernel: Any, *given: Any, **named: Any) -> None:
    op: Any = Registry.load().op_for(kernel.spec)
    op.compare_rows(kernel, *given, **named)


def make_case(kernel: Any, random: Any, tokens: int, positions: int) -> Any:
    op: Any = Registry.load().op_for(kernel.spec)
    call = op.bind(kernel, tokens, positions, random)
    return None, lambda _, cache, batch: call(cache, batch)
