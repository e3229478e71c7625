"""`engine tune`: finds the fastest tiles for a model on the card that is here."""

import argparse

from engine.cli.flags import add_serve_flags, engine_options, server_options
from engine.utils.errors import EngineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="Steps away from each tile. Default: 2.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Just the operations whose line in the plan has it.")
    add_serve_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options, _ = engine_options(arguments), server_options(arguments)
    if arguments.rounds < 1:
        raise EngineError("--rounds must be at least 1.")
    from engine.planner.tuning.run import tune_model

    tune_model(options, arguments.rounds, arguments.only)
