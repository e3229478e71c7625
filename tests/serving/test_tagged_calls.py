"""A model that writes Qwen's XML, through the real clients: its bare values come back as typed JSON."""

import json

import anthropic
import jsonschema
import openai
import pytest

from support.scripted import ANSWER, REMARK, THOUGHT, write_scripted
from support.servers import serve

CALL = ["<tool_call>", "\n<function=wea", "ther>\n<parameter=zip>\n11", "50\n</para", "meter>\n<parameter=days>\n3"]
CALL += ["\n</parameter>\n</function>\n", "</tool_call>", "<end>"]
ASK = [{"role": "user", "content": "Weather?"}]
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
ARGUMENTS = {"zip": "1150", "days": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), CALL)
    flags = "--tool-call-parser", "qwen3_xml", "--spec-method", "ngram", "--spec-tokens", 2
    with serve(folder, "--device", "cpu", *flags) as started:
        yield started


def test_a_streamed_call_and_its_result(server):
    request = {"model": "model", "tools": [TOOL], "temperature": 0}
    chunks = server.client.chat.completions.create(messages=ASK, stream=True, **request)
    deltas = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(deltas) > 2
    (choice,) = server.client.chat.completions.create(messages=ASK, **request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == ("tool_calls", THOUGHT, REMARK)
    assert json.loads("".join(filter(None, deltas))) == json.loads(call.function.arguments) == ARGUMENTS
    history = [*ASK, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
    assert server.client.chat.completions.create(messages=history, **request).choices[0].message.content == ANSWER


def test_anthropics_client_gets_typed_input(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with claude.messages.stream(
        model="model", messages=ASK, tools=tools, max_tokens=50, extra_body={"temperature": 0}
    ) as stream:
        assert stream.get_final_message().content[-1].input == ARGUMENTS


def test_a_forced_call_fits_a_schema_that_the_model_does_not_know(server):
    properties = {"unit": {"enum": ["1", "C"]}, "hours": {"type": "array", "items": {"const": 1}, "maxItems": 2}}
    schema = {"type": "object", "properties": properties, "required": ["unit", "hours"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "other", "parameters": schema, "strict": True}}
    request = {"model": "model", "messages": ASK, "tools": [TOOL, tool], "tool_choice": tool, "temperature": 0}
    (call,) = server.client.chat.completions.create(**request).choices[0].message.tool_calls
    assert call.function.name == "other"
    jsonschema.validate(json.loads(call.function.arguments), schema)
    schema["maxProperties"] = 2
    with pytest.raises(openai.BadRequestError, match="cannot be enforced in this model's format"):
        server.client.chat.completions.create(**request)


def test_a_custom_tools_input_is_held_to_its_grammar(server):
    lark = 'start: "say \\"" WORD "/" LF "."\nWORD: /hi|ho/\n%import common.LF'
    tool = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": lark}}
    choice = {"type": "custom", "name": "patch"}
    response = server.client.responses.create(
        model="model", input="Go", tools=[tool], tool_choice=choice, temperature=0
    )
    assert response.output[-1].input in ('say "hi/\n.', 'say "ho/\n.')
