import json
import time

import openai
import pytest

from support import oracle
from support.checkpoints import random_prompts
from support.servers import serve

HI = [{"role": "user", "content": "Hi"}]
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


def test_an_unknown_model(server):
    with pytest.raises(openai.NotFoundError, match="This server has: model"):
        server.client.completions.create(model="other", prompt="a")


BAD = [
    ("completions", {}, "prompt"),
    ("completions", {"prompt": []}, "empty"),
    ("completions", {"prompt": [999]}, "vocabulary"),
    ("completions", {"prompt": "\ud800"}, "prompt"),
    ("completions", {"prompt": "a", "max_tokens": 100_000}, "maximum context length"),
    ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
    ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature"),
    ("completions", {"prompt": "a", "seed": 2**70}, "seed"),
    ("completions", {"prompt": "a", "logprobs": 21}, "--max-logprobs"),
    ("completions", {"prompt": "a", "stop_token_ids": [2**70]}, "stop_token_ids"),
    ("completions", {"prompt": "a", "no_such_field": 1}, "no_such_field"),
    ("completions", [], "JSON object"),
    ("chat/completions", {"messages": []}, "empty"),
    ("chat/completions", {"messages": [{"content": "a"}]}, "role"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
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
            assert error.keys() == {"message", "type", "param", "code"}
            assert expected in error["message"]
            assert '"finish_reason":null' in next(lines) + next(lines)


@pytest.mark.parametrize("stream", [False, True])
def test_abandoned_requests_give_up_their_seats(server, stream):
    import httpx

    for _ in range(3):
        if stream:
            with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}, timeout=20) as live:
                next(live.iter_lines())
        else:
            with pytest.raises(httpx.ReadTimeout):
                server.http.post("/v1/completions", json=LONG, timeout=0.3)
    assert server.http.post("/v1/completions", json={"prompt": "a"}, timeout=20).status_code == 200
    time.sleep(0.3)
    assert server.worker.cpu_percent(0.5) < 10
    assert "Traceback" not in server.log
