"""`engine doctor`: what a bug report needs, and what is known to be wrong here. Exits with 1 if anything is."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.utils.version import __version__

if TYPE_CHECKING:
    from engine.platform.registry import Registry
    from engine.platform.survey import Survey

Report = dict[str, list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(arguments: argparse.Namespace) -> None:
    report = diagnose()
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for title, lines in report.items():
            for index, line in enumerate(lines or ["none"]):
                print(f"{'' if index else title:<12}{line}")
    if report["Problems"]:
        sys.exit(1)


def diagnose() -> Report:
    """The findings on this machine, by title."""
    try:
        from engine.platform.registry import Registry
        from engine.platform.survey import take_survey
    except (ImportError, OSError) as error:  # most often one of PyTorch's shared libraries
        problem = f"PyTorch or another library does not load: {error}. Install it again."
        return {"engine": [__version__], "Problems": [problem]}
    return examine(take_survey(), Registry.load())


def examine(survey: "Survey", registry: "Registry") -> Report:
    from engine.platform.placement import place
    from engine.platform.registry import REFERENCE
    from engine.platform.survey import bad_combinations, cautions

    machine, picked = survey.machine, []
    problems = [f"Plugin {name} was skipped: {why}. Install it again." for name, why in registry.skipped.items()]
    try:
        placement = place(machine, registry)
        name = placement.family.name if placement.family else REFERENCE
        picked = [f"{name} for {placement.target.name} ({placement.target.arch})", *placement.notes]
    except EngineError as error:
        problems.append(str(error))
    hives: dict[int, list[str]] = {}
    for index, card in enumerate(machine.driver_gpus):
        hives.setdefault(card.hive, []).append(str(index))
    build = f"{survey.torch}, a {machine.torch_build} build" + (f" for {survey.runtime}" if survey.runtime else "")
    return {
        "engine": [__version__],
        "System": [survey.system, *([f"amdgpu {survey.driver}"] if survey.driver else [])],
        "PyTorch": [build, *([f"with code for {' '.join(survey.torch_archs)}"] if survey.torch_archs else [])],
        "Triton": [f"{name} {version}" for name, version in survey.tritons.items()],
        "Libraries": [", ".join(f"{name} {version}" for name, version in survey.libraries.items())],
        "GPUs": [
            f"{index}: {gpu.name} ({gpu.arch}), {gpu.compute_units} compute units, {size(gpu.memory_bytes)}"
            for index, gpu in enumerate(machine.gpus)
        ],
        "AMD cards": [
            f"{index}: {card.arch}, firmware {card.firmware}"
            + (f", cannot open {' or '.join(card.denied)}" if card.denied else "")
            for index, card in enumerate(machine.driver_gpus)
        ],
        "Links": [f"{'XGMI' if hive else 'PCIe only'}: cards {', '.join(cards)}" for hive, cards in hives.items()],
        "Plugins": [", ".join(f"{plugin.name} {plugin.version}" for plugin in registry.plugins.values())],
        "Picked": picked,
        "Variables": [f"{name}={value}" for name, value in survey.variables.items()],
        "Cautions": list(cautions(survey)),
        "Problems": [*problems, *bad_combinations(survey)],
    }
