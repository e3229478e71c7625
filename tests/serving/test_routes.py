import json
import random
import time

import httpx
import openai
import pytest
import torch

from engine import __version__
from support import oracle
from support.checkpoints import VOCAB, random_prompts
from support.servers import serve

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "input_image", "image_url": "data:,"}
HUGE = {"description": "a" * 2**18}
LONG = {"prompt": "a", "max_tokens": 99_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    longer = json.dumps({"max_position_embeddings": 200_000})
    with serve(
        tiny, "--device=cpu", "--max_num_seqs", 2, "--max-model-len", "100k", "--hf-overrides", longer
    ) as started:
        yield started


def test_health_and_models(server):
    assert server.http.base_url.host == "127.0.0.1"
    assert server.http.get("/health").status_code == 200
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("model", 100_000)]


def test_completions_of_token_ids(server, tiny):
    oracle.assert_exact(oracle.load(tiny), server.greedy(random_prompts(3, 40, 17), 8))


def test_a_stream_adds_up_to_the_whole(server):
    request = {"model": "model", "prompt": ["a", "bc"], "n": 2, "seed": 3, "max_tokens": 30, "logprobs": 1}
    request["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    whole, chunks = (
        server.client.completions.create(**request),
        list(server.client.completions.create(**request, stream=True)),
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 120)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert parts[0].prompt_token_ids == choice.prompt_token_ids


def test_chat_with_parts_logprobs_and_idle_fields(server):
    def chat(content, **extra):
        messages = [{"role": "user", "content": content}]
        request = {"model": "model", "temperature": 0, "max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2}
        return server.client.chat.completions.create(messages=messages, **request, **extra).choices[0]

    plain, parts = (chat("Hi"), chat([{"type": "text", "text": "Hi"}], tools=[], logit_bias={}, user="u", stop=None))
    assert (plain.message.role, plain.message.content) == ("assistant", parts.message.content)
    for entry in plain.logprobs.content:
        assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob


def test_the_bytes_of_logprobs_add_up_to_whole_characters(server):
    request = {"model": "model", "messages": HI, "logprobs": True, "extra_body": {"guided_choice": ["é访🙂"]}}
    *entries, _ = server.client.chat.completions.create(**request).choices[0].logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in "é访🙂".encode()]


def test_prompt_logprobs_come_once_in_a_stream_that_runs_ahead_of_them(server):
    request = {"model": "model", "messages": [{"role": "user", "content": "a" * 500}], "max_tokens": 4, "n": 2}
    request["extra_body"] = {"prompt_logprobs": 20, "ignore_eos": True}
    first, *rest = server.client.chat.completions.create(**request, stream=True)
    whole = server.client.chat.completions.create(**request)
    assert len(first.prompt_logprobs) == len(whole.prompt_logprobs) == whole.usage.prompt_tokens
    assert not any(chunk.model_extra for chunk in rest)
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in [first, *rest]) == 2


def test_small_routes(server):
    assert server.http.get("/ping").status_code == server.http.post("/ping").status_code == 200
    assert server.http.get("/version").json() == {"version": __version__}
    assert server.client.models.retrieve("model").max_model_len == 100_000
    counted = server.http.post("/tokenize", json={"prompt": "a访", "return_token_strs": True}).json()
    assert (counted["count"], counted["max_model_len"], counted["token_strs"][0]) == (4, 100_000, "a")
    assert server.http.post("/detokenize", json={"tokens": counted["tokens"]}).json() == {"prompt": "a访"}


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (1, False), (0, True), (3, True)])
def test_echo_scores_the_prompt_as_transformers_does(server, tiny, max_tokens, stream):
    """With 1, this is the request that lm-eval sends."""
    prompts, model = random_prompts(20, 1), oracle.load(tiny)
    request = {"model": "model", "prompt": prompts, "max_tokens": max_tokens, "logprobs": 1, "echo": True}
    extra = {"return_tokens_as_token_ids": True, "prompt_logprobs": 2, "ignore_eos": True}
    answer = server.client.completions.create(**request, temperature=0, stream=stream, extra_body=extra)
    choices = [choice for chunk in answer for choice in chunk.choices] if stream else answer.choices
    for index, prompt in enumerate(prompts):
        parts = [choice for choice in choices if choice.index == index]
        names, values, tops = (
            [value for part in parts for value in getattr(part.logprobs, column)]
            for column in ("tokens", "token_logprobs", "top_logprobs")
        )
        tokens = [int(name.split(":")[1]) for name in names]
        assert (tokens[: len(prompt)], len(tokens), values[0], tops[0]) == (
            prompt,
            len(prompt) + max_tokens,
            None,
            None,
        )
        with torch.no_grad():
            rows = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        assert values[1:] == pytest.approx(
            [float(row[token]) for row, token in zip(rows, tokens[1:], strict=True)], abs=2e-4
        )
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(rows.amax(-1).tolist(), abs=2e-4)
        scores = [
            step[str(token)]["logprob"] for step, token in zip(parts[0].prompt_logprobs[1:], prompt[1:], strict=True)
        ]
        assert scores == values[1 : len(prompt)]


