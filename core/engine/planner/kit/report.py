"""What `engine plugins --test` prints."""

import json
from collections import Counter
from collections.abc import Sequence

import torch

from engine.planner.kit.levels import LEVELS, Outcome, examine
from engine.platform.registry import Registry
from engine.utils.version import __version__


def passes(outcomes: Sequence[Outcome]) -> bool:
    """Whether no case failed. A plugin that refused every case that it was offered has shown nothing, and fails too."""
    results = {each.result for each in outcomes}
    return "failed" not in results and ("passed" in results or "refused" not in results)


def show_outcomes(name: str, levels: Sequence[str] | None, *, as_json: bool) -> bool:
    """Runs the kit on a plugin and prints the outcomes. Returns whether it passes."""
    outcomes, plugin = examine(name, list(dict.fromkeys(levels or LEVELS))), Registry.load().plugins[name]
    versions = {"engine": __version__, name: plugin.version, "torch": str(torch.__version__)}
    versions |= {"compiler": plugin.toolchain.version} if plugin.toolchain else {}
    ok = passes(outcomes)
    if as_json:
        print(json.dumps({"ok": ok, "versions": versions, "outcomes": [each._asdict() for each in outcomes]}))
        return ok
    print(", ".join(f"{part} {version}" for part, version in versions.items()), end="\n\n")
    columns = list(dict.fromkeys((each.level, each.target) for each in outcomes))
    width = max(len(each.case) for each in outcomes) + 2
    print(" " * width + "".join(f"{level:<13}" for level, _ in columns).rstrip())
    for case in dict.fromkeys(each.case for each in outcomes):
        results = {(each.level, each.target): each.result for each in outcomes if each.case == case}
        print(f"{case:<{width}}" + "".join(f"{results.get(column, ''):<13}" for column in columns).rstrip())
    print()
    refusals = dict.fromkeys((each.case, each.detail) for each in outcomes if each.result == "refused")
    for reason, count in Counter(reason for _, reason in refusals).items():
        print(f"Refused, {count} of the cases: {reason or 'no hook of the plugin offered a kernel'}")
    failed = [each for each in outcomes if each.result == "failed"]
    for each in failed:
        print(f"FAILED, {each.level}: {each.case}: {each.detail}")
    for level, target in columns:
        own = [each for each in outcomes if (each.level, each.target) == (level, target)]
        tally = Counter(each.result for each in own)
        counts = ", ".join(f"{tally[result]} {result}" for result in sorted(tally))
        if all(each.result == "skipped" for each in own):
            print(f"{level}: skipped. {own[0].detail}")
        else:
            print(f"{level} ({target}): {counts}")
    if not ok and not failed:
        print("FAILED: it refused every case, so nothing was tested. Try it on specs of its own with engine.testing.")
    return ok
