"""Each option as text: how a flag or a line of YAML spells its value, and how help describes it."""

import contextlib
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import NODEFAULT, inspect

from engine.config.media import read_limits
from engine.config.options import SYNONYMS, Options, ServerOptions
from engine.config.vllm_flags import SHORT_FLAGS, UNSUPPORTED, flag

_ALIASES = {
    "tensor_parallel_size": ["-tp"],
    "decode_context_parallel_size": ["-dcp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "quantization": ["-q"],
    "nnodes": ["-n"],
    "node_rank": ["-r"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "kv_cache_memory_bytes": ["--kv-cache-memory"],
    "speculative_config": ["-sc"],
    **{name: [short] for name, short in SHORT_FLAGS.items()},
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def count(text: str) -> int:
    """An integer, or a size: 8k is 8000 and 8K is 8192; likewise m and g."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not found:
        return int(text)
    base = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** ("kmg".index(found[2].lower()) + 1))


def names(words: list[str]) -> list[str]:
    """A list option's items. vLLM spells some lists as one word of JSON."""
    with contextlib.suppress(ValueError):
        if len(words) == 1 and words[0].startswith("["):
            return list(json.loads(words[0]))
    return words


class Form(NamedTuple):
    placeholder: str
    expected: str
    read: Callable[[str], Any]


SWITCH = Form("", "true or false", lambda text: _TRUTH[text.lower()])
LIST = Form("NAME", "a list", str)
TEXT = Form("NAME", "text", str)
JSON = Form("JSON", 'JSON, such as {"name": 1}', json.loads)
_FORMS: dict[type, Form] = {
    inspect.BoolType: SWITCH,
    inspect.ListType: LIST,
    inspect.StrType: TEXT,
    inspect.DictType: JSON,
    inspect.IntType: Form("N", "a whole number, such as 8192 or 8K", count),
    inspect.FloatType: Form("X", "a number, such as 0.9", float),
}


class Field(NamedTuple):
    name: str
    form: Form
    text: str = ""
    default: Any = None

    @property
    def flags(self) -> list[str]:
        return [flag(self.name), *_ALIASES.get(self.name, ())]

    def read(self, text: str) -> Any:
        """The value that the text spells. Raises ValueError, with what was expected."""
        try:
            return text if text in SYNONYMS.get(self.name, ()) else self.form.read(text)
        except (KeyError, ValueError):
            raise ValueError(f"{text!r} is not {self.form.expected}") from None

    def describe(self, default: Any) -> str:
        if default in (None, "") or default is False:
            return self.text
        return f"{self.text.partition(' Default:')[0]} Default: {'on' if default is True else default}."


def _one_of(choices: tuple[str, ...]) -> Form:
    known = {choice: choice for choice in choices}
    return Form(f"{{{','.join(choices)}}}", f"one of {', '.join(choices)}", lambda text: known[text.lower()])


def _fields(options: type) -> list[Field]:
    schema: Any = inspect.type_info(options)
    fields = []
    for field in schema.fields:
        kind, text = field.type.type, field.type.extra_json_schema["description"]
        kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
        form = _one_of(kind.values) if isinstance(kind, inspect.LiteralType) else _FORMS[type(kind)]  # type: ignore[arg-type]
        if field.name == "limit_mm_per_prompt":
            form = form._replace(read=read_limits)
        fields.append(Field(field.name, form, text, None if field.default is NODEFAULT else field.default))
    return fields


_KINDS = {"switches": SWITCH, "values": TEXT, "lists": LIST}
ENGINE_FIELDS = _fields(Options)
SERVER_FIELDS = _fields(ServerOptions)
UNSUPPORTED_FIELDS = [Field(name, _KINDS[option.kind]) for name, option in UNSUPPORTED.items()]
FIELDS = {field.name: field for field in (*ENGINE_FIELDS, *SERVER_FIELDS, *UNSUPPORTED_FIELDS)}
