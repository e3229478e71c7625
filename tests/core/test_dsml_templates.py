"""The prompts of DeepSeek-V3.2 and V4, which have no published template. The expected texts follow their encoders."""

import json

import pytest
from transformers import AutoTokenizer

from engine.config.options import Options
from engine.frontend.chat.catalog import missing_template
from engine.frontend.chat.template import ChatTemplate, Conversation

START, USER, REPLY, END = "<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é"}}]
CALLS = [
    {"id": "one", "function": {"name": "f", "arguments": json.dumps({"a": "x\n", "items": [1, "é"]})}},
    {"id": "two", "function": {"name": "f", "arguments": "{}"}},
]
INVOKES = (
    '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">x\n</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="items" string="false">[1, "é"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n'
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [said("system", "S"), said("user", "Q1"), said("assistant", "A1", reasoning="R1"), said("user", "Q2")]
ROUND = [
    said("assistant", "A2", reasoning="R2", tool_calls=CALLS),
    said("tool", "T2", tool_call_id="two"),
    said("tool", "T1", tool_call_id="one"),
]


@pytest.fixture(scope="module")
def templates(tiny):
    def make(name):
        tokenizer = AutoTokenizer.from_pretrained(tiny)
        tokenizer.chat_template = missing_template(name)
        return ChatTemplate(tokenizer, Options(model=""))

    return {name: make(name) for name in ("deepseek_v32", "deepseek_v4")}


@pytest.mark.parametrize(("name", "reasoning"), [("deepseek_v32", "deepseek_v3"), ("deepseek_v4", "deepseek_v4")])
def test_a_chat_forgets_earlier_reasoning(name, reasoning, templates):
    template = templates[name]
    assert (template.reasoning.name, template.tools.name) == (reasoning, name)
    history = f"{START}S{USER}Q1{REPLY}</think>A1{END}{USER}Q2{REPLY}"
    for settings, thinks in [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"template_arguments": {"thinking": True}}, True),
        ({"template_arguments": {"enable_thinking": True}}, True),
    ]:
        conversation = Conversation(messages=CHAT, **settings)
        prompt = template.render(conversation)
        assert prompt == history + ("<think>" if thinks else "</think>")
        assert template.is_thinking(conversation, prompt) == thinks


def test_v32_keeps_the_reasoning_since_the_last_question(templates):
    prompt = templates["deepseek_v32"].render(Conversation(messages=CHAT + ROUND, tools=TOOLS, wants_reasoning=True))
    assert prompt.startswith(f"{START}S\n\n## Tools\n\nYou have access")
    assert prompt.endswith(
        f'<functions>\n{{"name": "f", "description": "é"}}\n</functions>\n{USER}Q1{REPLY}</think>A1{END}'
        f"{USER}Q2{REPLY}<think>R2</think>A2\n\n<｜DSML｜function_calls>\n{INVOKES}</｜DSML｜function_calls>{END}"
        "\n\n<function_results>\n<result>T1</result>\n<result>T2</result>\n</function_results>\n\n<think>"
    )


def test_v4_keeps_all_reasoning_when_it_has_tools(templates):
    messages = [*CHAT, *ROUND, said("user", "Q3")]
    prompt = templates["deepseek_v4"].render(Conversation(messages=messages, tools=TOOLS, reasoning_effort="max"))
    assert prompt.startswith(f"{START}Reasoning Effort: Beyond maximum")
    assert "\n\nS\n\n## Tools\n\nYou have access to a set of tools to help" in prompt
    assert '### Available Tool Schemas\n\n{"name": "f", "description": "é"}\n\nYou MUST' in prompt
    assert prompt.endswith(
        f"tool calls.\n{USER}Q1{REPLY}<think>R1</think>A1{END}"
        f"{USER}Q2{REPLY}<think>R2</think>A2\n\n<｜DSML｜tool_calls>\n{INVOKES}</｜DSML｜tool_calls>{END}"
        f"{USER}<tool_result>T1</tool_result>\n\n<tool_result>T2</tool_result>\n\nQ3{REPLY}<think>"
    )


def test_late_system_messages_and_replies_in_a_row_reach_the_prompt(templates):
    messages = [said("developer", "D"), *CHAT[:3], said("assistant", "A2"), said("system", "late"), CHAT[3]]
    assert templates["deepseek_v4"].render(Conversation(messages=messages)) == (
        f"{START}D\n\nS{USER}Q1{REPLY}</think>A1\n\nA2{END}{USER}late\n\nQ2{REPLY}</think>"
    )


def test_other_models_get_no_template():
    assert missing_template("llama") is missing_template(None) is None
