"""Every flag, route and Python name of an earlier release still works. released.txt lists them, and only grows."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch

from engine.cli.main import COMMANDS
from engine.cli.parsing.parser import Parser
from engine.plugin import Batch, Span
from support.servers import serve

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()
ROUTES = [line for line in LINES if line.startswith(("get /", "post /"))]
FLAGS = [line for line in LINES if " --" in line]
NAMES = [line for line in LINES if " " not in line]
MODULES = ("engine.formats", "engine.layers", "engine.plugin", "engine.testing", "engine_kernels", "engine")


def test_every_line_is_checked():
    assert sorted([*ROUTES, *FLAGS, *NAMES]) == sorted(LINES)


def _fields(owner):
    if dataclasses.is_dataclass(owner):
        return [field.name for field in dataclasses.fields(owner)]
    return owner.__struct_fields__ if isinstance(owner, type) and issubclass(owner, msgspec.Struct) else ()


def _exists(line):
    path, argument = re.fullmatch(r"([\w.]+)(?:\((\w+)\))?", line).groups()
    module = importlib.import_module(next(name for name in MODULES if path.startswith(f"{name}.")))
    first, *rest = path.removeprefix(f"{module.__name__}.").split(".")
    if first not in module.__all__:
        return False
    found = getattr(module, first)
    for name in rest:
        if not hasattr(found, name):
            return name in _fields(found) and not argument
        found = getattr(found, name)
    return not argument or argument in inspect.signature(found).parameters


def test_python_names():
    assert [line for line in NAMES if not _exists(line)] == []


@pytest.mark.parametrize("command", sorted({line.partition(" --")[0] for line in FLAGS}))
def test_flags(command):
    assert command in COMMANDS
    parser = Parser(prog=command)
    importlib.import_module(f"engine.cli.{command.replace(' ', '_')}").add_arguments(parser)
    flags = {f"--{line.partition(' --')[2]}" for line in FLAGS if line.partition(" --")[0] == command}
    assert flags - parser._option_string_actions.keys() == set()


def test_routes(tiny):
    with serve(tiny) as server:
        for line in ROUTES:
            method, path = line.split()
            status = server.http.request(method, path.format(name="model")).status_code
            assert status == 200 if method == "get" else status in (200, 400), line


def test_a_batch_takes_and_gives_its_fields_by_their_first_names():
    values = {name: torch.tensor([index]) for index, name in enumerate(("slots", "seats", "starts", "page_table"))}
    span = Span(seat=3, position=5, tokens=1)
    batch = Batch(positions=mock.ANY, **values, decode_context=mock.ANY, decodes=7, spans=(span,))
    new_names = (batch.slot_mapping, batch.req_indices, batch.cu_seqlens_q, batch.block_table)
    assert [int(each) for each in new_names] == [int(getattr(batch, name)) for name in values] == [0, 1, 2, 3]
    assert (batch.decodes, dataclasses.replace(batch, decodes=2).num_decodes) == (7, 2)
    assert (span, span.seat, span._replace(seat=4).req_index) == ((3, 5, 1), 3, 4)
