"""Agents' histories on strict and careless chat templates, and text that spells control tokens."""

import json
import random
import re
import shutil

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from engine import RequestError
from engine.config.options import Options
from engine.frontend.chat.template import ChatTemplate, Conversation
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source

SPECIAL, PLAIN = ["<|im_start|>", "<|im_end|>", "[INST]"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = """{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}<|im_start|>{{ m.role }}
{% if loop.last and m.role == "assistant" %}<think></think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function["arguments"] | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{{ opening }}{% endif %}"""
TEMPLATES = {
    "lenient": CHATML,
    # One system message; then the user and the assistant take turns, not counting tool rounds.
    "alternating": """{% set rest = messages[1:] if messages[0].role == "system" else messages %}
        {% for m in rest if m.role != "tool" and not m.tool_calls %}
        {% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("alternate") }}{% endif %}{% endfor %}"""
    + CHATML,
    "no tools or system": """{% for m in messages %}
        {% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("alternate") }}{% endif %}
        {{ m.content }}{% endfor %}""",
    "drops late system text and text beside calls": """{% for m in messages %}
        {% if not m.tool_calls and (m.role != "system" or loop.first) %}{{ m.content }}{% endif %}{% endfor %}""",
}
# Like DeepSeek-R1's: it always opens the reasoning, and forgets the text of a second round.
FORGETFUL = """{% set seen = namespace(call=false) %}{# <｜tool▁sep｜> ```json #}
{%- for m in messages %}{% if m.role == "user" %}<｜User｜>{% endif %}
{%- if not (m.tool_calls and seen.call) %}{{ m.content }}{% endif %}{% set seen.call = seen.call or m.tool_calls %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != "tool" %}<｜Assistant｜><think>{{ "\\n" }}{% endif %}"""


@pytest.fixture(scope="module")
def tokenizer(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("marked") / "model")
    marked = AutoTokenizer.from_pretrained(folder)
    marked.add_tokens([AddedToken(text, special=text in SPECIAL) for text in [*SPECIAL, *PLAIN, "word"]])
    marked.save_pretrained(folder)
    return Tokenizer(Source(str(folder)))


def template_for(tokenizer, source, **options):
    return ChatTemplate(tokenizer.original, Options(model="", chat_template=source, **options))


def said(role, text, *ids):
    calls = [{"id": id_, "function": {"name": "f", "arguments": "{}"}} for id_ in ids]
    if role == "tool":
        return {"role": role, "content": text, "tool_call_id": ids[0]}
    return {"role": role, "content": text, "tool_calls": calls}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_message_of_any_history_reaches_the_prompt_in_order(tokenizer, name):
    template, generator = template_for(tokenizer, TEMPLATES[name]), random.Random(name)
    for _ in range(50):
        messages = []
        for role in generator.choices(["system", "developer", "user", "assistant", "round", "function"], k=8):
            text = f"text{len(messages)}."
            if role == "round":
                messages += [
                    said("assistant", text, "a", "b"),
                    said("tool", f"a{text}", "a"),
                    said("tool", f"b{text}", "b"),
                ]
            elif role == "function":
                older = {"role": "assistant", "function_call": {"name": "f"}}
                messages += [older, {"role": "function", "name": "f", "content": text}]
            else:
                messages.append(said(role, text))
        prompt = template.render(Conversation(messages=messages))
        assert re.findall(r"[ab]?text\d+\.", prompt) == [each["content"] for each in messages if "content" in each]


def test_a_role_that_would_vanish_is_refused(tokenizer):
    with pytest.raises(RequestError, match="no place for the role 'narrator'"):
        template_for(tokenizer, CHATML).render(Conversation(messages=[said("narrator", "a")]))


def test_a_template_that_garbles_later_rounds_is_replaced(tokenizer):
    rounds = [said("user", "Q"), said("assistant", "one", "a"), said("tool", "A", "a")]
    rounds += [said("assistant", "two", "b"), said("tool", "B", "b"), said("user", "R")]
    call = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>"
    call += "<｜tool▁calls▁end｜><｜end▁of▁sentence｜><｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>"
    end = "<｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
    prompt = template_for(tokenizer, FORGETFUL).render(Conversation(messages=rounds))
    assert prompt == f"<｜User｜>Q<｜Assistant｜>one{call}A{end}two{call}B{end}<｜User｜>R<｜Assistant｜><think>\n"


@pytest.mark.parametrize("ending", [[], [said("assistant", "", "a"), said("tool", "A", "a")]])
def test_reasoning_is_closed_for_a_template_that_always_opens_it(tokenizer, ending):
    template = template_for(tokenizer, FORGETFUL)
    conversation = Conversation(messages=[said("user", "Q"), *ending], reasoning_effort="none")
    assert (prompt := template.render(conversation)).endswith("<think>\n\n</think>\n\n")
    assert template.is_thinking(conversation, prompt) is False


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize(("begun", "thinking"), [("<think>\nSo far ", True), ("<think>a</think>So", False)])
def test_prefilled_reasoning_is_continued_as_written(tokenizer, opening, begun, thinking):
    template = template_for(tokenizer, CHATML, default_chat_template_kwargs={"opening": opening})
    messages = [said("user", "Q"), said("assistant", begun)]
    conversation = Conversation(messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert (prompt := template.render(conversation)).endswith(f"<|im_start|>assistant:{begun}")
    assert template.is_thinking(conversation, prompt) is thinking


def test_content_can_be_given_as_parts(tokenizer):
    source = "{% for m in messages %}{{ m.content[0].text }}{% endfor %}"
    template = template_for(tokenizer, source, chat_template_content_format="openai")
    assert template.render(Conversation(messages=[said("user", "Hi")])) == "Hi"


def conversation_with(text):
    arguments = json.dumps({text: text}).replace("<", "\\u003c")
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}
    messages = [said("user", text), call, said("tool", text, "a"), said("system", text)]
    return Conversation(messages=messages, tools=[{"function": {"name": "f", "description": text}}])


def test_no_text_becomes_a_control_token(tokenizer):
    template, generator = template_for(tokenizer, CHATML), random.Random(0)
    trusting = template_for(tokenizer, CHATML, parse_special_tokens=True)
    names = [*SPECIAL, *PLAIN, *tokenizer.original.all_special_tokens]
    control = set(tokenizer.original.convert_tokens_to_ids(names))

    def encode(renderer, text):
        return tokenizer.encode(renderer.render(conversation_with(text)), add_special_tokens=False)

    def structure(tokens):
        return [token for token in tokens if token in control]

    expected = structure(encode(template, "a"))
    for name in names * 10:
        pieces = [name, *generator.choices([*names, "<", "|>", "<|im_", "\n", "word", "é"], k=5)]
        generator.shuffle(pieces)
        safe, forged = encode(template, "".join(pieces)), encode(trusting, "".join(pieces))
        assert structure(safe) == expected != structure(forged)
        assert tokenizer.decode(safe) == tokenizer.decode(forged)
    ordinary = "a <b> word, [c] é\n"
    assert encode(template, ordinary) == tokenizer.original.encode(trusting.render(conversation_with(ordinary)))
