"""`--config`: options in YAML. A value is read as its option's type, so a key such as 0123 or `no` stays as written."""

import re
from pathlib import Path
from typing import Any

import yaml

from engine.cli.parsing.fields import FIELDS, JSON, LIST, SWITCH, TEXT, Field
from engine.config.options import unknown_option
from engine.config.vllm_flags import UNSUPPORTED
from engine.model.checkpoint.textfile import read_bytes
from engine.utils.errors import EngineError

_SHAPE = "Write one `option: value` a line, with a space after the colon and no tabs or no-break spaces."


def read_config_file(path: Path) -> dict[str, Any]:
    """The options in a file. Errors give the line's number but not its text, which may hold a key."""
    data = read_bytes(path.expanduser())
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise EngineError(f"{path}, {_place(error)}: this is not YAML ({error.problem}). {_SHAPE}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise EngineError(f"{path} is not UTF-8 text, from line {line} on. Save it as UTF-8.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise EngineError(f"{path} does not hold options. {_SHAPE}")
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        try:
            name, value = _entry(str(key.value), node)
            if name in values and values[name] != value:
                raise ValueError(f"{name} was already set to something else. Keep one of the two.")
        except ValueError as error:
            raise EngineError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
        values[name] = value
    return values


def _place(error: yaml.MarkedYAMLError) -> str:
    """The line at fault: where an unfinished token began, or where the parser met a token that it did not expect."""
    marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
    if isinstance(error, yaml.scanner.ScannerError) or marks[0] == marks[-1]:
        return f"line {marks[0]}"
    return f"line {marks[-1]}, in what begins at line {marks[0]}"


def _entry(key: str, node: yaml.Node) -> tuple[str, Any]:
    name = re.sub(r"[-\s]", "_", key.strip().lower().lstrip("-"))
    opposite = FIELDS.get(name.removeprefix("no_"))
    field = opposite if opposite and opposite.form is SWITCH else FIELDS.get(name)
    if field is None:
        raise ValueError(unknown_option(name))
    try:
        value = _value(field, node)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{key}: {error}. Correct it.") from None
    return field.name, value if field.name == name or value is None else not value


def _value(field: Field, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":null"):
            return None
        if not node.style and node.start_mark.line != node.end_mark.line:
            raise ValueError("the next line is indented, which joins it to this value")
        value = field.read(node.value if field.form is TEXT else node.value.strip())
        return [value] if field.form is LIST else value
    if field.form is LIST and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    if field.form.placeholder == JSON.placeholder or (field.name in UNSUPPORTED and field.form is TEXT):
        return _Loader("").construct_document(node)
    raise ValueError(f"it takes {field.form.expected}")


class _Loader(yaml.SafeLoader):
    """A loader that reads 1e6 as a number. PyYAML takes it for text, and `rope_theta` is often written so."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.style and re.fullmatch(r"-?[\d.]+[eE][-+]?\d+", node.value):
            return float(node.value)
        return super().construct_object(node, deep)
