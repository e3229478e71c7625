"""Lark grammars that force tool calls, or that let reasoning come before a structured answer."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from engine.frontend.chat.calls import layout
from engine.frontend.structured.schemas import enforceable, without_unlisted_keys
from engine.spec.formats import ReasoningFormat, ToolFormat

_ANYTHING = "/(?s:.*)/"  # but no special token, so not the end of the reply either
# As templates write it. With free whitespace, a weak model fills its whole reply with spaces.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Builds one Lark grammar. Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        self._tokens = {text: token for token, text in markers.items()}
        words = ["{index}", *sorted(self._tokens, key=len, reverse=True)]
        self._words = re.compile(f"({'|'.join(map(re.escape, words))})")
        self._rules: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + "\n"

    def nested(self, lark: str) -> str:
        return self._rule(f"%lark {{\n{lark}\n}}")

    def calls(
        self, form: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], strict: Container[str], *, many: bool
    ) -> str:
        """At least one call to these tools, by name. Only a strict one is refused for what cannot be enforced."""
        options = []
        for name, schema in schemas.items():
            before, after = layout(form, name)
            settings = {"type": "object", "x-guidance": _SPACING | {"lenient": name not in strict}}
            closed = enforceable(without_unlisted_keys(dict(schema)), lenient=name not in strict)
            arguments = self._rule(f"%json {json.dumps(closed | settings)}")
            options.append(f"{self._spell(before)} {arguments} {self._spell(after)}")
        call = self._rule(" | ".join(options))
        more = f"({self._spell(form.separator)} {call})*" if many and form.parallel else ""
        return self._rule(f"{self._spell(form.section[0])} {call} {more} {self._spell(form.section[1])}")

    def text_or_calls(self, form: ToolFormat, calls: str) -> str:
        if form.bare:
            return rf"(/\s*[^\s{{](?s:.*)/ | {calls})"
        opener = (form.section[0] or form.start).strip()
        if opener in self._tokens:
            return f"{_ANYTHING} {calls}?"
        # The text could hold the marker too, and then nothing would check what follows.
        free = self._terminal(f"{_ANYTHING} & ~({_ANYTHING} {_quoted(opener)} {_ANYTHING})")
        return f"({free} | {calls})"

    def after_reasoning(self, form: ReasoningFormat, answer: str, *, opened: bool, shortcut: Sequence[str] = ()) -> str:
        """Free reasoning, then `answer`. A rule in `shortcut` may end the reasoning without its marker."""
        end = form.end.strip()
        if end in self._tokens:
            ending = " | ".join([rf"{self._spell(end)} /\n{{1,2}}/? {answer}", *shortcut])
            # The reasoning may go on after a call, or one that the model only quotes would have to be its last word.
            quoted = "".join(f" ({rule} {_ANYTHING})*" for rule in shortcut)
            rest = f"{_ANYTHING}{quoted} ({ending})"
        else:
            rest = rf"{self._rule(f'{_ANYTHING} {_quoted(end)}', '[lazy]')} /\n{{1,2}}/? {answer}"
        return rest if opened else f"{self._spell(form.start.strip())} {rest} | {answer}"

    def opens_with_a_token(self, form: ToolFormat) -> bool:
        return not form.bare and (form.section[0] or form.start).strip() in self._tokens

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {body}")
        return f"TEXT{len(self._rules) - 1}"

    def _spell(self, text: str) -> str:
        return " ".join(
            "/[0-9]{1,4}/"
            if word == "{index}"
            else f"<[{self._tokens[word]}]>"
            if word in self._tokens
            else _quoted(word)
            for word in self._words.split(text)
            if word
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
