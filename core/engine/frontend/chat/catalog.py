"""Picks the formats for reasoning and tool calls: by flag, or else by the chat template."""

from collections.abc import Sequence
from typing import TypeVar

from engine.config.options import Options
from engine.spec.chat_template import FallbackTemplate
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.utils.console import log
from engine.utils.errors import EngineError

_Format = TypeVar("_Format", ReasoningFormat, ToolFormat)


def pick_formats(options: Options, template: str) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    if not (template or options.reasoning_parser or options.tool_call_parser or options.enable_auto_tool_choice):
        return None, None
    from engine.platform.registry import Registry  # imports every plugin

    offered = Registry.load().formats()
    reasoning_formats = [form for form in offered if isinstance(form, ReasoningFormat)]
    tool_formats = [form for form in offered if isinstance(form, ToolFormat)]
    reasoning = _pick(reasoning_formats, options.reasoning_parser, template, "--reasoning-parser")
    tools = _pick(tool_formats, options.tool_call_parser, template, "--tool-call-parser")
    if options.enable_auto_tool_choice and not tools:
        raise EngineError(
            "--enable-auto-tool-choice needs a tool call format, and none is named or known from the chat template. "
            f"Pass --tool-call-parser with one of: {_names(tool_formats)}."
        )
    if (reasoning and reasoning.parser) is not (tools and tools.parser):
        own = next(form.parser for form in (reasoning, tools) if form and form.parser)
        reasonings = _names([form for form in reasoning_formats if form.parser is own])
        calls = _names([form for form in tool_formats if form.parser is own])
        raise EngineError(
            f"--reasoning-parser {reasonings} and --tool-call-parser {calls} are one format. "
            "Use both, or set both to none."
        )
    if picked := [f"{kind} as {form.name}" for kind, form in (("reasoning", reasoning), ("tool calls", tools)) if form]:
        log.info("Reading %s", " and ".join(picked))
    return reasoning, tools


def fallback_template(tools: ToolFormat) -> str | None:
    """The source of the template that a plugin offers for this format, if any."""
    return next((each.source for each in _offered_templates() if each.tool_format == tools.name), None)


def missing_template(model_type: object) -> str | None:
    """The source of the template that a plugin offers for a checkpoint without one, if any."""
    return next((each.source for each in _offered_templates() if model_type in each.model_types), None)


def _offered_templates() -> list[FallbackTemplate]:
    """The templates that plugins offer, with those of later plugins first."""
    from engine.platform.registry import Registry

    offered = [each for plugin in Registry.load().plugins.values() for each in plugin.ask("engine_fallback_templates")]
    return [each for each in reversed(offered) if isinstance(each, FallbackTemplate)]


def _pick(formats: Sequence[_Format], name: str | None, template: str, flag: str) -> _Format | None:
    named = {form.name: form for form in formats}
    if name == "none":
        return None
    if name:
        if name not in named:
            raise EngineError(f"{flag} {name} is not known. Use one of: {_names(formats)}, none.")
        return named[name]
    fitting = [form for form in named.values() if form.signs and all(sign in template for sign in form.signs)]
    return fitting[-1] if fitting else None


def _names(formats: Sequence[_Format]) -> str:
    return ", ".join(sorted({form.name for form in formats}))
