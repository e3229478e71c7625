"""DeepSeek-V3's and R1's chat format. The published template drops the markers and text of later tool rounds."""

from engine.formats import FallbackTemplate

_SOURCE = r"""
{{- bos_token }}{{ messages | selectattr("role", "eq", "system") | map(attribute="content") | join("\n\n") }}
{%- for message in messages if message.role != "system" %}
    {%- set after_result = not loop.first and loop.previtem.role == "tool" %}
    {%- if message.role == "user" %}
        {{- "<｜User｜>" + message.content }}
    {%- elif message.role == "tool" %}
        {{- "<｜tool▁outputs▁begin｜>" if not after_result }}
        {{- "<｜tool▁output▁begin｜>" + message.content + "<｜tool▁output▁end｜>" }}
        {{- "<｜tool▁outputs▁end｜>" if loop.last or loop.nextitem.role != "tool" }}
    {%- else %}
        {{- "<｜Assistant｜>" if not after_result }}
        {{- message.content.split("</think>")[-1] }}
        {%- for call in message.tool_calls %}
            {{- "<｜tool▁calls▁begin｜>" if loop.first else "\n" }}
            {{- "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" + call.function.name + "\n```json\n" }}
            {{- call.function.arguments | tojson }}
            {{- "\n```<｜tool▁call▁end｜>" }}
            {{- "<｜tool▁calls▁end｜>" if loop.last }}
        {%- endfor %}
        {{- "<｜end▁of▁sentence｜>" }}
    {%- endif %}
    {{- generation_prompt if loop.last and add_generation_prompt and message.role != "tool" }}
{%- endfor %}"""

DEEPSEEK_V3 = FallbackTemplate(tool_format="deepseek_v3", source=_SOURCE)
FALLBACK_TEMPLATES = [DEEPSEEK_V3]
