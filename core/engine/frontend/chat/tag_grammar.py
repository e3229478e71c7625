"""The grammar of a call's arguments in tags. llguidance enforces JSON values; bare strings get regular expressions."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import regex_to_lark

from engine.frontend.chat.lark import ANY_BYTES, ANYTHING, Lark, quoted, without
from engine.frontend.chat.tags import KEY, tag_markers
from engine.frontend.chat.values import Branch, branches, constants, listed, properties, schemas_of, types
from engine.frontend.structured.schemas import Schema, resolved, rewritten
from engine.spec.formats import ToolFormat

_LOGIC = {"not", "if"}
_ON_OBJECTS = {"dependencies", "dependentRequired", "dependentSchemas", "maxProperties", "minProperties"}
_ON_OBJECTS |= {"patternProperties", "propertyNames", "unevaluatedProperties", "const", "enum"}
_ON_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum"}
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_IN_URI = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})*",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}
_REGEX_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


class TagGrammar:
    """The rules for one tool. Arguments come in the schema's order. What cannot be enforced raises ValueError."""

    def __init__(self, lark: Lark, form: ToolFormat, schema: Schema, *, lenient: bool) -> None:
        self._lark, self._root, self._lenient = lark, schema, lenient
        self._before_key, self._before_value, self._after_value = form.argument_tags
        self._before_json = form.before_json
        enders = [form.tag_prefix or tag_markers(form)[1], form.tail.strip(), form.quote]
        self._text = lark.terminal(without(*filter(None, enders)))

    def arguments(self) -> str:
        options = [self._object(each) for each in branches(self._root, [self._root]) if "object" in types(each)]
        if not (possible := [each for each in options if each is not None]):
            raise ValueError("no arguments that tags can carry satisfy it")
        return self._lark.rule(" | ".join(each or '""' for each in possible))

    def _object(self, branch: Branch) -> str | None:
        """The expression for one branch's arguments. None if a required one can have no value."""
        keys = self._keys(branch)
        parts = []
        for key, required in keys.items():
            self._lark.check_cost()  # each branch repeats the keys, and each key the definitions that it uses
            argument = self._argument(quoted(key), schemas_of(branch, key)) if re.fullmatch(KEY, key) else None
            if argument:
                parts.append(argument if required else f"{argument}?")
            elif required:
                return None
        if other := self._argument(self._other_keys(KEY, keys), schemas_of(branch, None)):
            parts.append(f"{other}*")
        return " ".join(parts)

    def _keys(self, branch: Branch) -> dict[str, bool]:
        """The keys that an object's branch names, and whether each is required."""
        self._lark.check_cost()
        self._cannot_enforce(branch, _ON_OBJECTS | _LOGIC)
        keys = {key: False for each in branch for key in properties(each)}
        return keys | {str(key): True for each in branch for key in listed(each, "required")}

    def _other_keys(self, pattern: str, keys: Collection[str]) -> str:
        return _regex(pattern) + (f" & ~({' | '.join(map(quoted, keys))})" if keys else "")

    def _argument(self, key: str, schemas: list[Any]) -> str | None:
        lark, found = self._lark, branches(self._root, schemas)
        typed = self._before_json != self._before_value  # the tags tell a string from JSON
        if typed:
            texts = [" & ".join(self._string_conditions(each)) for each in found if "string" in types(each)]
        else:
            texts = list(self._bare_values(found))
        values = {self._before_value: [lark.followed_by(text, self._after_value) for text in texts]}
        kinds = set[str]().union(*map(types, found))
        # If anything goes, untyped bare text covers JSON too.
        if kinds - {"string"} and (typed or not any(map(_is_free, found))):
            schema = self._standalone([*schemas, {"type": sorted(kinds - {"string"})}])
            as_json = f"{lark.json(schema, lenient=self._lenient)} {lark.spell(self._after_value)}"
            values.setdefault(self._before_json, []).append(as_json)
        options = [f"{lark.followed_by(key, tag)} ({' | '.join(own)})" for tag, own in values.items() if own]
        return lark.rule(f"{lark.spell(self._before_key)} ({' | '.join(options)})") if options else None

    def _bare_values(self, found: list[Branch]) -> Iterator[str]:
        """Terminals for the strings that a value may be, and for Python's spelling of booleans and null."""
        if any(map(_is_free, found)):
            yield self._text
            return
        # A string must not be read back as a value of another type, which its schema might not allow.
        starts = set()
        for branch in found:
            kinds = types(branch)
            starts |= {start for kind, start in (("object", "{"), ("array", r"\[")) if kind in kinds}
            if "number" in kinds and any(each.keys() & _ON_NUMBERS for each in branch):
                starts.add(r"\-0-9")
            if constants(branch) is None and not any(each.keys() & _LOGIC for each in branch):
                yield from ['"True" | "False"'] * ("boolean" in kinds) + ['"None"'] * ("null" in kinds)
        for branch in found:
            if "string" not in types(branch):
                continue
            conditions = list(self._string_conditions(branch))
            if starts and constants(branch) is None:
                conditions.append(rf"~(/\s*[{''.join(sorted(starts))}]/ {ANY_BYTES})")
            yield " & ".join(conditions)

    def _string_conditions(self, branch: Branch) -> Iterator[str]:
        self._cannot_enforce(branch, _LOGIC)
        yield self._text
        if (values := constants(branch)) is not None:
            yield f"({' | '.join(quoted(each) for each in values if isinstance(each, str))})"
        for schema in branch:
            least, most = schema.get("minLength", 0), schema.get("maxLength")
            if not (isinstance(least, int) and isinstance(most, int | None)):
                raise ValueError("minLength and maxLength must be whole numbers")
            if least or most is not None:
                yield f"/(?s:.{{{least},{'' if most is None else most}}})/"
            if str(schema.get("format")) in _FORMATS:
                yield _regex(_FORMATS[schema["format"]])
            else:
                self._cannot_enforce([schema], {"format"})
            if search := _search(str(schema.get("pattern", ""))):
                yield search
            elif schema.get("pattern"):
                self._cannot_enforce([schema], {"pattern"})

    def _cannot_enforce(self, branch: Branch, keywords: set[str]) -> None:
        if not self._lenient and (used := sorted(key for each in branch for key in each.keys() & keywords)):
            raise ValueError(f"one `{used[0]}` in it is of a kind, or in a place, that is not supported")

    def _standalone(self, schemas: list[Any]) -> Schema:
        """A schema for all of these at once, with the parts of the tool's schema that they refer to."""
        numbers: dict[str, int] = {}
        targets: list[Any] = []

        def renumber(schema: Schema) -> Schema:
            if "$ref" not in schema:
                return schema
            reference = str(schema["$ref"])
            if reference not in numbers:
                if (target := resolved(self._root, schema)) is None or target is schema:
                    raise ValueError(f"$ref {reference[:64]!r} points to nothing in it")
                numbers[reference] = len(targets)
                targets.append(target)
            return schema | {"$ref": f"#/$defs/{numbers[reference]}"}

        whole: Schema = rewritten({"allOf": [each for each in schemas if each is not True]}, renumber)
        # `targets` grows on the way.
        return whole | {"$defs": {str(number): rewritten(each, renumber) for number, each in enumerate(targets)}}


def _is_free(branch: Branch) -> bool:
    """Whether it allows any value."""
    annotations = {"$ref", "allOf", "anyOf", "oneOf", "default", "description", "examples", "title"}
    return all(each.keys() <= annotations for each in branch)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _search(pattern: str) -> str | None:
    """A terminal for the texts in which the pattern is found. None if it is empty, or has an anchor in its middle."""
    options: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            options.append([])
        else:
            options[-1].append(part)
    terminals = []
    for parts in options:
        at_start, at_end = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = parts[at_start : len(parts) - at_end]
        if not pattern or "^" in inner or "$" in inner:
            return None
        found = _regex("(?:" + "".join(inner) + ")")
        terminals.append(f"{ANYTHING * (not at_start)} {found} {ANYTHING * (not at_end)}")
    return f"({' | '.join(terminals)})"
