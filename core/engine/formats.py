"""The formats of tool calls and of reasoning that a plugin can add."""

from engine.spec.formats import ReasoningFormat, ToolFormat

__all__ = ["ReasoningFormat", "ToolFormat"]
