"""`engine serve`."""

import argparse

from engine.cli.flags import add_serve_flags, engine_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options = engine_options(arguments)
    from engine.server.run import serve

    serve(options, arguments.host, arguments.port, arguments.served_model_name or [options.model])
