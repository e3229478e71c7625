"""Reasoning and tool calls in every format: read in any chunks, forced by a grammar, and sent back as history."""

import itertools
import json
import random
import re
import time

import jsonschema
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from engine import EngineError, RequestError, SamplingParams
from engine.config.options import Options
from engine.frontend.chat.grammar import Grammar
from engine.frontend.chat.parser import Parser
from engine.frontend.chat.template import ChatTemplate, Conversation
from engine.frontend.reply import Reply
from engine.scheduler.request import Request
from engine.server.openai.chat import ChatRequest
from engine.server.openai.chat_writer import ChatWriter
from engine.server.protocol.choice import Choice, ParseOptions
from engine.utils.console import log
from engine.worker.structured.guide import Compiler, Guide
from engine.worker.structured.vocabulary import read_vocabulary
from engine_models import formats
from engine_models.kimi_tools import declare_tools
from support.checkpoints import END
from support.matrix import in_ci
from support.plugins import install
from support.wire import DSML, MINIMAX, QUOTE, TAGS, WIRE, wire

TOOLS = {form.name: form for form in formats.TOOLS}
REASONING = {form.name: form for form in formats.REASONING}
PAIRS = {
    "hermes": "qwen3",
    "mistral": "mistral",
    "kimi_k2": "kimi_k2",
    "deepseek_v3": "deepseek_r1",
    "llama3_json": "qwen3",
    "deepseek_v31": "deepseek_v3",
    "qwen3_coder": "qwen3",
    "glm45": "glm45",
    "glm47": "glm47",
    "minimax_m2": "minimax_m2",
    "gemma4": "gemma4",
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "minimax_m3": "minimax_m3",
}
# DeepSeek-V3.2's format is V4's but for one tag.
DISTINCT = in_ci(list(WIRE), *(name for name in WIRE if name != "deepseek_v32"))
NAMES = ["get_weather", "files.write-2"]
FUNCTIONS = {name: {"name": name} for name in NAMES}
ASK = {"role": "user", "content": "Hi"}

MARKERS = sorted(
    {*re.findall(r"<[^<>=]+>|\[[A-Z_]+\]", str([WIRE, TAGS])), "<think>", "</think>", "[THINK]", "[/THINK]"}
)
TOKENS = [marker for marker in MARKERS if not re.search(r"function|parameter|invoke|DSML|minimax\[", marker)]
TOKENS += [QUOTE, "<|channel>", "<channel|>", "｜DSML｜", MINIMAX, "<mm:think>", "</mm:think>"]
TAG_STARTS = ["<function=", "<parameter=", '<｜DSML｜parameter name="a" string="false">', f"{MINIMAX}<", f"{MINIMAX}</"]
# What each family's published template demands of a reply in the history.
DEMANDS = {
    "hermes": "true",
    "mistral": "(m.content or m.reasoning_content or m.tool_calls) and (not call or call.id | length == 9)",
    "llama3_json": "'tool_calls' not in m or (m.tool_calls | length == 1 and call.function.arguments is mapping)",
    "kimi_k2": "not call or call.id.startswith('functions.' + call.function.name + ':')",
    "deepseek_v3": "'tool_calls' not in m or (call and call.function.arguments is string)",
    "deepseek_v31": "not call or call.function.arguments is string",
    **dict.fromkeys([*TAGS, *DSML, "gemma4", "minimax_m3"], "not call or call.function.arguments is mapping"),
}


def message_from(name, chunks, *, thinking=False, stream=True):
    """Through the chat route's writer, with the deltas added up as a client would."""
    reply = Reply(Request(id=0, prompt=[0], max_tokens=1), 0, SamplingParams(), None)
    parser = Parser(REASONING[PAIRS[name]], TOOLS[name], FUNCTIONS, thinking=thinking)
    choice = Choice(0, reply, parser, ParseOptions(TOOLS[name].call_id or ParseOptions.call_id))
    writer = ChatWriter("model", ChatRequest(messages=[ASK], stream=stream), [choice])
    message = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
    for left, chunk in zip(range(len(chunks) - 1, -1, -1), chunks, strict=True):
        reply.output.text += chunk
        reply.output.token_ids.append(0)
        reply.output.finish_reason = None if left else "stop"
        delta = json.loads(writer.chunk(choice)[6:])["choices"][0]["delta"] if stream else {}
        for key in ("content", "reasoning"):
            message[key] += delta.get(key, "")
        for call in delta.get("tool_calls", ()):
            if call["index"] == len(message["tool_calls"]):
                message["tool_calls"].append(call)
            else:
                message["tool_calls"][call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return message if stream else writer.whole()["choices"][0]["message"]


def gist(message):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning", ""), message["content"] or "", calls


def read(name, text, **settings):
    return gist(message_from(name, [text], stream=False, **settings))


def cut(text, generator):
    places = generator.sample(range(len(text) + 1), generator.randint(0, min(len(text), 40)))
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), len(text)])]


