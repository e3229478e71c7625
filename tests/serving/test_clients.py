"""The real openai and anthropic clients, against a model that reasons and calls a tool. No flag names its formats."""

import json
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.scripted import ANSWER, REMARK, THOUGHT, write_scripted
from support.servers import serve

ASK = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ZONE = {"type": "object", "properties": {"zone": {"enum": ["UTC", "CET"]}}, "required": ["zone"]}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "time", "parameters": ZONE}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
THINKING = {
    "off": ({"enable_thinking": False}, None),
    "opened by the model": ({}, THOUGHT),
    "opened by the template": ({"opening": "<think>"}, THOUGHT),
}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    windy: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_scripted(tmp_path_factory.mktemp("scripted")), "--device", "cpu") as started:
        yield started


@pytest.fixture(scope="module")
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)


def chat(server, messages=ASK, *, stream=False, **request):
    request = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": 200} | request
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    with server.client.chat.completions.stream(**request) as events:
        return events.get_final_completion().choices[0]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def prompt(server, messages, **request):
    tokens = server.http.post("/tokenize", json={"messages": messages, **request}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_chat(server, stream):
    first = chat(server, tools=TOOLS, stream=stream)
    message = first.message
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, REMARK)
    assert (calls(first), first.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
    call_id = message.tool_calls[0].id
    history = [*ASK, message.to_dict(), {"role": "tool", "tool_call_id": call_id, "content": "Sun"}]
    second = chat(server, history, tools=TOOLS, stream=stream)
    assert (second.message.content, second.finish_reason, calls(second)) == (ANSWER, "stop", [])
    assert f'<tool_call>{call_id} {{"city": "Oslo"}}<end><|im_start|>tool {call_id}Sun' in prompt(server, history)


def test_a_call_in_the_older_form_is_valid_history(server):
    history = [*ASK, {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"a": 1}'}}, *ASK]
    assert '<tool_call> {"a": 1}<end>' in prompt(server, history)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_in_under_either_name(server, name):
    history = [*ASK, {"role": "assistant", "content": None, name: "Hm.", "tool_calls": []}, *ASK]
    assert "<think>Hm.</think><end>" in prompt(server, history)


def test_reasoning_can_be_turned_off_or_hidden(server):
    assert chat(server, reasoning_effort="none").message.to_dict() == {"role": "assistant", "content": ANSWER}
    hidden = chat(server, tools=TOOLS, extra_body={"include_reasoning": False}).message
    assert (hidden.content, hidden.model_extra) == (REMARK, {})


def test_a_reply_cut_inside_its_arguments_is_valid_history(server):
    cut = chat(server, tools=TOOLS, max_tokens=9)
    (call,) = cut.message.tool_calls
    assert (cut.finish_reason, call.function.arguments) == ("length", '{"city"')
    history = [*ASK, cut.message, {"role": "tool", "tool_call_id": call.id, "content": "Bad JSON"}]
    assert chat(server, history, tools=TOOLS).message.content == ANSWER


@pytest.mark.parametrize("thinking", THINKING)
def test_a_schema_begins_after_reasoning(server, thinking):
    arguments, thought = THINKING[thinking]
    request = {"model": "model", "messages": ASK, "temperature": 0, "extra_body": {"chat_template_kwargs": arguments}}
    message = server.client.chat.completions.parse(**request, response_format=Forecast).choices[0].message
    assert isinstance(message.parsed, Forecast)
    assert message.model_extra.get("reasoning") == thought


@pytest.mark.parametrize("thinking", THINKING)
def test_forced_calls(server, thinking):
    arguments, thought = THINKING[thinking]
    request = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": arguments}}
    named = chat(server, tool_choice={"type": "function", "function": {"name": "time"}}, stream=True, **request)
    ((name, given),) = calls(named)
    jsonschema.validate(given, ZONE)
    assert (name, named.message.model_extra.get("reasoning"), named.finish_reason) == ("time", thought, "stop")
    required = chat(server, tool_choice="required", **request)
    assert (required.message.content, required.finish_reason) == (None, "tool_calls")
    for name, given in calls(required):
        jsonschema.validate(given, {"weather": CITY, "time": ZONE}[name])


def test_a_strict_tool_holds_a_free_call_to_its_schema(server):
    class Place(pydantic.BaseModel):
        city: Literal["Bergen"]

    strict = [openai.pydantic_function_tool(Place, name="weather")]
    message = server.client.chat.completions.parse(model="model", messages=ASK, tools=strict).choices[0].message
    assert (message.content, message.tool_calls[0].function.parsed_arguments) == (REMARK, Place(city="Bergen"))


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(server):
    schema = ZONE | {"properties": ZONE["properties"] | {"tags": {"type": "array", "uniqueItems": True}}}
    function = {"name": "time", "parameters": schema}
    assert calls(chat(server, tools=[{"type": "function", "function": function}], tool_choice="required"))
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(server, tools=[{"type": "function", "function": function | {"strict": True}}])


def test_with_a_schema_and_tools_the_reply_is_either(server):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
    for banned, expected in (("1", (None, 1)), ("<tool_call>", ("1", 0))):
        (token,) = server.http.post("/tokenize", json={"prompt": banned}).json()["tokens"]
        choice = chat(server, tools=TOOLS, response_format=form, logit_bias={token: -100})
        assert (choice.message.content, len(calls(choice))) == expected


def test_tool_choice_none_offers_no_tools(server):
    request = {"model": "model", "messages": ASK, "max_tokens": 20}
    without = server.client.chat.completions.create(**request)
    unoffered = server.client.chat.completions.create(**request, tools=TOOLS, tool_choice="none")
    assert (unoffered.usage.prompt_tokens, calls(unoffered.choices[0])) == (without.usage.prompt_tokens, [])


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"guided_choice": ["red"]}, "red"),
        ({"guided_regex": "a{3}"}, "aaa"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_grammar": 'root ::= "x" "y"'}, "xy"),
        ({"structured_outputs": {"json": '{"const": null}'}}, "null"),
        ({"structured_outputs": {"grammar": 'start: "é" B\nB: "b"'}}, "éb"),
        ({"response_format": {"type": "json_object"}}, '{"":""}'),
    ],
)
def test_every_form_of_structured_output_is_honoured(server, extra, expected):
    message = chat(server, extra_body=extra).message
    assert (message.reasoning, message.content) == (THOUGHT, expected)
    completion = server.client.completions.create(model="model", prompt="a", temperature=0, extra_body=extra)
    assert completion.choices[0].text == expected


