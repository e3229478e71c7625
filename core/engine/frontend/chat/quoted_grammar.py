"""The grammar of a call's arguments in a format with a `quote`. Of their values, only scalars are JSON."""

import re
from collections.abc import Iterator
from typing import Any

from engine.frontend.chat.calls import write_quoted
from engine.frontend.chat.lark import Lark, quoted
from engine.frontend.chat.tag_grammar import TagGrammar
from engine.frontend.chat.values import Branch, branches, constants, schemas_of, types
from engine.frontend.structured.schemas import Schema
from engine.spec.formats import ToolFormat

_KEY = r'[^\s<>":,{}\[\]](?:[^\n<>":,{}\[\]]{0,254}[^\s<>":,{}\[\]])?'
_ON_ARRAYS = {"contains", "if", "not", "prefixItems", "unevaluatedItems", "uniqueItems"}


class QuotedGrammar(TagGrammar):
    """The rules for one tool. Keys come in alphabetical order, as the templates show them."""

    def __init__(self, lark: Lark, form: ToolFormat, schema: Schema, *, lenient: bool) -> None:
        super().__init__(lark, form, schema, lenient=lenient)
        self._quote = form.quote
        self._rules: dict[frozenset[int], str | None] = {}
        self._unwritten: list[tuple[str, list[Any], list[Branch]]] = []

    def arguments(self) -> str:
        whole = self._value([self._root])
        self._write_values()
        if not whole:
            raise ValueError("it allows no object")
        return whole

    def _write_values(self) -> None:
        for name, schemas, found in self._unwritten:  # which grows on the way
            self._lark.check_cost()
            if not (options := list(self._options(schemas, found))):
                raise ValueError("a part of it allows no value that the format can carry")
            self._lark.complete(name, " | ".join(options))

    def _value(self, schemas: list[Any]) -> str | None:
        """The rule for a value that satisfies all of these, to be written later. None if they leave it no type."""
        distinct = {id(each): each for each in schemas if each is not True}
        if (key := frozenset(distinct)) not in self._rules:
            self._lark.check_cost()
            self._rules[key] = None
            if found := [each for each in branches(self._root, list(distinct.values())) if types(each)]:
                name = self._rules[key] = self._lark.reserve()
                self._unwritten.append((name, schemas, found))
        return self._rules[key]

    def _scalars(self, schemas: list[Any], found: list[Branch]) -> str | None:
        """The rule for the numbers, booleans and null that a value may be."""
        if kinds := set[str]().union(*map(types, found)) & {"number", "boolean", "null"}:
            return self._lark.json(self._standalone([*schemas, {"type": sorted(kinds)}]), lenient=self._lenient)
        return None

    def _options(self, schemas: list[Any], found: list[Branch]) -> Iterator[str]:
        lark = self._lark
        if scalars := self._scalars(schemas, found):
            yield scalars
        for branch in found:
            kinds = types(branch)
            if "string" in kinds:
                text = " & ".join(self._string_conditions(branch))
                yield f"{lark.spell(self._quote)} {lark.followed_by(text, self._quote)}"
            if (values := constants(branch)) is not None:
                yield from (
                    lark.spell(write_quoted(each, self._quote)) for each in values if isinstance(each, list | dict)
                )
                continue
            if "array" in kinds and (array := self._array(branch)):
                yield array
            if "object" in kinds and (whole := self._object(branch)):
                yield whole

    def _items(self, branch: Branch) -> tuple[str | None, int, int | None]:
        """The rule for a list's values, or None if it can have none, and the least and the most of them."""
        self._cannot_enforce(branch, _ON_ARRAYS)
        lows, highs = ([each[key] for each in branch if key in each] for key in ("minItems", "maxItems"))
        if not all(isinstance(bound, int) for bound in lows + highs):
            raise ValueError("minItems and maxItems must be whole numbers")
        least, most = max([0, *lows]), min(highs, default=None)
        item = self._value([each.get("items", True) for each in branch if "prefixItems" not in each])
        return None if most is not None and most < max(least, 1) else item, least, most

    def _array(self, branch: Branch) -> str | None:
        item, least, most = self._items(branch)
        if not item:
            return None if least else '"[" "]"'
        further = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {further}){"" if least else "?"} "]"'

    def _object(self, branch: Branch) -> str | None:
        lark, keys = self._lark, self._keys(branch)
        # From the last key back: the members from here on, as the first in the object and after another.
        first = later = ""
        if other := self._value(schemas_of(branch, None)):
            member = f"{lark.followed_by(self._other_keys(_KEY, keys), ':')} {other}"
            later = lark.rule(f'("," {member})*')
            first = lark.rule(f"({member} {later})?")
        for key in sorted(keys, key=str.lower)[::-1]:
            lark.check_cost()
            value = self._value(schemas_of(branch, key)) if re.fullmatch(_KEY, key) else None
            if not value:
                if keys[key]:
                    return None
                continue
            member = f"{quoted(key + ':')} {value}"
            first = lark.rule(f"{member} {later}" if keys[key] else f"""{member} {later} | {first or '""'}""")
            later = lark.rule(f'("," {member}){"" if keys[key] else "?"} {later}')
        return f'"{{" {first} "}}"'
