"""`engine report`: tests and measures this machine's GPUs without a model, and writes one file to send in."""

import argparse
import sys
from pathlib import Path

from engine.cli.reporting.run import PARTS, write_report
from engine.utils.errors import EngineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Path("engine-report.json")
    parser.add_argument("--output", "-o", type=Path, default=default, metavar="FILE", help=f"Default: {default}.")
    parser.add_argument("--only", action="append", choices=PARTS, help="Repeatable. Default: all parts.")
    parser.add_argument("--quick", action="store_true", help="A few cases of each part, to see that it works.")
    parser.add_argument("--minutes", type=float, default=14, metavar="N", help="The time limit. Default: 14.")
    parser.add_argument("--plugin", metavar="NAME", help="Use that family's kernels, as in `engine serve`.")
    parser.add_argument("--device", choices=("auto", "cpu"), default="auto", help="Default: auto.")


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.minutes <= 24 * 60:
        raise EngineError("--minutes must be more than 0, and at most a day.")
    parts = [part for part in PARTS if part in (arguments.only or PARTS)]
    settings = {"plugin": arguments.plugin, "on_cpu": arguments.device == "cpu", "quick": arguments.quick}
    sys.exit(not write_report(arguments.output, parts, 60 * arguments.minutes, **settings))
