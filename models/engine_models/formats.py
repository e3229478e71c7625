"""How the bundled models write reasoning and tool calls. The names are vLLM's."""

from engine.formats import ReasoningFormat, ToolFormat
from engine_models.kimi_tools import declare_tools

TOOLS = [
    ToolFormat(
        name="hermes",
        start="<tool_call>\n",
        end="\n</tool_call>",
        separator="\n",
        signs=("<tool_call>", '"arguments"'),  # Qwen3-Coder has the same tags around XML
    ),
    ToolFormat(
        name="llama3_json",
        start="<|python_tag|>",
        bare=True,
        arguments_key="parameters",
        separator="; ",
        parallel=False,
        signs=("<|start_header_id|>", '"parameters"'),
    ),
    ToolFormat(
        name="mistral",
        start="[TOOL_CALLS]",
        heads=("{name}[ARGS]", "{name}[CALL_ID]{index}[ARGS]"),
        call_id="{random:.9}",
        signs=("[TOOL_CALLS]", "[ARGS]"),
    ),
    ToolFormat(
        name="kimi_k2",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        start="<|tool_call_begin|>",
        heads=(
            "functions.{name}:{index}<|tool_call_argument_begin|>",
            "{name}:{index}<|tool_call_argument_begin|>",
        ),
        end="<|tool_call_end|>",
        call_id="functions.{name}:{index}",  # the template shows the name only as part of the id
        signs=("<|tool_call_argument_begin|>",),
        template_arguments=lambda tools: {"tools_ts_str": declare_tools(tools)},
    ),
    ToolFormat(
        name="deepseek_v3",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        start="<｜tool▁call▁begin｜>",
        heads=("function<｜tool▁sep｜>{name}\n```json\n",),
        tail="\n```",
        end="<｜tool▁call▁end｜>",
        separator="\n",
        signs=("<｜tool▁sep｜>", "```json"),  # V3.1 has the same markers and no fence
    ),
]


def _think_tags(name: str, sign: str, switch: str) -> ReasoningFormat:
    return ReasoningFormat(
        name=name, start="<think>", end="</think>", signs=("<think>", sign), on={switch: True}, off={switch: False}
    )


REASONING = [
    _think_tags("qwen3", "<|im_start|>", "enable_thinking"),
    _think_tags("deepseek_r1", "<｜Assistant｜>", "thinking"),
    _think_tags("kimi_k2", "<|im_middle|>", "thinking"),
    ReasoningFormat(
        name="mistral",
        start="[THINK]",
        end="[/THINK]",
        signs=("[THINK]",),
        on={"reasoning_effort": "high"},  # the template refuses every level but these two
        off={"reasoning_effort": "none"},
    ),
]
