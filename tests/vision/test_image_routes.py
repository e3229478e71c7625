"""Pictures through every route, with the real clients, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support import oracle
from support.picture_hosts import PICTURE, hosting
from support.pictures import as_base64, data_url, saved
from support.servers import run_engine, serve
from support.towers import TinyVision, picture

ONE, TWO = picture(100, 60), picture(50, 90)
FLAGS = "--device", "cpu", "--dtype", "float32", "--max-model-len", 400
EXACT = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
# The tiny template knows no tool calls, so they are written in the assistant's text.
ROUND = 'user: [IMG]Look<end>assistant: {"name": "look", "arguments": {}}<end>tool: Saw[IMG]<end>assistant: '


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return TinyVision("ministral3", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def model(seeing):
    return seeing.load()


@pytest.fixture(scope="module")
def server(seeing):
    flags = "--limit-mm-per-prompt", "image=20,video=0", "--allowed-media-domains", "127.0.0.1"
    with serve(seeing.folder, *FLAGS, *flags, "--allowed-local-media-path", seeing.folder) as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)


def part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def asking(*content):
    return [{"role": "user", "content": [{"type": "text", "text": c} if isinstance(c, str) else c for c in content]}]


def chat(server, messages, **extra):
    return server.client.chat.completions.create(
        model="model",
        messages=messages,
        max_tokens=6,
        temperature=0,
        logprobs=True,
        top_logprobs=5,
        extra_body=EXACT | extra,
    )


def assert_answers(answer, ids, expected):
    assert answer.prompt_token_ids == ids
    assert answer.usage.prompt_tokens == len(ids)
    for choice in answer.choices:
        tops = [step.top_logprobs for step in choice.logprobs.content]
        steps = [{int(each.token.split(":")[1]): each.logprob for each in top} for top in tops]
        oracle.assert_exact(expected, [(ids, choice.token_ids, steps)])


def test_chat_with_two_pictures_and_two_choices(server, seeing, model):
    messages = asking("a", part(ONE), "b", part(TWO))
    ids, expected = seeing.prompt(model, "user: a[IMG]b[IMG]<end>assistant: ", [ONE, TWO])
    assert_answers(chat(server, messages, n=2), ids, expected)
    encoded = server.metrics()["encoded_images_total"]
    again = chat(server, messages)
    assert_answers(again, ids, expected)
    assert again.usage.prompt_tokens_details.cached_tokens > 0
    assert server.metrics()["encoded_images_total"] == encoded >= 2
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == ids


def test_a_tools_picture_in_all_three_apis(server, claude, seeing, model):
    ids, expected = seeing.prompt(model, ROUND, [ONE, TWO])
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = asking("Saw", part(TWO))[0] | {"role": "tool", "tool_call_id": "a"}
    answer = chat(server, [*asking(part(ONE), "Look"), {"role": "assistant", "tool_calls": [call]}, result])
    assert_answers(answer, ids, expected)
    text, greedy = answer.choices[0].message.content, {"temperature": 0, "ignore_eos": True}

    one, two = ({"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in (ONE, TWO))
    items = [
        {"role": "user", "content": [one, {"type": "input_text", "text": "Look"}]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Saw"}, two]},
    ]
    response = server.client.responses.create(model="model", input=items, max_output_tokens=6, extra_body=greedy)
    assert (response.output_text, response.usage.input_tokens) == (text, len(ids))
    assert response.usage.input_tokens_details.cached_tokens == (len(ids) - 1) // 16 * 16

    sources = ({"type": "base64", "media_type": "image/png", "data": as_base64(image)} for image in (ONE, TWO))
    one, two = ({"type": "image", "source": source} for source in sources)
    messages = [
        *asking(one, "Look"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        *asking({"type": "tool_result", "tool_use_id": "a", "content": asking("Saw", two)[0]["content"]}),
    ]
    with claude.messages.stream(model="model", messages=messages, max_tokens=6, extra_body=greedy) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == text
    assert message.usage.cache_read_input_tokens == (len(ids) - 1) // 16 * 16
    assert claude.messages.count_tokens(model="model", messages=messages).input_tokens == len(ids)


def test_a_requests_own_size(server, seeing, model):
    size = {"size": {"longest_edge": 56}}
    ids, expected = seeing.prompt(model, "user: [IMG]<end>assistant: ", [ONE], **size)
    assert len(ids) < chat(server, asking(part(ONE))).usage.prompt_tokens
    assert_answers(chat(server, asking(part(ONE)), mm_processor_kwargs=size), ids, expected)


def test_prompt_logprobs_and_echo(server, seeing, model):
    ids, expected = seeing.prompt(model, "user: [IMG]<end>assistant: It is", [ONE])
    messages = [*asking(part(ONE)), {"role": "assistant", "content": "It is"}]
    answer = chat(server, messages, prompt_logprobs=0, echo=True, continue_final_message=True)
    assert answer.choices[0].message.content.startswith("It is")
    table = oracle.logprobs(expected, ids[:1], ids[1:]).tolist()
    reported = [step[str(token)]["logprob"] for step, token in zip(answer.prompt_logprobs[1:], ids[1:], strict=True)]
    assert reported == pytest.approx([row[token] for row, token in zip(table, ids[1:], strict=True)], abs=2e-4)


def test_truncation_spares_pictures(server, seeing, model):
    messages = asking("Some words", part(ONE))
    ids, expected = seeing.prompt(model, "[IMG]<end>assistant: ", [ONE])
    assert_answers(chat(server, messages, truncate_prompt_tokens=len(ids)), ids, expected)
    with pytest.raises(openai.BadRequestError, match="first picture begins after 16"):
        chat(server, messages, truncate_prompt_tokens=len(ids) - 1)


def test_a_slow_host_holds_up_no_other_request(server, seeing, model):
    PICTURE.save(path := seeing.folder / "picture.png")
    ids, expected = seeing.prompt(model, "user: [IMG]<end>assistant: ", [PICTURE])
    with hosting("127.0.0.1") as host, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(chat, server, asking(*[part(f"{host.url}/held")] * 4))
        assert host.holding.wait(60)
        try:
            for url in (data_url(PICTURE), path.as_uri(), f"{host.url}/picture"):
                answer = chat(server, asking(part(url)))
                assert answer.prompt_token_ids == ids
            assert not slow.done()
        finally:
            host.release.set()
        assert slow.result().usage.completion_tokens == 6
    assert_answers(answer, ids, expected)


BROKEN = part(data_url(saved(ONE)[:200]))
LARGE = part(picture(140, 140))
BAD = [
    (asking(part(ONE), BROKEN), {}, "Picture 2 of 2 is broken"),
    (asking(part("data:video/mp4;base64,AAAA")), {}, "Picture 1 of 1 is not a PNG"),
    (asking(*[BROKEN] * 21), {}, "Picture 21 of 21 is past the limit of 20"),
    (asking(*[LARGE] * 19, BROKEN), {}, "maximum context length is 400 tokens. .* up to picture 17 of 20"),
    (asking(*[LARGE] * 14), {}, "maximum context length is 400 tokens. The prompt has 438"),
    (asking({"type": "image_url", "uuid": "a"}), {}, "no picture in `image_url`"),
    (asking({"type": "image_url", "image_url": {"url": [1]}}), {}, "Picture 1 of 1 is of type list"),
    *((asking({"type": kind}), {}, f"type '{kind}'") for kind in ("video_url", "input_audio", "file", "image_embeds")),
    (asking(part(ONE)), {"mm_processor_kwargs": {"size": {"longest_edge": 280}}}, "could have 100 tokens"),
    (asking(part(ONE)), {"mm_processor_kwargs": {"image_mean": 0}}, "does not take 'image_mean'"),
    (asking(part(ONE)), {"media_io_kwargs": {"image": {}}}, "--media-io-kwargs"),
]


def test_bad_pictures_get_a_400_that_names_them(server, claude):
    for messages, extra, expected in BAD:
        with pytest.raises(openai.BadRequestError, match=expected):
            chat(server, messages, **extra)
    with pytest.raises(openai.BadRequestError, match="Picture 1 of 1 is broken") as caught:
        server.client.responses.create(model="model", input=asking(BROKEN))
    assert caught.value.param == "input"
    with pytest.raises(openai.BadRequestError, match="stores no files"):
        server.client.responses.create(model="model", input=asking({"type": "input_image", "file_id": "a"}))
    with hosting("127.0.0.2") as other:
        for block, expected in [
            ({"type": "image", "source": {"type": "url", "url": f"{other.url}/picture"}}, "--allowed-media-domains"),
            ({"type": "image", "source": {"type": "file", "file_id": "a"}}, "type 'file'"),
            ({"type": "document", "source": {"type": "base64", "data": ""}}, "type 'document'"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=expected):
                claude.messages.create(model="model", messages=asking(block), max_tokens=1)
        assert other.connections == 0
    assert chat(server, asking("[IMG]", part(ONE))).usage.completion_tokens == 6


@pytest.mark.matrix
def test_a_batch_with_pictures(seeing, model, tmp_path):
    request = {"max_tokens": 4, "temperature": 0} | EXACT
    bodies = [request | {"messages": asking(each)} for each in (part(ONE), BROKEN)]
    lines = [{"custom_id": index, "url": "/v1/chat/completions", "body": body} for index, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert run_engine("run-batch", seeing.folder, *FLAGS, "-i", tmp_path / "in", "-o", tmp_path / "out").returncode == 0
    good, bad = sorted(map(json.loads, (tmp_path / "out").read_text().splitlines()), key=lambda line: line["custom_id"])
    ids, expected = seeing.prompt(model, "user: [IMG]<end>assistant: ", [ONE])
    reply = good["response"]["body"]["choices"][0]["token_ids"]
    assert reply == oracle.logprobs(expected, ids, reply).argmax(-1).tolist()
    assert bad["error"]["message"].startswith("Line 2: Picture 1 of 1 is broken")


@pytest.mark.matrix
def test_a_server_without_its_tower_says_why(seeing):
    with serve(seeing.folder, *FLAGS, "--language-model-only") as text_only:
        with pytest.raises(openai.BadRequestError, match=r"text only: .*--language-model-only"):
            chat(text_only, asking(part(ONE)))
        assert chat(text_only, asking("Hi")).usage.completion_tokens == 6
