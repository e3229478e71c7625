"""How the bundled models write reasoning and tool calls. The names are vLLM's."""

from dataclasses import replace

from engine.formats import ReasoningFormat, ToolFormat
from engine_models import harmony
from engine_models.kimi_tools import declare_tools

_QWEN_XML = ToolFormat(
    name="qwen3_coder",
    start="<tool_call>\n",
    start_optional=True,  # Qwen3-Coder often leaves it out after some text
    heads=("<function={name}>\n",),
    argument="<parameter={key}>\n{value}\n</parameter>\n",
    tail="</function>",
    end="\n</tool_call>",
    separator="\n",
    signs=("<tool_call>", "<function=", "<parameter="),
)
_DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    start="<｜tool▁call▁begin｜>",
    heads=("{name}<｜tool▁sep｜>",),
    end="<｜tool▁call▁end｜>",
    signs=("<｜tool▁sep｜>",),
)
_MINIMAX_TAG = "]<]minimax[>["


def _dsml(name: str, section: str) -> ToolFormat:
    """DeepSeek's markup, in which only `｜DSML｜` is a token."""
    argument = '<｜DSML｜parameter name="{key}" string="true">{value}</｜DSML｜parameter>\n'
    return ToolFormat(
        name=name,
        section=(f"\n\n<｜DSML｜{section}>\n", f"</｜DSML｜{section}>"),
        start='<｜DSML｜invoke name="',
        heads=('{name}">\n',),
        argument=argument,
        json_argument=argument.replace("true", "false"),
        end="</｜DSML｜invoke>\n",
        signs=("｜DSML｜", f"{section}>"),
    )


def _glm(name: str, gap: str, sign: str) -> ToolFormat:
    """GLM-4.5 and 4.6 put a line break between the parts of a call, and later ones nothing."""
    return ToolFormat(
        name=name,
        start="<tool_call>",
        heads=("{name}" + gap,),
        argument="<arg_key>{key}</arg_key>" + gap + "<arg_value>{value}</arg_value>" + gap,
        end="</tool_call>",
        separator=gap,
        signs=("<tool_call>", sign),
    )


# Of the formats whose signs a template has, the last is picked.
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
    _DEEPSEEK_V31,
    replace(
        _DEEPSEEK_V31,
        name="deepseek_v3",
        heads=("function<｜tool▁sep｜>{name}\n```json\n",),
        tail="\n```",
        separator="\n",
        signs=("<｜tool▁sep｜>", "```json"),
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _QWEN_XML,
    replace(_QWEN_XML, name="qwen3_xml", signs=()),
    _glm("glm45", "\n", "<arg_key>"),
    _glm("glm47", "", "</arg_key><arg_value>"),
    ToolFormat(
        name="minimax_m2",
        section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
        start='<invoke name="',
        heads=('{name}">\n',),
        argument='<parameter name="{key}">{value}</parameter>\n',
        end="</invoke>\n",
        signs=("<minimax:tool_call>",),
    ),
    ToolFormat(
        name="minimax_m3",
        section=(f"{_MINIMAX_TAG}<tool_call>\n", f"{_MINIMAX_TAG}</tool_call>"),
        start=f'{_MINIMAX_TAG}<invoke name="',
        heads=('{name}">',),
        tag_prefix=_MINIMAX_TAG,
        end=f"{_MINIMAX_TAG}</invoke>\n",
        signs=(_MINIMAX_TAG,),
    ),
    ToolFormat(
        name="gemma4",
        start="<|tool_call>",
        heads=("call:{name}",),
        quote='<|"|>',
        end="<tool_call|>",
        text_as_reasoning=True,  # the template would show it after the results, and then end the turn
        signs=("<|tool_call>call:",),
    ),
    harmony.TOOLS,
]


def _think_tags(name: str, switch: str, *signs: str, start: str = "<think>") -> ReasoningFormat:
    signs = ("<think>", *signs) if signs else ()
    return ReasoningFormat(name=name, start=start, end="</think>", signs=signs, on={switch: True}, off={switch: False})


REASONING = [
    _think_tags("qwen3", "enable_thinking", "<|im_start|>"),
    _think_tags("deepseek_r1", "thinking", "<｜Assistant｜>"),
    _think_tags("deepseek_v3", "thinking", "｜DSML｜"),
    _think_tags("deepseek_v4", "thinking", "｜DSML｜", "tool_calls>"),
    _think_tags("kimi_k2", "thinking", "<|im_middle|>"),
    _think_tags("glm45", "enable_thinking", "[gMASK]", start="\n<think>"),
    _think_tags("glm47", "enable_thinking", "[gMASK]", "</arg_key><arg_value>"),
    ReasoningFormat(name="minimax_m2", start="<think>", end="</think>", signs=("<think>", "<minimax:tool_call>")),
    ReasoningFormat(name="minimax_m2_append_think", start="<think>", end="</think>", in_content=True),
    ReasoningFormat(
        name="minimax_m3",
        start="<mm:think>",
        end="</mm:think>",
        skips_with_end=True,
        signs=("<mm:think>",),
        on={"thinking_mode": "enabled"},
        off={"thinking_mode": "disabled"},
    ),
    ReasoningFormat(name="gemma4", start="<|channel>thought\n", end="<channel|>", signs=("<|channel>thought",)),
    harmony.REASONING,
    ReasoningFormat(
        name="mistral",
        start="[THINK]",
        end="[/THINK]",
        signs=("[THINK]",),
        on={"reasoning_effort": "high"},  # the template refuses every level but these two
        off={"reasoning_effort": "none"},
    ),
]
FORMATS = [*REASONING, *TOOLS]
