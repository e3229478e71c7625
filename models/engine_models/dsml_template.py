"""The chat formats of DeepSeek-V3.2 and V4, whose checkpoints have a Python encoder and no template.

The instructions are the texts that the models were trained with, so they must stay as they are, to the character.
The templates show only the system messages at the start, and refuse two replies in a row. The engine then gives the
other system messages to the user, and merges the replies.
"""

import json

from engine.formats import FallbackTemplate


def _example(section: str, placeholder: str) -> str:
    return (
        f"<｜DSML｜{section}>\n"
        f'<｜DSML｜invoke name="{placeholder}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
        "...\n</｜DSML｜invoke>\n"
        f'<｜DSML｜invoke name="{placeholder}2">\n'
        f"...\n</｜DSML｜invoke>\n</｜DSML｜{section}>"
    )


_V32_TEXTS = {
    "before_schemas": (
        "## Tools\n\nYou have access to a set of tools you can use to answer the user's question.\n"
        'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your '
        f"reply to the user:\n{_example('function_calls', '$FUNCTION_NAME')}\n\n"
        "String and scalar parameters should be specified as is without any escaping or quotes, while lists and "
        'objects should use JSON format. The "string" attribute should be set to "true" for string type parameters '
        'and "false" for other types (numbers, booleans, arrays, objects).\n\n'
        "If the thinking_mode is enabled, then after function results you should strongly consider outputting a "
        "thinking block. Here is an example:\n\n<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n"
        "<function_results>\n...\n</function_results>\n\n<think>...thinking about results</think>\n\n"
        "Here are the functions available in JSONSchema format:\n<functions>\n"
    ),
    "after_schemas": "</functions>\n",
    "section": "function_calls>",
    "efforts": {},
}
_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose "
    "the problem into its most fundamental components, trace every causal chain to its root, and resolve the "
    "underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_V4_TEXTS = {
    "before_schemas": (
        "## Tools\n\nYou have access to a set of tools to help answer the user's question. You can invoke tools by "
        f'writing a "<｜DSML｜tool_calls>" block like the following:\n\n{_example("tool_calls", "$TOOL_NAME")}\n\n'
        'String parameters should be specified as is and set `string="true"`. For all other types (numbers, '
        'booleans, arrays, objects), pass the value in JSON format and set `string="false"`.\n\n'
        "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
        "<think>...</think> BEFORE any tool calls or final response.\n\n"
        "Otherwise, output directly after </think> with tool calls or final response.\n\n"
        "### Available Tool Schemas\n\n"
    ),
    "after_schemas": (
        "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
    ),
    "section": "tool_calls>",
    "efforts": {"high": _HIGH_EFFORT, "xhigh": _HIGH_EFFORT, "max": _MAX_EFFORT},
}

# Each model's own part defines `question`, `results` and `reply_start`, and which replies keep their reasoning.
_V32 = r"""
{%- macro question(text, before) %}<｜User｜>{{ text }}{% endmacro %}
{%- macro results(outputs, before) %}
    {{- "\n\n<function_results>" }}
    {%- for text in outputs %}{{ "\n<result>" + text + "</result>" }}{% endfor %}
    {{- "\n</function_results>" }}
{%- endmacro %}
{%- macro reply_start(before) %}{{ "\n\n" if before == "tool" else "<｜Assistant｜>" }}{% endmacro %}
{%- set forgets_before = ["user"] %}"""
_V4 = r"""
{%- macro question(text, before) %}{{ "\n\n" if before in ("user", "tool") else "<｜User｜>" }}{{ text }}{% endmacro %}
{%- macro results(outputs, before) %}
    {%- for text in outputs %}
        {{- question("<tool_result>" + text + "</tool_result>", before if loop.first else "tool") }}
    {%- endfor %}
{%- endmacro %}
{%- macro reply_start(before) %}<｜Assistant｜>{% endmacro %}
{%- set forgets_before = [] if tools or not drop_thinking | default(true) else ["user", "tool"] %}"""

_CONVERSATION = r"""
{%- set thinks = thinking if thinking is defined else enable_thinking | default(false) %}
{%- set state = namespace(system=[], before="", forgotten=-1, call_ids=[], outputs=[]) %}
{%- for message in messages %}
    {%- if message.role == "system" and state.system | length == loop.index0 %}
        {%- set state.system = state.system + [message.content] %}
    {%- elif message.role in forgets_before %}
        {%- set state.forgotten = loop.index0 %}
    {%- endif %}
{%- endfor %}
{{- "<｜begin▁of▁sentence｜>" }}{{ texts.efforts.get(reasoning_effort | default(""), "") if thinks }}
{{- state.system | join("\n\n") }}
{%- if tools %}
    {{- "\n\n" + texts.before_schemas }}
    {%- for tool in tools %}{{ tool.function | tojson + "\n" }}{% endfor %}
    {{- texts.after_schemas }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == "user" %}
        {{- question(message.content, state.before) }}
        {%- set state.before = "user" %}
    {%- elif message.role == "tool" %}
        {#- A result does not name its call, so results go in the order of the calls. #}
        {%- set id = message.tool_call_id | default(none) %}
        {%- set place = (state.call_ids + [id]).index(id) %}
        {%- set state.outputs = state.outputs + [{"place": place, "text": message.content}] %}
        {%- if loop.last or loop.nextitem.role != "tool" %}
            {{- results(state.outputs | sort(attribute="place") | map(attribute="text"), state.before) }}
            {%- set state.outputs = [] %}
            {%- set state.before = "tool" %}
        {%- endif %}
    {%- elif message.role == "assistant" %}
        {{- raise_exception("Two replies in a row must be one message.") if state.before == "assistant" }}
        {{- reply_start(state.before) }}
        {{- "<think>" + message.reasoning_content | default("") if thinks and loop.index0 > state.forgotten }}
        {{- "</think>" + message.content }}
        {%- for call in message.tool_calls %}
            {{- "\n\n<｜DSML｜" + texts.section + "\n" if loop.first }}
            {{- '<｜DSML｜invoke name="' + call.function.name + '">\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- "\n" if not loop.first }}
                {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
                {{- value if value is string else value | tojson }}
                {{- "</｜DSML｜parameter>" }}
            {%- endfor %}
            {{- "\n</｜DSML｜invoke>\n" }}
            {{- "</｜DSML｜" + texts.section if loop.last }}
        {%- endfor %}
        {{- "<｜end▁of▁sentence｜>" }}
        {%- set state.call_ids = message.tool_calls | map(attribute="id") | list %}
        {%- set state.before = "assistant" %}
    {%- endif %}
{%- endfor %}
{{- reply_start(state.before) + ("<think>" if thinks else "</think>") if add_generation_prompt }}"""


def _template(name: str, texts: object, own: str) -> FallbackTemplate:
    source = "{%- set texts = " + json.dumps(texts, ensure_ascii=False) + " %}" + own + _CONVERSATION
    return FallbackTemplate(tool_format=name, source=source, model_types=(name,))


FALLBACK_TEMPLATES = [_template("deepseek_v32", _V32_TEXTS, _V32), _template("deepseek_v4", _V4_TEXTS, _V4)]
