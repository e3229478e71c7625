"""Tools as TypeScript declarations, which is how Kimi K2.5 and later were trained to read them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_IN_UNION = _SCALARS | {"object": "{}", "array": "Array<any>"}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ROOT = "parameters"  # the name of a schema that refers to itself


def declare_tools(tools: Sequence[Mapping[str, Any]]) -> str | None:
    """None if a schema has no such form. The template then shows the tools as JSON."""
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (AttributeError, KeyError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Mapping[str, Any]) -> str:
    schema = function.get("parameters") or {}
    text, argument = "", _object(schema, "")
    if '"$ref": "#"' in json.dumps(schema):
        text, argument = f"interface {_ROOT} {argument}\n", _ROOT
    for name, defined in schema.get("$defs", {}).items():
        text += f"{_comment(defined.get('description'), '')}interface {name} {_type(defined, '')}\n"
    return f"{text}{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;\n"


def _type(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or schema == {}:
        return "null" if schema is False else "any"
    if reference := schema.get("$ref"):
        folder, _, name = reference.rpartition("/")
        return {"": _ROOT, "#/$defs": str(name)}[folder]
    if "anyOf" in schema:
        return " | ".join(_type(option, indent) for option in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
    kind = schema["type"]
    if isinstance(kind, list):
        return " | ".join(_IN_UNION[one] for one in kind)
    if kind == "array":
        items, inner = schema.get("items") or {}, indent + "  "
        notes = _notes(items, inner)
        return f"Array<\n{notes}{inner}{_type(items, inner)}\n{indent}>" if notes else f"Array<{_type(items, indent)}>"
    return _object(schema, indent) if kind == "object" else _SCALARS[kind]


def _object(schema: Mapping[str, Any], indent: str) -> str:
    properties, required, inner = schema.get("properties", {}), set(schema.get("required", ())), indent + "  "
    fields = []
    for optional, name in sorted((name not in required, name) for name in properties):
        field = properties[name]
        notes = _notes(field, inner)
        if isinstance(field, dict) and (default := field.get("default")) is not None:
            shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            notes += f"{inner}// Default: {shown}\n"
        fields.append(f"{notes}{inner}{name}{'?' * optional}: {_type(field, inner)}")
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    bounds = [f"{key}: {schema[key]}" for key in (_BOUNDS.get(schema["type"], ()) if plain else ()) if key in schema]
    return _comment(schema.get("description"), indent) + _comment(", ".join(bounds), indent)


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
