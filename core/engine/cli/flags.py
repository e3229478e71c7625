"""Command-line flags, made from `Options` and spelled as vLLM spells them."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any

from msgspec import NODEFAULT, inspect

from engine import foreign
from engine.errors import EngineError
from engine.options import Options, parse_options

_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}


def count(text: str) -> int:
    """An integer, or a size: 8k is 8000 and 8K is 8192; likewise m and g."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not found:
        return int(text)
    base = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** ("kmg".index(found[2].lower()) + 1))


def json_object(text: str) -> Any:
    return json.loads(text)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """All that `engine serve` takes. `engine_options` reads the result."""
    parser.add_argument("--host", default="127.0.0.1", help="Default: 127.0.0.1, which only this machine reaches.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one. Default: 8000.")
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="What clients call the model.")
    add_engine_flags(parser)


def add_engine_flags(parser: argparse.ArgumentParser, defaults: dict[str, Any] | None = None) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument(
        "model_argument", nargs="?", metavar="MODEL", help="A name on the Hugging Face hub, or a folder."
    )
    group = parser.add_argument_group("engine")
    schema: Any = inspect.type_info(Options)
    for field in schema.fields:
        kind, text = field.type.type, field.type.extra_json_schema["description"]
        kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
        default = (defaults or {}).get(field.name, None if field.default is NODEFAULT else field.default)
        settings: dict[str, Any]
        if isinstance(kind, inspect.BoolType):
            settings = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, inspect.LiteralType):
            settings = {"choices": kind.values}
        else:
            forms: dict[type, Any] = {
                inspect.IntType: (count, "N"),
                inspect.FloatType: (float, "X"),
                inspect.DictType: (json_object, "JSON"),
            }
            settings = dict(zip(("type", "metavar"), forms.get(type(kind), (str, "NAME")), strict=True))
        if default is not None and default is not False:
            text = f"{text.partition(' Default:')[0]} Default: {'on' if default is True else default}."
        names = [f"--{field.name.replace('_', '-')}", *_SHORT.get(field.name, ())]
        group.add_argument(*names, default=default, help=text, **settings)
    for name in foreign.SWITCHES:
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", default=None, help=argparse.SUPPRESS)
    for name in foreign.VALUED:
        group.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS)


def engine_options(arguments: argparse.Namespace) -> Options:
    values = {
        name: getattr(arguments, name) for name in (*Options.__struct_fields__, *foreign.SWITCHES, *foreign.VALUED)
    }
    models = {values["model"], arguments.model_argument} - {None}
    if len(models) != 1:
        raise EngineError(f"Name one model, as in: engine {arguments.command} HuggingFaceTB/SmolLM2-135M-Instruct")
    return parse_options({name: value for name, value in values.items() if value is not None} | {"model": models.pop()})