def random_reply(name, generator):
    """Its text, whether the prompt opened the reasoning, and what it means."""

    def prose(*words):
        return "".join(generator.choices(["a", " b ", "\n", "访🙂", "<", "[", '"', "}", "```", ";", *words], k=8))

    def element(depth):
        """Without a schema, an empty element is a string, and a null is left out."""
        if depth and generator.random() < 0.5:
            inner = [element(depth - 1) for _ in range(generator.randint(1, 2))]
            return generator.choice([inner, {f"k {index}": each for index, each in enumerate(inner)}])
        return generator.choice([f"a{prose('{', *MARKERS)}", "", " \n", 1.5, True])

    def value(depth):
        if name == "minimax_m3":
            return element(depth)
        if depth and generator.random() < 0.4:
            return {
                f"k {generator.random()}" if name == "gemma4" else prose(): value(depth - 1)
                for _ in range(generator.randint(0, 2))
            }
        # A bare value can hold any marker, but not a closing tag with another marker right after it.
        words = [f"{marker}." for marker in MARKERS] if name in (*TAGS, *DSML) else MARKERS
        return generator.choice([prose("\\", "{", *words), 1.5, None, [{}]])

    form, opened = REASONING[PAIRS[name]], generator.random() < 0.3
    thought = prose("{").strip() if opened or generator.random() < 0.5 else ""
    arguments = [
        {key: value(2) for key in ("a", "b c") if generator.random() < 0.7} for _ in range(generator.randint(0, 3))
    ]
    calls = [(generator.choice(NAMES), json.dumps(one, ensure_ascii=False)) for one in arguments]
    content = prose().strip() if not calls or (name != "llama3_json" and generator.random() < 0.5) else ""
    content = content.replace("```", "'") if calls else content  # a call in a fence is only quoted
    text = f"{'' if opened else form.start}\n{thought}\n{form.end}\n\n" if thought else ""
    return text + content + "\n" * bool(calls) + wire(name, calls), opened, (thought, content, calls)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


def template_for(tokenizer, source, **options):
    return ChatTemplate(tokenizer, Options(model="", chat_template=source, **options))


def demanding(tokenizer, name):
    source = (
        "{% for m in messages %}{% for call in m.tool_calls or [none] %}"
        f"{{% if m.role == 'assistant' and not ({DEMANDS[name]}) %}}{{{{ raise_exception('bad') }}}}{{% endif %}}"
        "{% if call %}call {{ call.id }} {{ call.function.name }}\n{% endif %}{% endfor %}"
        "{% if m.role == 'tool' %}result {{ m.tool_call_id }} {{ m.content }}\n{% endif %}{% endfor %}"
    )
    return template_for(tokenizer, source, tool_call_parser=name)


def assert_valid_history(template, message):
    calls = message.get("tool_calls", ())
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["function"]["name"]} for call in calls]
    prompt = template.render(Conversation(messages=[ASK, message, *results, ASK, message, *results, ASK]))
    made, answered = (re.findall(rf"{kind} (\S+) (\S+)", prompt) for kind in ("call", "result"))
    assert made == answered
    assert [name for _, name in made] == [call["function"]["name"] for call in calls] * 2


