"""Types for bare values. A format with tags writes the string "1" and the number 1 alike, so the schema decides."""

import ast
import contextlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import msgspec

from engine.frontend.structured.schemas import Schema, resolved

Branch = list[Schema]
"""One way to satisfy a schema: all of these at once, leaving out their `$ref`, `allOf`, `anyOf` and `oneOf`."""

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ANY_TYPE = frozenset({*_TYPES.values(), "null"})
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_MOST_SUBSCHEMAS = 1000  # the parser runs in the event loop. A hundred constants count as one
_DEEPEST = 32
_LONGEST_LITERAL = 4096
# Python warns about other escapes.
_QUIET_LITERAL = re.compile(r"[\[{](?:[^\\]|\\[\\'\"nrt])*+")


def branches(root: Schema, schemas: Sequence[Any]) -> list[Branch]:
    """The ways to satisfy all of `schemas`. Raises ValueError for a reference to nothing, or too many ways."""
    budget = _MOST_SUBSCHEMAS

    def spend(count: int, depth: int) -> None:
        nonlocal budget
        budget -= count
        if budget < 0 or depth > _DEEPEST:
            raise ValueError("its unions and references are too many or too deep")

    def both(first: list[Branch], second: list[Branch]) -> list[Branch]:
        spend(len(first) * len(second), 0)
        return [one + other for one in first for other in second]

    def expand(schema: Any, depth: int) -> list[Branch]:
        spend(1, depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        spend((len(listed(schema, "enum")) + len(listed(schema, "type"))) // 100, depth)
        found = [[schema]]
        if "$ref" in schema:
            if (target := resolved(root, schema)) is None or target is schema:
                raise ValueError(f"$ref {str(schema['$ref'])[:64]!r} points to nothing in it")
            found = both(found, expand(target, depth + 1))
        for part in listed(schema, "allOf"):
            found = both(found, expand(part, depth + 1))
        for options in filter(None, (listed(schema, "anyOf"), listed(schema, "oneOf"))):
            found = both(found, [branch for option in options for branch in expand(option, depth + 1)])
        return found

    return expand({"allOf": list(schemas)}, 0)


def listed(schema: Schema, key: str) -> list[Any]:
    """A keyword's list. The schema of a tool that is not strict may hold anything."""
    value = schema.get(key)
    return value if isinstance(value, list) else []


def properties(schema: Schema) -> Schema:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}


def schemas_of(branch: Branch, key: str | None) -> list[Any]:
    """The schemas that an object's branch has for a key, or with None, for those that it does not list."""
    others = (True if each.get("patternProperties") else each.get("additionalProperties", True) for each in branch)
    return [
        other if key is None else properties(each).get(key, other) for each, other in zip(branch, others, strict=True)
    ]


def constants(branch: Branch) -> list[Any] | None:
    """The values that `enum` and `const` allow. None if it has neither."""
    lists = [each["enum"] for each in branch if isinstance(each.get("enum"), list)]
    lists += [[each["const"]] for each in branch if "const" in each]
    others = [set(map(repr, each)) for each in lists[1:]]
    return [value for value in lists[0] if all(repr(value) in each for each in others)] if lists else None


def types(branch: Branch) -> set[str]:
    """The JSON types that it allows. An integer counts as a number."""
    allowed = set(ANY_TYPE)
    for schema in branch:
        names = [schema["type"]] if isinstance(schema.get("type"), str) else listed(schema, "type")
        if known := {"number" if name == "integer" else str(name) for name in names} & ANY_TYPE:
            allowed &= known
    if (values := constants(branch)) is not None:
        allowed &= set(map(_type_of, values))
    return allowed


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def of_empty_element(kinds: Container[str]) -> str:
    """The type that a nested element without content is read as, given those that its schema allows."""
    return next((kind for kind in ("string", "array", "object", "null") if kind in kinds), "string")


class ValueType:
    """What a tool's schema says of one value. If it says nothing, whatever parses as JSON is not a string."""

    def __init__(self, root: Any, schemas: Sequence[Any] | None = None) -> None:
        """The value satisfies one of `schemas`, which are parts of `root`. Without them, it is all the arguments."""
        self._root = root if isinstance(root, dict) else {}
        self._found: list[Branch] = []
        with contextlib.suppress(ValueError):
            self._found = branches(self._root, [self._root if schemas is None else {"anyOf": list(schemas)}])
        self.types = set[str]().union(*map(types, self._found)) or ANY_TYPE
        self._constants = [value for branch in self._found for value in constants(branch) or ()]

    def member(self, key: str) -> "ValueType":
        """The type of this object's value under a key."""
        objects = [branch for branch in self._found if "object" in types(branch)] or self._found
        naming = [branch for branch in objects if any(key in properties(each) for each in branch)]
        return ValueType(self._root, [{"allOf": schemas_of(each, key)} for each in naming or objects])

    def item(self, index: int) -> "ValueType":
        """The type of this list's value at an index."""
        lists = [branch for branch in self._found if "array" in types(branch)]
        return ValueType(self._root, [{"allOf": [_item_schema(each, index) for each in branch]} for branch in lists])

    def is_string(self, start: str) -> bool:
        """Whether every value that begins like this is a string."""
        if self.types == {"string"}:
            return True
        text = start.strip()
        return len(text) > len("false") and text[0] not in "{[-0123456789"

    def to_json(self, text: str) -> str:
        """A whole value as JSON. One that is of none of its types is passed on, for the client to refuse."""
        if self.types != {"string"} and text not in self._constants:
            for spelling in _spellings(text.strip()):
                with contextlib.suppress(ValueError, RecursionError):
                    kind = _type_of(msgspec.json.decode(spelling))
                    if kind != "string" and (kind in self.types or "string" not in self.types):
                        return spelling
        return json.dumps(text, ensure_ascii=False)


class StatedJson(ValueType):
    """The type of a value whose tags say that it is JSON. One that is not passes as a string."""

    def __init__(self) -> None:
        super().__init__(None)

    def is_string(self, start: str) -> bool:
        return False

    def to_json(self, text: str) -> str:
        with contextlib.suppress(ValueError, RecursionError):
            msgspec.json.decode(text)
            return text.strip()
        return super().to_json(text)


def _item_schema(schema: Schema, index: int) -> Any:
    first = listed(schema, "prefixItems")
    return first[index] if index < len(first) else schema.get("items", True)


def _spellings(text: str) -> Iterator[str]:
    """The text as JSON, then as Python: some of Qwen's templates show earlier values through `str`."""
    yield _WORDS.get(text.lower(), text)
    if len(text) <= _LONGEST_LITERAL and _QUIET_LITERAL.fullmatch(text):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            yield json.dumps(ast.literal_eval(text), ensure_ascii=False)
