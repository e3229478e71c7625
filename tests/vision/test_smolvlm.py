"""SmolVLM on its real weights, through both clients, against transformers."""

import anthropic
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer

from engine.model.checkpoint.source import Source
from support import oracle
from support.pictures import as_base64, data_url
from support.servers import serve
from support.towers import WithImages, transformers_inputs

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What color is the circle?"}
TOKENS = 8

pytestmark = pytest.mark.matrix


def circle(color):
    image = Image.new("RGB", (400, 180), "white")
    ImageDraw.Draw(image).circle((200, 90), 70, color)
    return image


@pytest.fixture(scope="module")
def server():
    with serve(SMOLVLM, "--device", "cpu", "--dtype", "float32", "--max-model-len", 512) as started:
        yield started


@pytest.mark.parametrize(
    ("color", "kwargs"), [("red", {"do_image_splitting": False}), ("blue", {"size": {"longest_edge": 1024}})]
)
def test_both_clients_get_transformers_reply(server, color, kwargs):
    image, source, tokenizer = circle(color), Source(SMOLVLM), AutoTokenizer.from_pretrained(SMOLVLM)
    settings = source.read_json("preprocessor_config.json") | kwargs
    inputs, (tiles,) = transformers_inputs(source.read_json("config.json"), settings, [image])
    conversation = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text.replace("<image>", tiles), add_special_tokens=False)
    request = {"model": "model", "max_tokens": TOKENS}
    extra = {"temperature": 0, "mm_processor_kwargs": kwargs}

    content = [{"type": "image_url", "image_url": {"url": data_url(image)}}, QUESTION]
    answer = server.client.chat.completions.create(
        **request,
        messages=[{"role": "user", "content": content}],
        logprobs=True,
        top_logprobs=5,
        extra_body=extra | {"return_token_ids": True, "return_tokens_as_token_ids": True},
    )
    (choice,) = answer.choices
    assert answer.prompt_token_ids == ids
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    table = oracle.logprobs(WithImages(model, inputs), ids, choice.token_ids)
    assert choice.token_ids == table.argmax(-1).tolist()
    for row, step in zip(table, choice.logprobs.content, strict=True):
        for each in step.top_logprobs:
            assert each.logprob == pytest.approx(float(row[int(each.token.split(":")[1])]), abs=1e-3)
    expected = tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert color in expected.lower()

    direct = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", max_retries=0, http_client=direct)
    content[0] = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_base64(image)}}
    # With another salt, it is computed again.
    message = claude.messages.create(
        **request, messages=[{"role": "user", "content": content}], extra_body=extra | {"cache_salt": "a"}
    )
    assert (message.content[0].text, message.usage.input_tokens) == (expected, len(ids))
    assert choice.message.content == expected
