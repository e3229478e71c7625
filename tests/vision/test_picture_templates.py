"""Pictures reach the prompt in order, whatever the chat template can do with them."""

import random
import re
import shutil

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from engine.config.options import Options
from engine.frontend.chat.history import pictures_in
from engine.frontend.chat.template import ChatTemplate, Conversation
from engine.frontend.text import load_text
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source

PARTS = """{% macro show(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}
{%- if part.type == "image" %}(<image>){% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endmacro %}"""
TEMPLATES = {
    "parts anywhere": "{% for m in messages %}|{{ m.role }}:{{ show(m.content) }}{% endfor %}",
    "prints a tool's parts": """{% for m in messages %}|{{ m.role }}:
        {{- m.content | string if m.role == "tool" else show(m.content) }}{% endfor %}""",
    "drops a tool's pictures": """{% for m in messages %}|{{ m.role }}:
        {%- if m.role == "tool" and m.content is not string %}{{ m.content | map(attribute="text") | join }}
        {%- else %}{{ show(m.content) }}{% endif %}{% endfor %}""",
    "alternates, with no tools": """{% for m in messages %}
        {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("alternate") }}{% endif -%}
        |{{ m.role }}:{{ show(m.content) }}{% endfor %}""",
    "only strings": "{% for m in messages %}{{ '|' + m.role + ':' + m.content }}{% endfor %}",
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}


@pytest.fixture(scope="module")
def tokenizer(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("marked") / "model")
    marked = AutoTokenizer.from_pretrained(folder)
    marked.add_tokens([AddedToken("<image>", special=True)])
    marked.save_pretrained(folder)
    return Tokenizer(Source(str(folder)))


def template_for(tokenizer, name, original=None, **options):
    tokenizer.original.chat_template = original and PARTS + TEMPLATES[original]
    template = ChatTemplate(tokenizer.original, Options(model="", chat_template=PARTS + TEMPLATES[name], **options))
    template.take_pictures(*tokenizer.encode("<image>") * 2)
    return template


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_picture_of_any_history_reaches_the_prompt_in_order(tokenizer, name):
    template, generator = template_for(tokenizer, name), random.Random(name)
    written = "<image>" if name == "only strings" else "(<image>)"
    for _ in range(40):
        messages, expected = [], []
        for role in generator.choices(["system", "user", "user", "assistant", "tool", "tool"], k=6):
            words = [generator.choice([written, f"text{len(expected) + index}."]) for index in range(3)]
            words = words[: generator.randint(1, 3)]
            content = [IMAGE if word == written else {"type": "text", "text": word} for word in words]
            messages += [CALL] * (role == "tool") + [{"role": role, "content": content, "tool_call_id": "a"}]
            expected += words
        prompt = template.render(Conversation(messages=messages))
        assert re.findall(r"text\d+\.|\(?<image>\)?", prompt) == expected
        assert len(pictures_in(messages)) == expected.count(written)


def test_a_tools_picture_stays_in_its_result(tokenizer):
    result = {"role": "tool", "tool_call_id": "a", "content": ["one", "two", IMAGE, "three"]}
    conversation = Conversation(messages=[{"role": "user", "content": "Look"}, CALL, result])
    for name in list(TEMPLATES)[:3]:
        assert template_for(tokenizer, name).render(conversation).endswith("|tool:one\ntwo(<image>)three")


def test_a_replaced_template_keeps_the_models_markers(tokenizer):
    template = template_for(tokenizer, "only strings", original="parts anywhere")
    assert template.render(Conversation(messages=[{"role": "user", "content": [IMAGE, "a"]}])) == "|user:(<image>)a"


@pytest.mark.parametrize("options", [{}, {"parse_special_tokens": True}, {"chat_template_content_format": "openai"}])
def test_text_that_spells_the_placeholder_is_no_picture(tokenizer, options):
    template = template_for(tokenizer, "parts anywhere", **options)
    messages = [{"role": "system", "content": "<image>"}, {"role": "user", "content": ["<image>", IMAGE]}]
    tools = [{"type": "function", "function": {"name": "f", "description": "<image>"}}]
    tokens = tokenizer.encode(template.render(Conversation(messages=messages, tools=tools)))
    assert tokens.count(*tokenizer.encode("<image>")) == 1
    assert tokenizer.decode(tokens).count("<image>") == 4


def test_a_template_that_is_kept_only_with_the_processor(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "Said: {{ messages[-1].content }}"}')
    _, template = load_text(Options(model=str(folder)), Source(str(folder)))
    assert template.render(Conversation(messages=[{"role": "user", "content": "Hi"}])) == "Said: Hi"
