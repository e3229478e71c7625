"""The formats that a plugin can add: of tool calls, of reasoning and of tokenizer files."""

from engine.spec.chat_template import FallbackTemplate
from engine.spec.formats import Piece, ReasoningFormat, ReplyParser, ToolFormat
from engine.spec.tokenizer import TokenizerFormat

__all__ = ["FallbackTemplate", "Piece", "ReasoningFormat", "ReplyParser", "TokenizerFormat", "ToolFormat"]