@pytest.mark.parametrize("name", DISTINCT)
def test_any_chunks_give_the_same_message_and_it_is_valid_history(name, tokenizer):
    generator, template = random.Random(name), demanding(tokenizer, name)
    for _ in range(100):
        text, opened, meaning = random_reply(name, generator)
        assert read(name, text, thinking=opened) == meaning, text
        parts = cut(text, generator)
        damaged = [
            generator.choice([*MARKERS, "", "{", QUOTE, *TAG_STARTS]) if generator.random() < 0.1 else part
            for part in parts
        ]
        for variant in (text, text[: generator.randrange(len(text) + 1)], "".join(damaged)):
            whole = message_from(name, [variant], thinking=opened, stream=False)
            for chunks in (cut(variant, generator), [*variant, ""]):
                assert gist(message_from(name, chunks, thinking=opened)) == gist(whole), chunks
            assert_valid_history(template, whole)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_long_call_cut_at_every_offset_in_linear_time(name):
    def seconds(size):
        calls = [(NAMES[0], "{}"), (NAMES[1], json.dumps({"text": 'if (a) { "<b>" }\n' * (size // 20)}))]
        content = "" if name == "llama3_json" else "Two calls."
        parser, began = Parser(None, TOOLS[name], FUNCTIONS, thinking=False), time.process_time()
        pieces = [piece for character in content + wire(name, calls) for piece in parser.feed(character)]
        spent = time.process_time() - began
        assert not parser.feed("", last=True)
        runs = ["".join(text for _, text in run) for _, run in itertools.groupby(pieces, lambda piece: piece[0])]
        assert runs == [*filter(None, [content]), *itertools.chain(*calls)]
        return spent

    assert seconds(40_000) < 30 * min(seconds(4_000) for _ in range(2))  # the square would give 100


@pytest.mark.parametrize("name", [name for name in WIRE if name != "llama3_json"])
def test_a_call_ends_reasoning_that_was_never_closed(name):
    calls = [(NAMES[0], '{"city": "Oslo"}')]
    assert read(name, "I should look.\n" + wire(name, calls), thinking=True) == ("I should look.", "", calls)


@pytest.mark.parametrize("name", [name for name in WIRE if name != "llama3_json"])
def test_a_quoted_call_is_not_run(name):
    form, real = REASONING[PAIRS[name]], [(NAMES[0], '{"command": "ls"}')]
    quoted = wire(name, [(NAMES[1], '{"command": "rm -r x"}')])
    thought, fenced = f"I could write {quoted}, but no.", f"Like this:\n```xml\n{quoted}\n```"
    for text, expected in [
        (f"{form.start}{thought}{form.end} {wire(name, real)}", (thought, "", real)),
        (f"{form.start}{thought}{form.end}No.", (thought, "No.", [])),
        (fenced, ("", fenced, [])),
        (f"{fenced}\n{wire(name, real)}", ("", fenced, real)),
        (f"{fenced}{wire(name, real)}", ("", fenced, real)),
        (f"```\nnever closed\n{wire(name, real)}", ("", "```\nnever closed", real)),
    ]:
        assert read(name, text) == gist(message_from(name, [*text, ""])) == expected, text
    pieces = Parser(form, TOOLS[name], FUNCTIONS, thinking=True).feed(thought, last=True, cut=True)
    assert {kind for kind, _ in pieces} == {"reasoning"}


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', "", [("f", '{"a":1}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        ("hermes", 'A\n<tool_call>{"name": "f", "arguments": {}</tool_call>B', "A\nB", [("f", "{}")]),
        ("hermes", "Write <tool_call> and </tool_call>.\n", None, []),
        ("hermes", 'Say `<tool_call>{"name": "f", "arguments": {}}</tool_call>`.', None, []),
        ("hermes", " Quote <think>this</think>.", None, []),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}', "", [("f", '{"a": 1}')]),
        ("kimi_k2", "<|tool_call_begin|> f:7 <|tool_call_argument_begin|><|tool_call_end|>", "", [("f", "{}")]),
        ("qwen3_coder", "So:\n<function=get_weather>\n</function>\n</tool_call>", "So:", [("get_weather", "{}")]),
        ("qwen3_coder", "Write <function=f>\n</function> or <function=get_weather> to call.", None, []),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>b</parameter></function>", "", [("f", '{"a": "b"}')]),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>\nb\n</function>\n</tool_call>",
            "",
            [("f", '{"a": "b"}')],
        ),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\nb\n</parameter></tool_call>", "", [("f", '{"a": "b"}')]),
        ("qwen3_coder", '<tool_call>{"name": "f", "arguments": {}}</tool_call>', None, []),
        ("glm45", "Write <tool_call> and </tool_call>.\n", None, []),
        ("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value> b\n</arg_value>", "", [("f", '{"a": " b\\n"}')]),
        (
            "glm47",
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value></arg_value>\n</tool_call>",
            "",
            [("f", '{"a": ""}')],
        ),
        ("glm47", "<tool_call>f<arg_key>a</tool_call>", "", [("f", "{")]),
        (
            "gemma4",
            f"<|tool_call>call:f{{ {QUOTE}a{QUOTE}: None, b:[1, c:d] }}",
            "",
            [("f", '{"a": null, "b": [1, "c:d"]}')],
        ),
        ("gemma4", "<|tool_call>call:f{a:12<tool_call|>", "", [("f", '{"a": ')]),
        ("gemma4", "Write <|tool_call> and {a}.", None, []),
        ("deepseek_v4", wire("deepseek_v4", [("f", "{}")]).replace('">', '">\n'), "", [("f", "{}")]),
        ("deepseek_v4", wire("deepseek_v4", [("f", '{"a": 1}')]).replace(">1<", ">x<"), "", [("f", '{"a": "x"}')]),
        ("deepseek_v4", wire("deepseek_v4", [("f", '{"a": 1}')]).replace(">1<", '>"1"<'), "", [("f", '{"a": "1"}')]),
        ("minimax_m3", "</mm:think>No need to think.", "No need to think.", []),
        ("minimax_m3", "It ends in </mm:think>.", None, []),
        (
            "minimax_m3",
            '@<invoke name="f">\n@<a>\n@<b>1@<c>x@</c>\n@</a>@<d>@<item>2@</invoke>'.replace("@", MINIMAX),
            "",
            [("f", '{"a": {"b": 1, "c": "x"}, "d": [2]}')],
        ),
        ("llama3_json", 'So <|python_tag|>{"name": "f", "arguments": {}}', "So", [("f", "{}")]),
        ("llama3_json", ' {"name": "Alice", "parameters": {"age": 3}} is JSON', None, []),
    ],
)
def test_what_models_write_besides_the_usual(name, text, content, calls):
    assert (
        read(name, text) == gist(message_from(name, [*text, ""])) == ("", text if content is None else content, calls)
    )


@pytest.mark.parametrize("name", WIRE)
def test_history_from_elsewhere(name, tokenizer):
    template = demanding(tokenizer, name)
    foreign = [{"id": f"toolu_01-{n}", "function": {"name": tool, "arguments": '{"a'}} for n, tool in enumerate(NAMES)]
    for calls in (foreign, []):
        assert_valid_history(template, {"role": "assistant", "content": None, "tool_calls": calls})


@pytest.mark.parametrize("single_tokens", [True, False])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_grammar_forces_what_the_parser_reads(name, single_tokens, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in TOKENS if single_tokens])
    template = template_for(tokenizer, "{{ 1 }}", tool_call_parser=name, reasoning_parser=PAIRS[name])
    point = {
        "type": "object",
        "properties": {"x": {"enum": [1, "}"]}},
        "required": ["x"],
        "additionalProperties": False,
    }
    schemas = {
        NAMES[0]: point,
        NAMES[1]: {"$defs": {"p": point}, "properties": {"p": {"$ref": "#/$defs/p"}}},
    }
    grammar, form = Grammar(template.tool_tokens | template.reasoning_tokens), template.reasoning
    forced = grammar.calls(template.tools, schemas, NAMES, many=True)
    shortcut = [forced] * grammar.opens_with_a_token(template.tools)
    lark = grammar.finish(grammar.after_reasoning(form, forced, opened=False, shortcut=shortcut))
    compiler = Compiler(read_vocabulary(tokenizer.backend_tokenizer).for_model(len(tokenizer), [END]))

    def generate(choose):
        guide, tokens = Guide(compiler, Request(id=0, prompt=[0], max_tokens=1), lark), []
        while END not in tokens:
            mask = int.from_bytes(guide.mask(), "little")
            tokens.append(choose([token for token in range(len(tokenizer)) if mask >> token & 1], len(tokens)))
            assert mask >> tokens[-1] & 1, tokenizer.decode(tokens)
            guide.advance(tokens[-1])
        return tokenizer.decode(tokens[:-1])

    usual = wire(name, [(NAMES[0], '{"x": 1}')] * (1 if name == "llama3_json" else 2))
    unclosed, quoting = f"{form.start}Hm.{usual}", f"{form.start}Not {usual}, but:{form.end}\n\n{usual}"
    for text in (usual, f"{form.start}Hm.{form.end}\n\n{usual}", quoting, *[unclosed] * len(shortcut)):
        tokens = [*tokenizer.encode(text), END]
        assert generate(lambda _, place, tokens=tokens: tokens[place]) == text
    generator, thought = random.Random(0), tokenizer.encode(f"{form.start}a{form.end}")
    for _ in range(5):
        text = generate(lambda allowed, place: thought[place] if place < len(thought) else generator.choice(allowed))
        reasoning, content, calls = read(name, text)
        assert (reasoning, content, bool(calls)) == ("a", "", True), text
        for tool, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[tool] | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("words", "reasoning", "tools"),
    [
        ('<|im_start|> <think> <tool_call> "arguments"', "qwen3", "hermes"),
        ("<|im_start|> <tool_call> <function=", None, None),
        ("<|im_start|> <tool_call> <function= <parameter=", None, "qwen3_coder"),
        ("<|im_start|> <think> <tool_call> <function= <parameter=", "qwen3", "qwen3_coder"),
        ("[gMASK] <think> <tool_call> <arg_key></arg_key>\n<arg_value>", "glm45", "glm45"),
        ("[gMASK] <think> <tool_call> <arg_key></arg_key><arg_value>", "glm47", "glm47"),
        ("<|channel>thought <|tool_call>call:", "gemma4", "gemma4"),
        ("<|channel|>analysis<|message|> <|call|>", "openai_gptoss", "openai"),
        ("<think> <minimax:tool_call>", "minimax_m2", "minimax_m2"),
        ("<｜Assistant｜> <think> <｜tool▁sep｜>", "deepseek_r1", "deepseek_v31"),
        ("<｜Assistant｜> <think> <｜tool▁sep｜> ```json", "deepseek_r1", "deepseek_v3"),
        ("<｜Assistant｜> <think> ｜DSML｜ function_calls> tool_calls", "deepseek_v3", "deepseek_v32"),
        ("<｜Assistant｜> <think> ｜DSML｜ tool_calls>", "deepseek_v4", "deepseek_v4"),
        (f"<mm:think> {MINIMAX} <tool_call>", "minimax_m3", "minimax_m3"),
        ("<|im_middle|> <think> <|tool_call_argument_begin|>", "kimi_k2", "kimi_k2"),
        ("[THINK] [TOOL_CALLS] [ARGS]", "mistral", "mistral"),
        ('<|start_header_id|> "parameters"', None, "llama3_json"),
    ],
)
def test_formats_are_picked_from_the_template(tokenizer, words, reasoning, tools):
    template = template_for(tokenizer, "{{ 1 }}" + words)
    assert (template.reasoning, template.knows_calls and template.tools) == (
        REASONING.get(reasoning),
        TOOLS.get(tools, False),
    )
    turned_off = {"reasoning_parser": "none", "tool_call_parser": "none" if tools == "openai" else None}
    assert template_for(tokenizer, "{{ 1 }}" + words, **turned_off).reasoning is None


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            "{{ 1 }}",
            {"tool_call_parser": "hermès"},
            "one of: deepseek_v3, deepseek_v31, deepseek_v32, deepseek_v4, gemma4, ",
        ),
        (
            "{{ 1 }}",
            {"reasoning_parser": "hermes"},
            "one of: deepseek_r1, deepseek_v3, deepseek_v4, gemma4, glm45, ",
        ),
        ("{{ 1 }}", {"tool_call_parser": "openai"}, "openai_gptoss and --tool-call-parser openai are one format"),
        ("{{ 1 }}", {"enable_auto_tool_choice": True}, "Pass --tool-call-parser"),
        ("{{ 1 }}", {"default_chat_template_kwargs": {"chat_template": ""}}, "cannot set chat_template"),
        ("\n{% if %}", {}, "line 2"),
        ("missing.jinja", {}, "not a file"),
    ],
)
def test_wrong_flags(tokenizer, source, options, message):
    with pytest.raises(EngineError, match=message):
        template_for(tokenizer, source, **options)