def test_echo_of_text_with_a_bias(server):
    (bang,) = server.http.post("/tokenize", json={"prompt": "!"}).json()["tokens"]
    request = {"model": "model", "echo": True, "logprobs": 0, "logit_bias": {bang: 100}, "max_tokens": 2}
    (choice,) = server.client.completions.create(prompt="ab", **request).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("ab!!", [*"ab!!"], [0, 1, 2, 3])
    cut = server.client.completions.create(prompt="abc", **request, extra_body={"truncate_prompt_tokens": 1})
    assert (cut.choices[0].text, cut.usage.prompt_tokens) == ("c!!", 1)


def test_usage_in_every_chunk_and_a_salt_that_parts_caches(server):
    def usages(salt):
        options = {"include_usage": True, "continuous_usage_stats": True}
        extra = {"cache_salt": salt, "priority": -1, "min_tokens": 5}
        request = {"model": "model", "prompt": "s" * 40, "max_tokens": 5, "stream_options": options}
        return [chunk.usage for chunk in server.client.completions.create(**request, stream=True, extra_body=extra)]

    counts = [usage.completion_tokens for usage in usages("a")]
    assert counts == sorted(counts)
    assert counts[-2:] == [5, 5]
    assert [usages(salt)[-1].prompt_tokens_details.cached_tokens for salt in "ab"] == [32, 0]


def test_a_call_can_be_forced_from_a_model_without_a_format(server):
    request = {"model": "model", "messages": HI, "tools": [TOOL], "n": 2, "tool_choice": TOOL}
    for choice in server.client.chat.completions.create(**request).choices:
        assert [call.function.to_dict() for call in choice.message.tool_calls] == [{"name": "f", "arguments": "{}"}]


def test_an_unknown_model(server):
    with pytest.raises(openai.NotFoundError, match="This server has: model"):
        server.client.completions.create(model="other", prompt="a")


