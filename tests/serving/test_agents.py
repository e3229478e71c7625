"""Requests in the shapes that Codex and Claude Code send, and the fields that vLLM's users send."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import jsonschema
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from engine.frontend.structured.lark_regex import lark_to_regex
from support.scripted import ANSWER, REMARK, THOUGHT, write_scripted
from support.servers import serve

ASK = [{"role": "user", "content": "Weather?"}]
ROLES = ["developer", "developer", "user", "user"]
ZONE = {"type": "object", "properties": {"zone": {"enum": ["UTC"]}}, "required": ["zone"]}
PATCH = r"""
start: begin change+ "*** End" LF?  // a patch
begin: "*** Begin" LF
change: ("+" | "-") /(.*)/ LF -> line
      | "@@"i [" " NAME] LF
NAME: ("a".."c")~1..2
%import common.LF
"""
QUOTED = {"type": "grammar", "syntax": "lark", "definition": 'start: "say \\"" WORD LF\nWORD: /hi|ho/'}
TIME = {"type": "function", "name": "time", "parameters": ZONE}
CODEX_TOOLS = [
    {"type": "function", "name": "weather", "strict": False, "parameters": {"type": "object"}},
    {"type": "custom", "name": "patch", "format": QUOTED},
    {"type": "namespace", "name": "clock", "description": "Time.", "tools": [TIME]},
    {"type": "tool_search", "execution": "client", "parameters": ZONE},
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--device", "cpu", "--spec-method", "ngram", "--spec-tokens", 2
    with serve(write_scripted(tmp_path_factory.mktemp("scripted")), *flags) as started:
        yield started


@pytest.fixture(scope="module")
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)


def codex(server, items, **more):
    """The final response of a stream, whose events must all fit the client's types."""
    said = [{"type": "message", "role": role, "content": [{"type": "input_text", "text": "a"}]} for role in ROLES]
    body = {"input": said + items, "tools": CODEX_TOOLS, "stream": True, "temperature": 0, "store": False}
    body |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}, "client_metadata": {"a": "b"}}
    answer = server.http.post("/v1/responses", json=body | more)
    assert answer.status_code == 200, answer.text
    lines = [line.removeprefix("data: ") for line in answer.text.splitlines() if line.startswith("data: ")]
    return list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines))[-1].response


def test_codex_runs_a_function_and_gets_its_reasoning_back(server):
    thought, remark, call = (item.to_dict() for item in codex(server, []).output)
    assert (call["type"], call["name"]) == ("function_call", "weather")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sun"}
    whole, opaque = (codex(server, [each, remark, call, result]) for each in (thought, thought | {"content": None}))
    assert (whole.output_text, whole.usage.input_tokens) == (ANSWER, opaque.usage.input_tokens)
    assert server.log.count("hosted tool 'web_search'") == 1


def test_each_kind_of_tool_comes_back_as_its_kind(server):
    def forced(**choice):
        return codex(server, [], tool_choice=choice).output[-1]

    custom, timed = forced(type="custom", name="patch"), forced(type="function", name="time", namespace="clock")
    assert custom.type == "custom_tool_call"
    assert custom.input in ('say "hi\n', 'say "ho\n')
    assert (timed.namespace, timed.name, timed.arguments) == ("clock", "time", '{"zone": "UTC"}')
    search = codex(server, [], tools=CODEX_TOOLS[3:], tool_choice="required", parallel_tool_calls=False).output[-1]
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"zone": "UTC"})
    history = [custom.to_dict(), {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"}]
    found = [{"type": "function", "name": "found"}]
    history += [search.to_dict(), {"type": "tool_search_output", "call_id": search.call_id, "tools": found}]
    assert codex(server, history, tool_choice={"type": "function", "name": "found"}).output[-1].name == "found"


def test_a_lark_grammar_as_a_regex():
    pattern = re.compile(lark_to_regex(PATCH))
    assert pattern.fullmatch('*** Begin\n@@ ab\n+x = "y"\n-\n*** End\n')
    assert not any(map(pattern.fullmatch, ["*** Begin\n*** End", "*** Begin\n@@ d\n*** End", "*** Begin\nx\n*** End"]))
    assert re.fullmatch(lark_to_regex('start: INT ("," INT)*\n%ignore " "'), "1 , 23")
    assert re.fullmatch(lark_to_regex('start: "a" | "b"\n%ignore " "'), " b")
    with pytest.raises(ValueError, match="refers to itself"):
        lark_to_regex('start: "(" start? ")"')


def test_claude_code_shares_its_prefix_across_sessions_and_keeps_omitted_reasoning(claude):
    tools = [{"name": "weather", "input_schema": {"type": "object"}, "defer_loading": True}]
    tools.append({"type": "web_search_20250305", "name": "web_search"})

    def request(session, messages):
        texts = [f"x-anthropic-billing-header: cc_version={session};", "Be brief. " * 10]
        system = [{"type": "text", "text": text} for text in texts]
        thinking = {"type": "adaptive", "display": "omitted"}
        return {"model": "model", "system": system, "messages": messages, "tools": tools, "thinking": thinking}

    def send(*arguments):
        with claude.messages.stream(**request(*arguments), max_tokens=8000) as events:
            return events.get_final_message()

    ask = [*ASK, {"role": "system", "content": "Late."}]
    first, second = send("a", ask), send("b", ask)
    assert second.usage.input_tokens <= 16 < second.usage.cache_read_input_tokens
    thinking, text, call = first.content
    assert (thinking.thinking, text.text) == ("", REMARK)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "tool_reference", "tool_name": "a"}]}

    def count(block):
        history = [*ask, {"role": "assistant", "content": [block, call]}, {"role": "user", "content": [result]}]
        return claude.messages.count_tokens(**request("a", history)).input_tokens

    spelled, foreign = ({"type": "thinking", "thinking": text, "signature": "other"} for text in (THOUGHT, ""))
    assert count(thinking) == count(spelled) > count(foreign)


