"""The tools of /v1/responses. The model sees each as a function, and its calls are turned back into their own kind."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Tag

from engine.frontend.structured.lark_regex import lark_to_regex
from engine.server.protocol import limits
from engine.server.protocol.bodies import Fields, Listed
from engine.server.protocol.errors import Json, log_once
from engine.server.protocol.turn import tool
from engine.utils.errors import RequestError

_TEXT_INPUT: Json = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class FunctionTool(Fields):
    labels = ("defer_loading",)

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    """A tool that takes free text."""

    labels = ("defer_loading",)

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Listed[FunctionTool | CustomTool]


class ToolSearch(Fields):
    """A search for further tools, which the client runs if `execution` says so."""

    type: Literal["tool_search"]
    execution: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class HostedTool(BaseModel):
    """A tool that OpenAI's own service would run, such as web_search."""

    type: str


def _kind(given: Any) -> str:
    kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
    return str(kind) if kind in ("function", "custom", "namespace", "tool_search") else "hosted"


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[ToolSearch, Tag("tool_search")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class FlatTool(NamedTuple):
    """A tool as the model sees it."""

    kind: str
    name: str
    namespace: str | None
    function: Json
    """In OpenAI's chat form."""
    enforced: Json | None = None
    """The schema that its calls are held to, if that is not the one that the model is shown."""

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def flatten(tools: Sequence[ResponsesTool], within: Namespace | None = None) -> Iterator[FlatTool]:
    namespace = within.name if within else None
    for index, each in enumerate(tools):
        if isinstance(each, Namespace):
            yield from flatten(each.tools, each)
        elif isinstance(each, FunctionTool | CustomTool):
            name = flat_name(namespace, each.name)
            about = [within.description if within and not index else None, each.description]
            if isinstance(each, FunctionTool):
                function = tool(name, _paragraphs(about), each.parameters, each.strict)
                yield FlatTool(each.type, each.name, namespace, function)
            else:
                about.append(_describe_input(each.format))
                function = tool(name, _paragraphs(about), _TEXT_INPUT, None)
                yield FlatTool(each.type, each.name, namespace, function, _input_schema(each))
        elif isinstance(each, ToolSearch) and each.execution == "client":
            yield FlatTool(each.type, each.type, None, tool(each.type, each.description, each.parameters, None))
        else:
            log_once(f"Leaving out the hosted tool {each.type[:64]!r}: this server runs no tools.")


def _paragraphs(texts: Sequence[str | None]) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def _describe_input(form: InputFormat | None) -> str:
    text = "Give the tool's whole input as the string `input`."
    return f"{text} It must match this {form.syntax} grammar:\n{form.definition}" if form and form.definition else text


def _input_schema(custom: CustomTool) -> Json:
    form = custom.format
    if not form or form.type == "text":
        return _TEXT_INPUT
    limits.check_schema(form.definition, "tools")
    try:
        pattern = form.definition if form.syntax == "regex" else lark_to_regex(form.definition)
    except ValueError as error:
        raise RequestError(f"The grammar of the tool {custom.name[:64]!r} cannot be used: {error}.", "tools") from None
    return _TEXT_INPUT | {"properties": {"input": {"type": "string", "pattern": f"^(?:{pattern})$"}}}
