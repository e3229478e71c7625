"""The grammar of a call's arguments in a format with a `tag_prefix`: nested elements around bare scalars."""

import re
from collections.abc import Iterator
from typing import Any

from engine.frontend.chat.calls import ITEM
from engine.frontend.chat.lark import Lark, quoted
from engine.frontend.chat.quoted_grammar import QuotedGrammar
from engine.frontend.chat.tags import KEY, tag_markers
from engine.frontend.chat.values import Branch, branches, of_empty_element, schemas_of, types
from engine.frontend.structured.schemas import Schema
from engine.spec.formats import ToolFormat

_KEY = KEY.replace("[^", "[^/", 1)  # a slash would make its tag a closing one


class NestedGrammar(QuotedGrammar):
    """The rules for one tool. Keys come in the schema's order.

    A value's rule reaches as far as the name in its closing tag. It allows only what the parser reads back as valid.
    """

    def __init__(self, lark: Lark, form: ToolFormat, schema: Schema, *, lenient: bool) -> None:
        super().__init__(lark, form, schema, lenient=lenient)
        self._opener, self._closer = tag_markers(form)
        # Elements with these names would be read as the call's own tags.
        self._reserved = [re.sub(r".*</|>", "", each.strip()) for each in (form.end, form.section[1]) if each]

    def arguments(self) -> str:
        found = [each for each in branches(self._root, [self._root]) if "object" in types(each)]
        options = [self._members(each, self._reserved, may_be_empty=True) for each in found]
        self._write_values()
        if not (possible := [each for each in options if each]):
            raise ValueError("no arguments that tags can carry satisfy it")
        return self._lark.rule(" | ".join(possible))

    def _options(self, schemas: list[Any], found: list[Branch]) -> Iterator[str]:
        lark = self._lark
        closer = lark.spell(self._closer)
        kinds = set[str]().union(*map(types, found))
        empty = of_empty_element(kinds)
        yield from (lark.followed_by(text, self._closer) for text in self._bare_values(found))
        if scalars := self._scalars(schemas, found):
            yield f"{scalars} {closer}"
        unusable = [*self._reserved, ITEM] if "array" in kinds else self._reserved
        for branch in found:
            if "array" in types(branch) and (items := self._list(branch, may_be_empty=empty == "array")):
                yield f"{items} {closer}"
            if "object" in types(branch) and (own := self._members(branch, unusable, may_be_empty=empty == "object")):
                yield f"{own} {closer}"

    def _element(self, key: str, value: str) -> str:
        name = self._lark.followed_by(key, ">")
        return self._lark.rule(f"{self._lark.spell(self._opener)} {name} {value} {name}")

    def _list(self, branch: Branch, *, may_be_empty: bool) -> str | None:
        self._cannot_enforce(branch, {"const", "enum"})
        item, least, most = self._items(branch)
        if not item:
            return '""' if may_be_empty and not least else None
        least = least if may_be_empty else max(least, 1)
        return f"{self._element(quoted(ITEM), item)}{{{least},{'' if most is None else most}}}"

    def _members(self, branch: Branch, unusable: list[str], *, may_be_empty: bool) -> str | None:
        lark, keys = self._lark, self._keys(branch)
        # From the last key back: the members from here on, and the same if there must be at least one.
        rest, some = '""', None
        if other := self._value(schemas_of(branch, None)):
            element = self._element(self._other_keys(_KEY, [*keys, *unusable]), other)
            rest, some = lark.rule(f"{element}*"), lark.rule(f"{element}+")
        for key, required in reversed(keys.items()):
            lark.check_cost()
            value = self._value(schemas_of(branch, key)) if re.fullmatch(_KEY, key) and key not in unusable else None
            if not value:
                if required:
                    return None
                continue
            given = f"{self._element(quoted(key), value)} {rest}"
            some = lark.rule(given if required or not some else f"{given} | {some}")
            rest = lark.rule(given if required else f"{given} | {rest}")
        return rest if may_be_empty else some