BAD = [
    ("completions", {}, "prompt"),
    ("completions", {"prompt": []}, "empty"),
    ("completions", {"prompt": [999]}, "vocabulary"),
    ("completions", {"prompt": "\ud800"}, "prompt"),
    ("completions", {"prompt": "a", "max_tokens": 100_000}, "maximum context length"),
    ("completions", {"prompt": "a" * 2_000_000}, "maximum context length is 100000 tokens. The prompt has far more"),
    ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
    ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature"),
    ("completions", {"prompt": "a", "seed": 2**70}, "seed"),
    ("completions", {"prompt": "a", "logprobs": 21}, "--max-logprobs"),
    ("completions", {"prompt": "a", "stop_token_ids": [2**70]}, "stop_token_ids"),
    ("completions", {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
    ("responses", {"input": "a", "max_tokens": 1}, "`max_tokens` is not supported"),
    ("messages", {"messages": HI, "max_tokens": 1, "n": 2}, "`n` is not supported"),
    ("completions", {"prompt": "a", "allowed_token_ids": []}, "at least one"),
    ("completions", {"prompt": "a", "allowed_token_ids": [64], "guided_regex": "a"}, "cannot be combined"),
    ("completions", {"prompt": "a" * 40_000, "n": 1024}, "Prompt tokens × n"),
    ("completions", {"prompt": "a" * 4000, "n": 64, "prompt_logprobs": 20}, "1 + logprobs"),
    ("completions", {"prompt": "1,2," * 2**21, "truncate_prompt_tokens": 5}, "far more than 262144"),
    ("completions", {"prompt": [VOCAB]}, "vocabulary"),
    ("completions", {"prompt": "a", "seed": 2**64}, "seed"),
    ("completions", {"prompt": "a", "top_k": 0.01}, "top_k"),
    ("completions", {"prompt": ""}, "empty"),
    ("completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ("completions", {"prompt": "a", "logit_bias": {VOCAB: 1}}, "logit_bias"),
    ("completions", {"prompt": "a", "n": 1025}, "up to 1024"),
    ("completions", {"prompt": ["a"] * 2049, "n": 2}, "4096 replies"),
    ("completions", {"prompt": "a", "stop": ["a"] * 257}, "256 stop strings"),
    ("completions", {"prompt": "a", "stop": "a" * 1025}, "1024 characters"),
    ("completions", {"prompt": "a", "guided_json": HUGE}, "262144 bytes"),
    ("completions", {"prompt": "a", "guided_json": {}, "guided_regex": "a"}, "two forms"),
    (
        "completions",
        {"prompt": "a", "structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
        "`whitespace_pattern`",
    ),
    ("chat/completions", {"messages": HI, "tools": [TOOL]}, "--tool-call-parser"),
    ("chat/completions", {"messages": HI, "tools": [TOOL] * 1025}, "1024 tools"),
    ("chat/completions", {"messages": HI, "tools": [{"function": {}}]}, "tools.0.function.name"),
    ("chat/completions", {"messages": HI, "tools": [TOOL], "tool_choice": TOOL, "guided_regex": "("}, "regex"),
    ("chat/completions", {"messages": HI, "tool_choice": "required"}, "at least one"),
    ("chat/completions", {"messages": HI, "chat_template": "{{ 1 }}"}, "--chat-template"),
    ("responses", {"input": [{"role": "user", "content": [IMAGE]}]}, "text only"),
    ("responses", {"input": "a", "tools": [{"type": "function"}]}, "tools.0.function.name"),
    ("completions", [], "JSON object"),
    ("chat/completions", {"messages": []}, "empty"),
    ("chat/completions", {"messages": [{"content": "a"}]}, "role"),
    ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "no vision tower"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "Only text"),
    ("chat/completions", {"messages": HI, "top_logprobs": 2}, "logprobs: true"),
    ("chat/completions", {"messages": HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
]


def test_bad_requests_beside_a_live_stream(server):
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as live:
        lines = live.iter_lines()
        for route, body, expected in BAD:
            response = server.http.post(
                f"/v1/{route}", content=json.dumps(body), headers={"content-type": "application/json"}
            )
            assert response.status_code == 400, body
            error = response.json()["error"]
            assert route == "messages" or error.keys() == {"message", "type", "param", "code"}
            assert expected in error["message"]
            assert '"finish_reason":null' in next(lines) + next(lines)


ODD = [None, True, 0, -1, 0.5, 2**64, float("inf"), "", "a", "\ud800", "\0", [], [None], [[]], ["a"], {}, {"type": []}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = [{"type": "text", "text": "a"}]
VALID = {
    "/v1/completions": {"prompt": [[1]], "max_tokens": 1, "echo": True, "logprobs": 1, "logit_bias": {"1": 1}},
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "content": TEXT, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1"},
        ],
        **{"max_tokens": 1, "tools": [TOOL], "tool_choice": TOOL, "echo": True},
    },
    "/v1/responses": {
        "input": [*HI, {"type": "function_call", "call_id": "1", "name": "f", "arguments": ""}],
        **{"max_output_tokens": 1, "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]}],
        **{
            "max_tokens": 1,
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
            "tool_choice": {"type": "any"},
        },
    },
    "/v1/messages/count_tokens": {"messages": HI, "system": TEXT, "thinking": {"type": "adaptive"}},
    "/tokenize": {"messages": HI, "tools": [TOOL]},
    "/detokenize": {"tokens": [1]},
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", VALID)
def test_no_odd_value_in_any_field_gives_a_server_error(server, route):
    """Fields come from the server's own OpenAPI document, so a new one is covered."""
    document, generator = server.http.get("/openapi.json").json(), random.Random(route)
    name = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    fields = document["components"]["schemas"][name.split("/")[-1]]["properties"]
    valid = dict.fromkeys(fields) | VALID[route]
    assert server.http.post(route, json=valid).status_code == 200
    for place in range(len(list(places(valid)))):
        for value in generator.sample(ODD, 4):
            holder, key = list(places(body := json.loads(json.dumps(valid))))[place]
            holder[key] = value
            if not (key in ("max_tokens", "max_output_tokens") and value is None):  # would fill the context
                response = server.http.post(
                    route, content=json.dumps(body), headers={"content-type": "application/json"}
                )
                assert response.status_code in (200, 400, 404), (key, value, response.text)


@pytest.mark.parametrize("stream", [False, True])
def test_abandoned_requests_stop_running(server, stream):
    before = server.metrics()["generation_tokens_total"]
    for _ in range(3):
        if stream:
            with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}, timeout=20) as live:
                next(live.iter_lines())
        else:
            with pytest.raises(httpx.ReadTimeout):
                server.http.post("/v1/completions", json=LONG, timeout=0.3)
    assert server.http.post("/v1/completions", json={"prompt": "a"}, timeout=20).status_code == 200
    deadline = time.monotonic() + 60
    while any(server.metrics()[name] for name in ("num_requests_running", "num_requests_waiting")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert server.metrics()["generation_tokens_total"] - before < LONG["max_tokens"]
    assert any(server.worker.cpu_percent(0.3) < 10 for _ in range(10))
    assert "Traceback" not in server.log
