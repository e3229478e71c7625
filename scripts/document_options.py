"""Writes docs/options.md from the options' definition. A test checks that it is current."""

import textwrap
from pathlib import Path

from engine.cli.parsing.fields import ENGINE_FIELDS, SERVER_FIELDS, Field
from engine.config.vllm_flags import UNSUPPORTED, flag

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
_OPENING = """\
# Options

<!-- Written by scripts/document_options.py from core/engine/config. -->

Each is a flag of `engine serve` and a key in a [`--config` file](serving.md#options). The engine's are also arguments
of `LLM(...)`, with underscores. A switch is turned off with `--no-`, as in `--no-enable-prefix-caching`.
"""


def _table(fields: list[Field]) -> str:
    rows = ["| Flag | Takes | Meaning |", "|---|---|---|"]
    for field in fields:
        takes = field.form.expected.partition(", such as")[0] if field.form.placeholder else ""
        rows.append(f"| {', '.join(f'`{name}`' for name in field.flags)} | {takes} | {field.describe(field.default)} |")
    return "\n".join(rows)


def _unsupported(*, refused: bool) -> str:
    groups: dict[str, list[str]] = {}
    for name, option in UNSUPPORTED.items():
        if option.refused == refused:
            unless = f" (but for {' or '.join(option.harmless)})" if any(option.harmless) else ""
            groups.setdefault(option.reason, []).append(f"`{flag(name)}`{unless}")
    items = [f"- {'' if refused else 'As '}{reason}: {', '.join(names)}." for reason, names in groups.items()]
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)


def page() -> str:
    sections = [
        f"## Engine\n\n{_table(ENGINE_FIELDS)}",
        f"## Server\n\n{_table(SERVER_FIELDS)}",
        "## vLLM's flags that have no effect\n\nEach is accepted, with one line in the log.",
        _unsupported(refused=False),
        "## vLLM's flags that are refused\n\nIgnoring one would change results or security. Turned off, each is "
        "accepted; so is `--headless` on any host but the first.",
        _unsupported(refused=True),
    ]
    return _OPENING + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
