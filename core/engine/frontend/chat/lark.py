"""Writes the rules of a grammar in llguidance's Lark."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

ANYTHING = "/(?s:.*)/"  # but no special token, so not the end of the reply either
# For use under `~`. With ANYTHING there and a large maxLength, llguidance runs out of fuel proving a complement empty.
ANY_BYTES = '("" | ~"")'
# As templates write it. With free whitespace, a weak model fills its whole reply with spaces.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 2**20
_MOST_SECONDS = 2


class Lark:
    """Builds one grammar. Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        """`markers` are those that are single tokens."""
        self.tokens = {text: token for token, text in markers.items()}
        words = ["{index}", *sorted(self.tokens, key=len, reverse=True)]
        self._words = re.compile(f"({'|'.join(map(re.escape, words))})")
        self._names: dict[tuple[str, str, str], str] = {}
        self._bodies: dict[str, str] = {}
        self._size = 0
        self._deadline = time.thread_time() + _MOST_SECONDS

    def check_cost(self) -> None:
        """Raises ValueError once the grammar is too large, or has taken too long to write."""
        if self._size > _MOST_CHARACTERS or time.thread_time() > self._deadline:
            raise ValueError("its grammar is too large")

    def finish(self, start: str) -> str:
        rules = [f"{name}{options}: {self._bodies.get(name, body)}" for (_, options, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *rules]) + "\n"

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", options, body)

    def reserve(self) -> str:
        """The name of a rule that may refer to itself. `complete` gives it its body."""
        return self._define("rule", "", f"reserved {len(self._names)}")

    def complete(self, name: str, body: str) -> None:
        self._bodies[name] = self.rule(body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", "", body)

    def _define(self, kind: str, options: str, body: str) -> str:
        if (kind, options, body) not in self._names:
            self._names[kind, options, body] = f"{kind}{len(self._names)}"
            self._size += len(body)
        return self._names[kind, options, body]

    def json(self, schema: Mapping[str, Any], *, lenient: bool) -> str:
        """`lenient` skips the keywords that llguidance cannot enforce."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': lenient}})}")

    def spell(self, text: str) -> str:
        """Fixed text, with its markers as tokens, and digits for `{index}`."""
        return " ".join(map(self._spell_word, filter(None, self._words.split(text))))

    def _spell_word(self, word: str) -> str:
        if word == "{index}":
            return "/[0-9]{1,4}/"
        return f"<[{self.tokens[word]}]>" if word in self.tokens else quoted(word)

    def followed_by(self, terminal: str, text: str) -> str:
        """A terminal and then fixed text. The lexer never backtracks, so they are one lexeme as far as a marker."""
        plain = self._words.split(text)[0]
        lexeme = self.terminal(f"({terminal}) {quoted(plain)}" if plain else terminal)
        return f"{lexeme} {self.spell(text[len(plain) :])}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(*texts: str) -> str:
    """A terminal for any text that holds none of these."""
    return f"{ANYTHING} & ~({ANY_BYTES} ({' | '.join(map(quoted, texts))}) {ANY_BYTES})" if texts else ANYTHING