def test_a_plugin_adds_a_format(tokenizer, tmp_path, monkeypatch):
    source = """
        from engine.formats import ToolFormat
        from engine.plugin import hookimpl

        api_version = 1

        @hookimpl
        def engine_formats():
            start = "<function="
            return [ToolFormat(name="tagged", start=start, heads=("{name}>",), end="</function>", signs=(start,))]
    """
    install(tmp_path, "tagged", source)
    monkeypatch.syspath_prepend(tmp_path)
    parser = Parser(None, template_for(tokenizer, "{{ 1 }}<function=").tools, {}, thinking=False)
    assert parser.feed("<function=f>{}</function>", last=True) == [
        ("call", "f"),
        ("arguments", "{"),
        ("arguments", "}"),
    ]


def test_a_template_file_and_the_order_of_its_arguments(tokenizer, tmp_path):
    (path := tmp_path / "chat.jinja").write_text("{{ a }} {{ reasoning_effort }}", encoding="utf-8-sig")
    defaults = {"a": 1, "reasoning_effort": "none"}
    template = template_for(tokenizer, str(path), default_chat_template_kwargs=defaults, reasoning_parser="mistral")
    assert template.render(Conversation(messages=[ASK])) == "1 none"
    assert (
        template.render(Conversation(messages=[ASK], reasoning_effort="low", template_arguments={"a": 2})) == "2 high"
    )


