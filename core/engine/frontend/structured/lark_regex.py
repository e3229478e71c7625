"""A Lark grammar without recursion, as one regular expression.

A custom tool's free text travels in a JSON string, and only a `pattern` can constrain the inside of one.
"""

import json
import re

_LONGEST = 2**17
_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|//[^\n]*|\#[^\n]*|\n\s*(?=\|)|->[ \t]*\w+)
    |"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[imsux]*|~\s*\d+(?:\s*\.\.\s*\d+)?|\{\d*,?\d*\}
    |%?[A-Za-z_][\w-]*(?:\.\w+)?|\.\.|[\n:|()\[\]?*+!,]""",
    re.VERBOSE,
)
_UNSIGNED = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+"},
    **{"NUMBER": _UNSIGNED, "SIGNED_NUMBER": f"[+-]?{_UNSIGNED}", "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"'},
    **{"LETTER": "[a-zA-Z]", "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "WORD": "[a-zA-Z]+"},
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
}


def lark_to_regex(grammar: str) -> str:
    """Raises ValueError, with the cause, for a grammar that is recursive or that it cannot read."""
    try:
        return _Converter(grammar).regex()
    except RecursionError:
        raise ValueError("it nests too deeply") from None


class _Converter:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._ignored: list[list[str]] = []
        self._done: dict[str, str | None] = {}
        self._gap = ""
        for line in _lines(grammar):
            line = line[1:] if line[0] in ("?", "!") else line
            if line[:1] == ["%ignore"]:
                self._ignored.append(line[1:])
            elif line[1:2] == [":"]:
                self._bodies[line[0].partition(".")[0]] = line[2:]
            elif line[:1] != ["%import"]:
                raise ValueError(f"cannot read the line {' '.join(line)[:60]!r}")

    def regex(self) -> str:
        if self._ignored:
            self._gap = f"(?:{'|'.join(self._choice(body[::-1], '') for body in self._ignored)})*"
        start = self._symbol("start")
        return f"{self._gap}(?:{start})" if self._gap else start

    def _symbol(self, name: str) -> str:
        if name not in self._bodies:
            if name not in _COMMON:
                raise ValueError(f"{name!r} is not defined")
            return _COMMON[name]
        if name not in self._done:
            self._done[name] = None
            tokens = self._bodies[name][::-1]
            self._done[name] = self._choice(tokens, "" if name.isupper() else self._gap)
            if tokens:
                raise ValueError(f"{name!r} has a stray {tokens[-1]!r}")
        regex = self._done[name]
        if regex is None:
            raise ValueError(f"{name!r} refers to itself; write the repetition with * or +")
        return regex

    def _choice(self, tokens: list[str], gap: str) -> str:
        """Reads alternatives from the end of `tokens`. `gap` is what may follow each terminal."""
        regex = ""
        while tokens and tokens[-1] not in (")", "]"):
            token = tokens.pop()
            if token in ("|", "?", "*", "+") or token[0] == "{":
                regex += token.replace("{,", "{0,")
            elif token[0] == "~":
                regex += "{" + ",".join(re.findall(r"\d+", token)) + "}"
            else:
                regex += self._atom(token, tokens, gap)
            if len(regex) > _LONGEST:
                raise ValueError("it is too large")
        return regex

    def _atom(self, token: str, tokens: list[str], gap: str) -> str:
        if token in ("(", "["):
            inner = self._choice(tokens, gap)
            if not tokens:
                raise ValueError(f"a {token} is not closed")
            tokens.pop()
            return f"(?:{inner})" if token == "(" else f"(?:(?:{inner})?)"
        if token[0] == "/":
            body, _, flags = token[1:].rpartition("/")
            regex = f"(?{flags}:{body})"
        elif token[0] == '"' and tokens[-1:] == [".."] and len(tokens) > 1:
            tokens.pop()
            regex = f"[{_literal(token)}-{_literal(tokens.pop())}]"
        elif token[0] == '"':
            regex = f"(?{'i' * token.endswith('i')}:{_literal(token)})"
        else:
            regex = f"(?:{self._symbol(token)})"
            gap = gap if token.isupper() else ""
        return f"(?:{regex}{gap})" if gap else regex


def _lines(grammar: str) -> list[list[str]]:
    lines: list[list[str]] = [[]]
    at = 0
    while at < len(grammar):
        found = _TOKEN.match(grammar, at)
        if not found:
            raise ValueError(f"cannot read {grammar[at : at + 20]!r}")
        at = found.end()
        if found[0] == "\n":
            lines.append([])
        elif not found["skip"]:
            lines[-1].append(found[0])
    return [line for line in lines if line]


def _literal(token: str) -> str:
    text = str(json.loads(token.removesuffix("i")))
    return "".join(f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)
