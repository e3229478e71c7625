"""An argument parser that takes vLLM's spellings, and whose errors are one line."""

import argparse
import contextlib
import difflib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation would stop working when a later flag starts the same way.
        super().__init__(allow_abbrev=False, **settings)

    def parse(self, words: Sequence[str], **known: Any) -> argparse.Namespace:
        arguments, left = self.parse_known_args(self._respell(words), argparse.Namespace(**known))
        # An unknown flag's value may have been taken for the model, so flags are blamed first.
        for word in left:
            if word.startswith("-"):
                self.refuse("flag", word.partition("=")[0], self._option_string_actions)
        if left:
            self.error(f"{left[0]!r} belongs to no flag.")
        return arguments

    def _respell(self, words: Sequence[str]) -> list[str]:
        """Underscores become dashes, and `--flag.key value` joins the flag's JSON."""
        spelled: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        remaining = iter(words)
        for word in remaining:
            name, equals, value = word.partition("=")
            flag, *keys = name.split(".")
            flag = flag.replace("_", "-")
            if flag not in self._option_string_actions:
                spelled.append(word)
            elif not keys:
                spelled.append(flag + equals + value)
            else:
                value = value if equals else next(remaining, "")
                if not value:
                    self.error(f"{name} needs a value.")
                _put(objects.setdefault(flag, {}), keys, value)
        if both := objects.keys() & {word.partition("=")[0] for word in spelled}:
            self.error(f"{both.pop()} is given both whole and key by key. Choose one way.")
        return spelled + [f"{flag}={json.dumps(values)}" for flag, values in objects.items()]

    def refuse(self, kind: str, name: str, names: Iterable[str]) -> NoReturn:
        nearest = difflib.get_close_matches(name, list(names), n=1)
        self.error(f"Unknown {kind} {name}." + (f" Did you mean {nearest[0]}?" if nearest else ""))

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"{self.prog}: {message}{stop} See `{self.prog} --help`.\n")


def _put(values: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[keys[-1]] = text
    with contextlib.suppress(ValueError):
        values[keys[-1]] = json.loads(text.lower() if text in ("True", "False") else text)
