"""The `engine` command."""

import argparse
import sys

from engine import __version__
from engine.cli import bench
from engine.cli.flags import add_engine_flags, engine_options, with_dashes
from engine.errors import EngineError
from engine.server.run import serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="engine", description="An LLM inference server for AMD GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        # An abbreviation would stop working when a later flag starts the same way.
        return commands.add_parser(name, help=text, description=text, usage=usage, allow_abbrev=False)

    serving = command("serve", "Serve a model over OpenAI's HTTP API.", "engine serve MODEL [options]")
    serving.add_argument("--host", default="127.0.0.1", help="Default: 127.0.0.1, which only this machine reaches.")
    serving.add_argument("--port", type=int, default=8000, help="0 takes any free one. Default: 8000.")
    serving.add_argument("--served-model-name", nargs="+", metavar="NAME", help="What clients call the model.")
    add_engine_flags(serving)

    timing = command("bench", "Measure tokens a second on three workloads.", "engine bench MODEL [options]")
    timing.add_argument("--workload", action="append", choices=bench.WORKLOADS, help="Repeatable. Default: all.")
    timing.add_argument("--repeats", type=int, default=3, metavar="N", help="Timed runs of each. Default: 3.")
    add_engine_flags(timing, bench.ENGINE_DEFAULTS)

    listing = command("plugins", "List the installed plugins, and the one that would be picked.")
    for reporting in (timing, listing):
        reporting.add_argument("--json", action="store_true", help="Print JSON.")
    return parser


def main() -> None:
    arguments = _parser().parse_args([with_dashes(argument) for argument in sys.argv[1:]])
    try:
        if arguments.command == "plugins":
            from engine.cli.plugins import show_plugins  # imports torch

            show_plugins(as_json=arguments.json)
        elif arguments.command == "bench":
            names = arguments.workload or list(bench.WORKLOADS)
            bench.bench(engine_options(arguments), names, repeats=arguments.repeats, as_json=arguments.json)
        else:
            options = engine_options(arguments)
            serve(options, arguments.host, arguments.port, arguments.served_model_name or [options.model])
    except EngineError as error:
        sys.exit(f"engine: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
