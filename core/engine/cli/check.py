"""`engine check`: whether a model will start on a card, found out without the card."""

import argparse
import json
import sys
from pathlib import Path

from engine.cli.flags import add_serve_flags, engine_options, server_options
from engine.utils.errors import EngineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", required=True, metavar="CARD", help="Such as mi300x. `engine plugins` lists them.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="Write each kernel's assembly there.")
    add_serve_flags(parser)
    parser.usage = "%(prog)s MODEL --gpu CARD [options]"


def run(arguments: argparse.Namespace) -> None:
    options, settings = engine_options(arguments), server_options(arguments)
    if arguments.dump:
        try:
            arguments.dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EngineError(f"Cannot make {arguments.dump}: {error.strerror}. Give --dump another folder.") from None
    from engine.cli.checking import report
    from engine.cli.checking.findings import check

    findings = check(options, settings, arguments.gpu)
    if arguments.dump:
        report.dump(findings, arguments.dump)
    print(json.dumps(report.as_json(findings), indent=2) if arguments.json else report.as_text(findings))
    sys.exit(1 if findings.problem else 0)
