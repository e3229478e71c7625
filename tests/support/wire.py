"""Tool calls as each model's chat template shows them, written apart from the formats' descriptions."""

import json

MINIMAX = "]<]minimax[>["
_INVOKE = '<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>\n'
# Before the calls, one call, between two, and after them.
WIRE = {
    "hermes": ("", '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', "\n", ""),
    "mistral": ("", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", ""),
    "llama3_json": ("", '{"name": "NAME", "parameters": ARGUMENTS}', "; ", ""),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "qwen3_coder": ("", "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>", "\n", ""),
    "glm45": ("", "<tool_call>NAME\nARGUMENTS</tool_call>", "\n", ""),
    "glm47": ("", "<tool_call>NAMEARGUMENTS</tool_call>", "", ""),
    "minimax_m2": ("<minimax:tool_call>\n", '<invoke name="NAME">\nARGUMENTS</invoke>\n', "", "</minimax:tool_call>"),
    "gemma4": ("", "<|tool_call>call:NAMEARGUMENTS<tool_call|>", "", ""),
    "deepseek_v32": ("\n\n<｜DSML｜function_calls>\n", _INVOKE, "", "</｜DSML｜function_calls>"),
    "deepseek_v4": ("\n\n<｜DSML｜tool_calls>\n", _INVOKE, "", "</｜DSML｜tool_calls>"),
    "minimax_m3": (
        f"{MINIMAX}<tool_call>\n",
        f'{MINIMAX}<invoke name="NAME">ARGUMENTS{MINIMAX}</invoke>\n',
        "",
        f"{MINIMAX}</tool_call>",
    ),
}
# One argument, where they are not a JSON object.
TAGS = {
    "qwen3_coder": "<parameter=KEY>\nVALUE\n</parameter>\n",
    "glm45": "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    "glm47": "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    "minimax_m2": '<parameter name="KEY">VALUE</parameter>\n',
}
DSML = ("deepseek_v32", "deepseek_v4")
QUOTE = '<|"|>'


def _quoted(value):
    match value:
        case str():
            return f"{QUOTE}{value}{QUOTE}"
        case list():
            return f"[{','.join(map(_quoted, value))}]"
        case dict():
            return "{" + ",".join(f"{key}:{_quoted(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def _elements(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    pairs = value.items() if isinstance(value, dict) else [("item", each) for each in value]
    return "".join(f"{MINIMAX}<{key}>{_elements(each)}{MINIMAX}</{key}>" for key, each in pairs)


def _typed(key, value):
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return (
        f'<｜DSML｜parameter name="{key}" string="{str(isinstance(value, str)).lower()}">{text}</｜DSML｜parameter>\n'
    )


def _arguments(name, arguments):
    if name == "minimax_m3":
        return _elements(json.loads(arguments))
    if name in DSML:
        return "".join(_typed(*pair) for pair in json.loads(arguments).items())
    if name == "gemma4":
        return _quoted(json.loads(arguments))
    if name not in TAGS:
        return arguments
    values = json.loads(arguments)
    bare = {
        key: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for key, each in values.items()
    }
    return "".join(TAGS[name].replace("KEY", key).replace("VALUE", text) for key, text in bare.items())


def wire(name, calls):
    """The text for (tool, arguments as JSON) pairs."""
    before, call, between, after = WIRE[name]
    written = [call.replace("NAME", tool).replace("ARGUMENTS", _arguments(name, each)) for tool, each in calls]
    return before + between.join(written) + after if calls else ""