def test_an_error_in_the_models_own_template_is_told_at_start_up(tokenizer, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    tokenizer.chat_template = "\n{% if %}"
    template = template_for(tokenizer, None)
    assert "chat template has an error in line 2" in caplog.text
    with pytest.raises(RequestError, match=r"line 2.*--chat-template"):
        template.render(Conversation(messages=[ASK]))


def test_a_template_cannot_leave_its_sandbox(tokenizer):
    with pytest.raises(RequestError, match="unsafe"):
        template_for(tokenizer, "{{ messages.__class__.__mro__ }}").render(Conversation(messages=[ASK]))


def test_a_template_without_tools_still_shows_them(tokenizer):
    template = template_for(
        tokenizer, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", tool_call_parser="hermes"
    )
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    messages = [{"role": "developer", "content": "Be brief."}, ASK, called]
    prompt = template.render(Conversation(messages=messages, tools=[{"function": {"name": "f"}}]))
    assert prompt.startswith('system: Be brief.\n\nYou can call these tools:\n{"name": "f"}\n')
    assert prompt.endswith(f"user: Hi\nassistant: {wire('hermes', [('f', '{}')])}\n")


def test_kimi_reads_tools_as_typescript(tokenizer):
    properties = {
        "unit": {"enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/Day"}, "maxItems": 3},
        "city": {"type": "string", "description": "By name."},
    }
    day = {"type": "object", "properties": {"n": {"type": ["integer", "null"]}}, "additionalProperties": False}
    schema = {"type": "object", "properties": properties, "required": ["city"], "$defs": {"Day": day}}
    tools = [{"function": {"name": "weather", "description": "Looks.", "parameters": schema}}]
    template = template_for(tokenizer, "{{ tools_ts_str if tools }}", tool_call_parser="kimi_k2")
    assert template.render(Conversation(messages=[ASK], tools=tools)).splitlines() == [
        *["# Tools", "", "## functions", "namespace functions {"],
        *["interface Day {", "  n?: number | null,", "  [k: string]: never", "}"],
        *["// Looks.", "type weather = (_: {", "  // By name.", "  city: string,"],
        *["  // maxItems: 3", "  days?: Array<Day>,", '  // Default: "C"', '  unit?: "C" | "F"', "}) => any;", "}"],
    ]
    assert declare_tools([{"function": {"name": "f", "parameters": {"properties": {"a": {"oneOf": []}}}}}]) is None
