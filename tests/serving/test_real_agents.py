"""The openai and anthropic clients each run a streamed tool loop of two rounds, on Granite 4.0 350M's real weights."""

import json

import anthropic
import pytest

from support.servers import serve

pytestmark = pytest.mark.matrix

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current temperature in a city."}
ROUNDS = [("Oslo", "17"), ("Lima", "23")]


@pytest.fixture(scope="module")
def server():
    with serve("ibm-granite/granite-4.0-350m", "--device", "cpu", "--dtype", "float32") as started:
        yield started


def run_loop(ask):
    """`ask` takes the history, and returns the items to add, the text, and each call's arguments and result maker."""
    history = []
    for city, degrees in ROUNDS:
        history.append({"role": "user", "content": f"What is the temperature in {city} now?"})
        items, _, ((arguments, result),) = ask(history)
        assert arguments == {"city": city}
        history += [*items, result(json.dumps({"celsius": degrees}))]
        items, text, calls = ask(history)
        assert (degrees in text, calls) == (True, []), text
        history += items


def test_chat(server):
    def ask(history):
        tools = [{"type": "function", "function": FUNCTION | {"parameters": CITY}}]
        request = {"model": "model", "messages": history, "tools": tools, "temperature": 0, "max_tokens": 60}
        with server.client.chat.completions.stream(**request) as events:
            message = events.get_final_completion().choices[0].message

        def call(each):
            result = {"role": "tool", "tool_call_id": each.id}
            return json.loads(each.function.arguments), lambda text: result | {"content": text}

        return [message], message.content, list(map(call, message.tool_calls or ()))

    run_loop(ask)


def test_responses(server):
    def ask(history):
        tools = [{"type": "function", **FUNCTION, "parameters": CITY}]
        request = {"model": "model", "input": history, "tools": tools, "temperature": 0, "max_output_tokens": 60}
        with server.client.responses.stream(**request) as events:
            response = events.get_final_response()

        def call(each):
            result = {"type": "function_call_output", "call_id": each.call_id}
            return json.loads(each.arguments), lambda text: result | {"output": text}

        calls = [call(item) for item in response.output if item.type == "function_call"]
        return response.output, response.output_text, calls

    run_loop(ask)


def test_messages(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)

    def ask(history):
        request = {"model": "model", "messages": history, "tools": [FUNCTION | {"input_schema": CITY}]}
        with client.messages.stream(**request, max_tokens=60, extra_body={"temperature": 0}) as events:
            blocks = events.get_final_message().content

        def call(each):
            result = {"type": "tool_result", "tool_use_id": each.id}
            return each.input, lambda text: {"role": "user", "content": [result | {"content": text}]}

        text = "".join(block.text for block in blocks if block.type == "text")
        return [{"role": "assistant", "content": blocks}], text, [call(b) for b in blocks if b.type == "tool_use"]

    run_loop(ask)
