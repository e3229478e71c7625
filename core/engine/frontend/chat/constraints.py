"""Builds a chat reply's grammar: structured output, tool calls or both, after any reasoning."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from engine.config.sampling_params import StructuredOutputsParams
from engine.frontend.chat.grammar import Grammar
from engine.frontend.chat.template import ChatTemplate


class ToolConstraint(NamedTuple):
    schemas: Mapping[str, Any]
    """By the name of each tool that may be called."""
    strict: Container[str]
    forced: bool
    many: bool


def constrain(
    chat: ChatTemplate,
    to_lark: Callable[[StructuredOutputsParams], str],
    form: StructuredOutputsParams | None,
    calls: ToolConstraint | None,
    *,
    thinking: bool | None,
) -> tuple[StructuredOutputsParams | None, list[int]]:
    """The reply's grammar, and the tokens that it waits for. `thinking` is what `ChatTemplate.is_thinking` said."""
    reasoning = None if thinking is False else chat.reasoning
    if not (calls or (form and reasoning)):
        return form, []
    ends = [token for token, text in chat.reasoning_tokens.items() if reasoning and text == reasoning.end.strip()]
    if thinking and ends and not calls and reasoning and not reasoning.parser:
        return form, ends
    grammar, shortcut = Grammar(chat.reasoning_tokens | chat.tool_tokens), []
    lark = to_lark(form) if form else ""  # a forced call leaves no answer, but a wrong form is still an error
    opening = grammar.spell(reasoning.answer_start) if reasoning else ""
    answer = f"{opening} {grammar.nested(lark)}" if form and not (calls and calls.forced) else ""
    if calls:
        rule = grammar.calls(chat.tools, calls.schemas, calls.strict, many=calls.many)
        if calls.forced:
            answer = rule
        else:
            answer = f"({answer} | {rule})" if form else grammar.text_or_calls(chat.tools, rule, opening)
        shortcut = [rule] if grammar.opens_with_a_token(chat.tools) else []
    if reasoning:
        answer = grammar.after_reasoning(reasoning, answer, opened=bool(thinking), shortcut=shortcut)
    return StructuredOutputsParams(grammar=grammar.finish(answer)), []
