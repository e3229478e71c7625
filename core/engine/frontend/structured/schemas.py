"""Rewrites JSON schemas as pydantic, zod and agents write them into what llguidance can enforce."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ONE = ("items", "additionalProperties", "additionalItems", "contains", "propertyNames", "not", "if", "then", "else")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_ANNOTATIONS = ("contentEncoding", "contentMediaType", "contentSchema", "discriminator")
_FORBID_NOTHING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("additionalItems", "unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("minProperties", "not", "uniqueItems"), (False,)),
    "propertyNames": (True, {}, {"type": "string"}),
}
_LOOKS_AROUND_OR_BACK = re.compile(r"\(\?<?[=!]|\(\?P=|\\[1-9bBk]")
_OTHER_SOURCES_OF_KEYS = {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties"}


def rewritten(schema: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    """A copy with `rewrite` applied to every subschema, the innermost first."""
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            copy[key] = rewritten(value, rewrite)
        elif key in _LISTS and isinstance(value, list):
            copy[key] = [rewritten(each, rewrite) for each in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: rewritten(each, rewrite) for name, each in value.items()}
    return rewrite(copy)


def enforceable(root: Schema, *, lenient: bool = False) -> Schema:
    """The schema without annotations and keywords that forbid nothing, and with its tagged unions made disjoint.

    `lenient` also drops the patterns that llguidance's regular expressions cannot express.
    """

    def rewrite(schema: Schema) -> Schema:
        kept = {key: value for key, value in schema.items() if _forbids_something(schema, key, value)}
        if lenient and _LOOKS_AROUND_OR_BACK.search(str(kept.get("pattern", ""))):
            del kept["pattern"]
        if "anyOf" not in kept and isinstance(branches := kept.get("oneOf"), list) and (tag := _tag(root, branches)):
            # A tag with a default is optional, and without it a value could match two branches.
            kept["anyOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in kept.pop("oneOf")]
        return kept

    result: Schema = rewritten(root, rewrite)
    return result


def _forbids_something(schema: Schema, key: str, value: Any) -> bool:
    if key == "format":
        return value in _FORMATS
    if key in ("then", "else"):
        return "if" in schema
    if key == "if":
        return "then" in schema or "else" in schema
    if key in ("minContains", "maxContains"):
        return "contains" in schema
    return key not in _ANNOTATIONS and value not in _FORBID_NOTHING.get(key, ())


def _tag(root: Schema, branches: list[Any]) -> str | None:
    """The property whose constant values tell the branches apart, if there is one."""
    constants = [_constants(resolved(root, branch)) for branch in branches]
    for name in constants[0] if constants else ():
        if all(name in each for each in constants):
            values = [repr(value) for each in constants for value in each[name]]
            if len(set(values)) == len(values):
                return name
    return None


def _constants(schema: Any) -> dict[str, list[Any]]:
    properties = schema.get("properties") if isinstance(schema, dict) and schema.get("type") == "object" else None
    found = {}
    for name, each in properties.items() if isinstance(properties, dict) else ():
        if isinstance(each, dict) and ("const" in each or isinstance(each.get("enum"), list)):
            found[name] = [each["const"]] if "const" in each else each["enum"]
    return found


def resolved(root: Schema, schema: Any) -> Any:
    """What a schema's `$ref` points to in `root`, None if that is missing, or else the schema itself."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return schema
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list) and re.fullmatch(r"[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def without_unlisted_keys(root: Schema) -> Schema:
    """A tool's schema, closed. JSON Schema allows further keys by default, but the function would not take them."""
    composed = False

    def find_composition(schema: Schema) -> Schema:
        nonlocal composed
        parts = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
        composed |= parts + len(schema.keys() & {"$ref", "anyOf", "oneOf", "properties"}) > 1
        return schema

    def close(schema: Schema, *, even_if_empty: bool = False) -> Schema:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)) or schema.keys() & _OTHER_SOURCES_OF_KEYS:
            return schema
        if not (properties or even_if_empty):  # the usual way to write a free-form object
            return schema
        listed = properties | {key: True for key in map(str, required) if key not in properties}
        return schema | {"properties": listed, "additionalProperties": False}

    rewritten(root, find_composition)
    # An object whose keys come from several subschemas would be emptied by closing each of them.
    return close(root if composed else rewritten(root, close), even_if_empty=True)
