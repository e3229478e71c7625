"""The `engine` command. Each subcommand is a module here with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from engine.cli.parsing.parser import Parser
from engine.utils.errors import EngineError
from engine.utils.process import quieten_collector
from engine.utils.version import __version__

# Only the module that is asked for is imported. It should leave slow imports to `run`, so that --help is quick.
COMMANDS = {
    "serve": "Serve a model over OpenAI's HTTP API.",
    "run-batch": "Answer a file of requests in OpenAI's batch format, without a server.",
    "check": "Say whether a model will start on a card, and compile its kernels, without the card.",
    "tune": "Find the fastest tiles for a model on this card.",
    "chat": "Talk to a running server in the terminal.",
    "bench": "Measure tokens a second on a set of workloads.",
    "bench serve": "Load any OpenAI endpoint, and measure latency and throughput.",
    "plugins": "List the installed plugins, or test one.",
    "doctor": "Print what a bug report needs, and known problems with this machine.",
    "report": "Test and measure this machine's GPUs without a model, and write one file to send in.",
}


def _without_command(words: Sequence[str]) -> NoReturn:
    parser = Parser(
        prog="engine",
        usage="engine COMMAND [options]",
        description="An LLM inference server for AMD GPUs.",
        epilog="commands:\n" + "\n".join(f"  {name:<13}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    if words and not words[0].startswith("-"):
        parser.refuse("command", words[0], COMMANDS)
    parser.parse_args(words[:1])
    parser.error(f"Name a command: {', '.join(COMMANDS)}.")


def parse(words: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    name = next((name for name in (" ".join(words[:2]), *words[:1]) if name in COMMANDS), None)
    if name is None:
        _without_command(words)
    command = importlib.import_module(f"engine.cli.{name.replace(' ', '_').replace('-', '_')}")
    parser = Parser(prog=f"engine {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    return command, parser.parse(words[len(name.split()) :], command=name)


def main(words: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's reply need not fit the terminal's encoding
    try:
        command, arguments = parse(sys.argv[1:] if words is None else words)
        quieten_collector()
        command.run(arguments)
    except EngineError as error:
        sys.exit(f"engine: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
