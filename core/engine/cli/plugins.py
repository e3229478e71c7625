"""`engine plugins`: what is installed, and what would be picked here."""

import argparse
import json
import sys
from typing import Any

from engine.utils.console import log
from engine.utils.errors import EngineError

_OFFERS = ("cards", "models", "ops", "weight_formats", "drafters")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", metavar="NAME", help="Take that plugin through the conformance kit.")
    levels = ("interpreted", "compiled", "run")
    parser.add_argument("--level", action="append", choices=levels, help="Of the test. Repeatable. Default: all.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.test:
        from engine.planner.kit.report import show_outcomes

        sys.exit(not show_outcomes(arguments.test, arguments.level, as_json=arguments.json))
    if arguments.level:
        raise EngineError("--level belongs to a test. Add --test NAME.")
    show_plugins(as_json=arguments.json)


def show_plugins(*, as_json: bool) -> None:
    # These import torch.
    from engine.platform.machine import detect
    from engine.platform.placement import place
    from engine.platform.registry import REFERENCE, Registry

    registry, picked = Registry.load(), None
    try:
        placement = place(detect(), registry)
        picked = placement.family.name if placement.family else REFERENCE
        summary = " ".join(
            [f"Picked {picked} for {placement.target.name} ({placement.target.arch}).", *placement.notes]
        )
    except EngineError as error:
        summary = f"None can be picked. {error}"
    rows: list[dict[str, Any]] = [
        {
            "name": plugin.name,
            "version": plugin.version,
            "archs": list(plugin.family.archs) if plugin.family else [],
            "cards": [card.name for card in plugin.family.cards] if plugin.family else [],
            "models": [architecture.name for architecture in plugin.architectures if not architecture.refusal],
            "ops": list(dict.fromkeys(op.name for op in plugin.ops)),
            "weight_formats": [method.name for method in plugin.weight_formats],
            "drafters": [method.name for method in plugin.drafters],
            "picked": plugin.name == picked,
            "skipped": None,
        }
        for plugin in registry.plugins.values()
    ]
    rows += [
        {"name": name, "version": "", "archs": [], **{key: [] for key in _OFFERS}, "picked": False, "skipped": reason}
        for name, reason in registry.skipped.items()
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        if picked is None:
            log.warning("%s", summary)
        return
    for row in rows:
        detail = (
            f"skipped: {row['skipped']}" if row["skipped"] else ", ".join(name for key in _OFFERS for name in row[key])
        )
        mark, archs = "*" if row["picked"] else " ", ",".join(row["archs"]) or "any"
        print(f"{mark} {row['name']:<12} {row['version']:<7} {archs:<8} {detail}".rstrip())
    print(f"\n{summary}")
