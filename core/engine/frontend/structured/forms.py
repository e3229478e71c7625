"""Writes each form of structured output as a grammar in llguidance's Lark."""

import json
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from engine.frontend.structured.schemas import enforceable

# Without a bound, a model that is lost pads its reply until the tokens run out.
_WHITESPACE = {"whitespace_pattern": r"[ \t\n\r]{1,40}"}


class Form(msgspec.Struct, frozen=True, tag=True):
    name: str
    """A field of `StructuredOutputsParams`."""
    text: str
    """Its value; as JSON, unless it is a string."""


def to_lark(form: Form) -> str:
    if form.name == "grammar":
        return any_to_lark(form.text)
    if form.name == "regex":
        return f"start: /{regex_to_lark(form.text, 'd')}/"  # \d is 0 to 9, not the digits of every script
    if form.name == "choice":
        # As one terminal, they are the lexer's work, which is quick with any number of them.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(form.text)))
    schema: Any = {"type": "object"} if form.name == "json_object" else json.loads(form.text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if isinstance(options := schema.get("x-guidance", {}), dict):
        schema["x-guidance"] = _WHITESPACE | options
    return f"start: %json {json.dumps(enforceable(schema))}"
