"""Command-line flags, made from the options' definition and spelled as vLLM spells them."""

import argparse
from pathlib import Path
from typing import Any

from engine.cli.parsing.fields import (
    ENGINE_FIELDS,
    FIELDS,
    LIST,
    SERVER_FIELDS,
    SWITCH,
    UNSUPPORTED_FIELDS,
    Field,
    names,
)
from engine.config.options import Options, ServerOptions, parse_options, parse_server_options
from engine.utils.errors import EngineError


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """All that `engine serve` takes. `engine_options` and `server_options` read the result."""
    group = parser.add_argument_group("server")
    for field in SERVER_FIELDS:
        _add(group, field, field.describe(field.default))
    add_engine_flags(parser)


def add_engine_flags(parser: argparse.ArgumentParser, defaults: dict[str, Any] | None = None) -> None:
    defaults = defaults or {}
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = parser.epilog or "vLLM's other flags are noted as having no effect, or refused."
    parser.set_defaults(engine_defaults=defaults)
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=FIELDS["model"].text)
    parser.add_argument("--config", type=Path, metavar="FILE", help="Options in YAML. Flags win over them.")
    group = parser.add_argument_group("engine")
    for field in ENGINE_FIELDS:
        _add(group, field, field.describe(defaults.get(field.name, field.default)))
    for field in UNSUPPORTED_FIELDS:
        _add(group, field, argparse.SUPPRESS)


def _add(group: argparse._ArgumentGroup, field: Field, text: str) -> None:
    def read(word: str) -> Any:
        try:
            return field.read(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    if field.form is SWITCH:
        group.add_argument(*field.flags, help=text, action=argparse.BooleanOptionalAction)
    else:
        many = "+" if field.form is LIST else None
        group.add_argument(*field.flags, help=text, type=read, nargs=many, metavar=field.form.placeholder)


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    if not hasattr(arguments, "given"):  # once, because the file may be a pipe
        flags = {name: value for name, value in vars(arguments).items() if name in FIELDS and value is not None}
        if arguments.model_argument and flags.setdefault("model", arguments.model_argument) != arguments.model_argument:
            raise EngineError(f"Two models are named: {arguments.model_argument} and {flags['model']}. Name one.")
        if arguments.config:
            from engine.cli.parsing.config_file import read_config_file

            flags = read_config_file(arguments.config) | flags
        arguments.given = {
            name: names(value) if FIELDS[name].form is LIST and value else value for name, value in flags.items()
        }
    return dict(arguments.given)


def engine_options(arguments: argparse.Namespace) -> Options:
    values = {name: value for name, value in _given(arguments).items() if name not in ServerOptions.__struct_fields__}
    if not values.get("model"):
        raise EngineError(f"Name one model, as in: engine {arguments.command} HuggingFaceTB/SmolLM2-135M-Instruct")
    return parse_options(arguments.engine_defaults | values)


def server_options(arguments: argparse.Namespace) -> ServerOptions:
    given = _given(arguments)
    return parse_server_options({name: given[name] for name in ServerOptions.__struct_fields__ if name in given})