def chat(server, **fields):
    answer = server.http.post("/v1/chat/completions", json={"messages": ASK, "temperature": 0} | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"][0]["message"]


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_budget_ends_the_reasoning(server, claude, opening):
    arguments = {"chat_template_kwargs": {"opening": opening}}
    message = chat(server, thinking_token_budget=1, **arguments)
    assert (message["reasoning"], message["content"][: len(REMARK)]) == ("Let me", REMARK)
    assert chat(server, thinking_token_budget=50, **arguments)["reasoning"] == THOUGHT
    formed = chat(server, thinking_token_budget=1, guided_choice=["x"], **arguments)
    assert (formed["reasoning"], formed["content"]) == ("Let me", "x")
    thinking = {"type": "enabled", "budget_tokens": 1}
    reply = claude.messages.create(model="model", messages=ASK, max_tokens=9, thinking=thinking, extra_body=arguments)
    assert reply.content[0].thinking == "Let me"


def test_bad_words_and_allowed_tokens(server):
    def said(**fields):
        return chat(server, reasoning_effort="none", max_tokens=4, **fields)["content"]

    assert (said(bad_words=[]), said(bad_words=["It is cloudy."])) == (ANSWER, ANSWER)
    assert said(bad_words=["It is sunny."]) == said(bad_words=["sunny."]) == "It is"
    (letter,) = server.http.post("/tokenize", json={"prompt": "z"}).json()["tokens"]
    assert said(allowed_token_ids=[letter], n=2) == "zzzz"


def test_a_grammar_with_no_way_past_the_bad_words_is_the_clients_error(server):
    body = {"prompt": "a", "guided_regex": "zq", "bad_words": ["zq"]}
    answer = server.http.post("/v1/completions", json=body)
    assert (answer.status_code, "bad_words rules out" in answer.text) == (400, True)
    *_, error, _ = server.http.post("/v1/completions", json=body | {"stream": True}).text.split("data: ")
    assert json.loads(error) == answer.json()


def test_fields_that_we_do_not_know_are_served_and_logged_once(server):
    extra = {"store": True, "verbosity": "low", "session_id": "s", "stream_options": {"include_usage": True}}
    for _ in range(2):
        assert chat(server, reasoning_effort="none", temperature=9, top_p=0, **extra)["content"] == ANSWER
    assert server.log.count("'session_id'") == 1


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel):
    folder: Path
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    tags: list[int] = pydantic.Field(json_schema_extra={"uniqueItems": False, "deprecated": True})


def test_everyday_schemas(server):
    assert Home.model_validate_json(chat(server, guided_json=Home.model_json_schema())["content"])


def test_a_forced_tool_that_is_not_strict(server):
    inner = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!x).*$"}}, "required": ["a"]}
    schema = {"type": "object", "properties": {"inner": inner}, "required": ["inner"], "minProperties": 1}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    (comma,) = server.http.post("/tokenize", json={"prompt": ","}).json()["tokens"]
    (quote,) = server.http.post("/tokenize", json={"prompt": '"'}).json()["tokens"]
    eager = {comma: 90, quote: 100}  # for further keys
    (call,) = chat(server, tools=[tool], tool_choice=tool, reasoning_effort="none", logit_bias=eager)["tool_calls"]
    jsonschema.validate(arguments := json.loads(call["function"]["arguments"]), schema)
    assert arguments == {"inner": {"a": ""}}
