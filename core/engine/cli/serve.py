"""`engine serve`."""

import argparse

from engine.cli.flags import add_serve_flags, engine_options, server_options
from engine.utils.stderr import never_block_on_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    never_block_on_stderr()
    options, settings = engine_options(arguments), server_options(arguments)
    from engine.server.run import serve

    serve(options, settings)