def test_typed_errors_from_openai(server):
    broken = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "nonsense"}}}
    with pytest.raises(openai.BadRequestError, match="JSON schema cannot be used"):
        chat(server, response_format=broken)
    with pytest.raises(openai.BadRequestError, match="not in `tools`") as caught:
        chat(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}})
    assert (caught.value.param, caught.value.type) == ("tool_choice", "BadRequestError")
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        server.client.responses.create(model="model", input="a", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other/model")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_responses(server, stream):
    def respond(items):
        request = {"model": "model", "input": items, "tools": FLAT_TOOLS, "instructions": "Be brief."}
        if not stream:
            response = server.client.responses.create(**request)
            return Response.model_validate(response.to_dict())
        with server.client.responses.stream(**request) as events:
            return events.get_final_response()

    first = respond(ASK)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (THOUGHT, REMARK, "completed")
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens == 12
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    second = respond([*ASK, *first.output, result])
    assert second.output_text == ANSWER
    as_chat = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {
            "role": "assistant",
            "reasoning": THOUGHT,
            "content": REMARK,
            "tool_calls": [{"id": call.call_id, "function": call.to_dict()}],
        },
        {"role": "tool", "tool_call_id": call.call_id, "content": "Sun"},
    ]
    counted = server.http.post("/tokenize", json={"messages": as_chat, "tools": TOOLS}).json()
    assert second.usage.input_tokens == counted["count"]


def test_response_events_fit_the_clients_types(server):
    request = {"input": "a", "tools": FLAT_TOOLS, "stream": True, "max_output_tokens": 9}
    lines = server.http.post("/v1/responses", json=request).text.splitlines()
    types = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [types.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")
    assert [item.status for item in events[-1].response.output] == ["completed", "completed", "incomplete"]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


def test_parse_in_responses_and_messages(server, claude):
    response = server.client.responses.parse(model="model", input="Weather?", temperature=0, text_format=Forecast)
    message = claude.messages.parse(model="model", messages=ASK, max_tokens=2000, output_format=Forecast)
    assert isinstance(response.output_parsed, Forecast)
    assert isinstance(message.parsed_output, Forecast)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_messages(claude, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": "model", "tools": ANTHROPIC_TOOLS, "system": system}

    def send(messages):
        if not stream:
            return claude.messages.create(**request, messages=messages, max_tokens=8000)
        with claude.messages.stream(**request, messages=messages, max_tokens=8000) as events:
            return events.get_final_message()

    first = send(ASK)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use")
    assert (call.name, call.input, first.usage.output_tokens) == ("weather", {"city": "Oslo"}, 12)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sun"}]}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = send(history)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    counted = claude.messages.count_tokens(**request, messages=history).input_tokens
    assert counted - second.usage.input_tokens == second.usage.cache_read_input_tokens > 0


def test_why_a_message_stops(claude):
    def send(messages=ASK, max_tokens=99, **request):
        off = {"type": "disabled"}
        message = claude.messages.create(
            model="model", messages=messages, max_tokens=max_tokens, thinking=off, **request
        )
        return (
            message.stop_reason,
            message.stop_sequence,
            *(getattr(b, "text", None) or b.name for b in message.content),
        )

    assert send(stop_sequences=["s su"]) == ("stop_sequence", "s su", "It i")
    assert send(max_tokens=1) == ("max_tokens", None, "It is")
    assert send([{"role": "user", "content": "a" * 2036}]) == ("model_context_window_exceeded", None, "It is sunny.")
    assert send([*ASK, {"role": "assistant", "content": "It is"}]) == ("end_turn", None, " sunny.")
    assert send(tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "time"}) == ("tool_use", None, "time")


def test_typed_errors_from_anthropic(claude):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="text only") as caught:
        claude.messages.create(model="model", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.count_tokens(model="other", messages=ASK)
