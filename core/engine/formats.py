"""The formats that a plugin can add: of tool calls, of reasoning and of tokenizer files."""

from engine.spec.chat_template import FallbackTemplate
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.spec.tokenizer import TokenizerFormat

__all__ = ["FallbackTemplate", "ReasoningFormat", "TokenizerFormat", "ToolFormat"]
