"""An argument parser that takes vLLM's spellings, and whose errors are one line."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation would stop working when a later flag starts the same way.
        super().__init__(allow_abbrev=False, **settings)

    def parse(self, words: Sequence[str], **known: Any) -> argparse.Namespace:
        arguments, left = self.parse_known_args([_with_dashes(word) for word in words], argparse.Namespace(**known))
        # An unknown flag's value may have been taken for the model, so flags are blamed first.
        for word in left:
            if word.startswith("-"):
                self.refuse("flag", word.partition("=")[0], self._option_string_actions)
        if left:
            self.error(f"{left[0]!r} belongs to no flag.")
        return arguments

    def refuse(self, kind: str, name: str, names: Iterable[str]) -> NoReturn:
        nearest = difflib.get_close_matches(name, list(names), n=1)
        self.error(f"Unknown {kind} {name}." + (f" Did you mean {nearest[0]}?" if nearest else ""))

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"{self.prog}: {message}{stop} See `{self.prog} --help`.\n")


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
