"""`engine run-batch`: answers a JSON Lines file in OpenAI's batch format."""

import argparse
from pathlib import Path

from engine.cli.flags import add_serve_flags, engine_options, server_options
from engine.utils.errors import EngineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True, metavar="FILE", help="One request a line.")
    parser.add_argument("-o", "--output-file", type=Path, required=True, metavar="FILE", help="One result a line.")
    add_serve_flags(parser)
    parser.usage = "%(prog)s MODEL -i FILE -o FILE [options]"


def run(arguments: argparse.Namespace) -> None:
    options, settings = engine_options(arguments), server_options(arguments)
    from engine.frontend.hosts import run_if_other_host
    from engine.model.checkpoint.textfile import read_text
    from engine.server.batch import run_batch

    run_if_other_host(options)  # the others need no files
    source, target = arguments.input_file.expanduser(), arguments.output_file.expanduser()
    text = read_text(source)
    if target.exists() and target.samefile(source):
        raise EngineError("--output-file would overwrite --input-file. Name another file.")
    try:
        output = target.open("ab")  # so that a model that fails to load costs no earlier results
    except OSError as error:
        raise EngineError(f"Cannot write {target}: {error.strerror}. Name another --output-file.") from None
    with output:
        run_batch(options, settings, text, output)
