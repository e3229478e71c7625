"""Formats whose arguments are not JSON: the schema types their bare values, and a grammar holds them to it."""

import functools
import itertools
import json
import random
import time
from types import SimpleNamespace
from typing import Literal

import jsonschema
import pydantic
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from engine import RequestError
from engine.formats import ToolFormat
from engine.frontend.chat.calls import write_calls
from engine.frontend.chat.grammar import Grammar
from engine.frontend.chat.parser import Parser
from engine.scheduler.request import Request
from engine.worker.structured.guide import Compiler, Guide
from engine.worker.structured.vocabulary import read_vocabulary
from engine_models import formats
from support.checkpoints import END
from support.wire import DSML, MINIMAX, QUOTE, TAGS, wire

TOOLS = {form.name: form for form in formats.TOOLS}
TOKENS = ["<tool_call>", "<arg_key>", "<arg_value>", "<minimax:tool_call>"]
TOKENS += [token.replace("<", "</") for token in TOKENS] + [QUOTE, "<|tool_call>", "<tool_call|>"]
TOKENS += ["｜DSML｜", MINIMAX]
OTHERS = ["gemma4", "deepseek_v4", "minimax_m3"]
STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))


def takes(value, **more):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], **more}


def call(name, **bare):
    return wire(name, [("f", json.dumps(bare))])


def arguments(name, schema, chunks, **ending):
    """Each call's, as text."""
    parser = Parser(None, TOOLS[name], {"f": {"parameters": schema}}, thinking=False)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", last=True, **ending)
    assert ending or "content" not in dict(pieces)
    return "".join("\0" if kind == "call" else text for kind, text in pieces if kind != "content").split("\0")[1:]


@pytest.mark.parametrize("name", TAGS)
@pytest.mark.parametrize(
    ("schema", "cases"),
    [
        (takes(STRING), {text: text for text in ("1", "null", '{"a": 1}', '"a"', "", "\n", "\n  a\n\n", "\\n\t")}),
        (takes(INTEGER), {"007": "007", " -7 ": -7, "1.5": 1.5, "seven or so": "seven or so", "NaN": "NaN"}),
        (takes({"type": "boolean"}), {"true": True, "False": False}),
        (takes({"type": ["string", "null"]}), {"null": None, "None": None, "1": "1", "null and void": "null and void"}),
        (takes({"anyOf": [STRING, {"type": "array"}]}), {"[1]": [1], "[1": "[1", "{}": "{}", " " * 30 + "[]": []}),
        (takes({"type": "object"}), {"{'b': [True, None, 'it\\'s']}": {"b": [True, None, "it's"]}, "{1}": "{1}"}),
        (takes({"enum": ["1", 2]}), {"1": "1", "2": 2}),
        (takes({"$ref": "#/$defs/a~1b"}, **{"$defs": {"a/b": {"allOf": [STRING]}}}), {"1": "1"}),
        ({"anyOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}]}, {"1": "1"}),
        ({"additionalProperties": STRING}, {"1": "1"}),
        *(
            (silent, {"1": 1, "[1]": [1], "a": "a", '"a"': '"a"', "[" * 2000: "[" * 2000})
            for silent in (None, {"properties": 3}, takes({"type": "int"}), takes({"$ref": "#/properties/a"}))
        ),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(name, schema, cases):
    for text, value in cases.items():
        written = call(name, a=text)
        assert arguments(name, schema, [written]) == arguments(name, schema, written) == [json.dumps({"a": value})]


@pytest.mark.parametrize("name", DSML)
def test_deepseeks_tags_give_the_type_whatever_the_schema_says(name):
    values = {"a": "1", "b": 1, "c": "null", "d": None, "e": ["x"], "f": ""}
    assert arguments(name, takes(INTEGER), call(name, **values)) == [json.dumps(values)]


def test_a_nested_value_takes_its_type_from_its_place_in_the_schema():
    row = {"type": "object", "properties": {"id": STRING, "item": INTEGER, "tags": {"type": "array", "items": STRING}}}
    pair = {"type": "array", "prefixItems": [STRING], "items": INTEGER}
    schema = takes({"type": "array", "items": {"$ref": "#/$defs/row"}}, **{"$defs": {"row": row}})
    schema["properties"]["b"] = pair
    values = {"a": [{"item": 1, "id": "1", "tags": ["2", "", " "]}, {"tags": []}, {}], "b": ["3", 4]}
    written = call("minimax_m3", **values)
    assert (
        arguments("minimax_m3", schema, [written]) == arguments("minimax_m3", schema, written) == [json.dumps(values)]
    )


def test_a_huge_schema_does_not_hold_up_the_parser():
    schema = takes({"anyOf": [{"$ref": "#/$defs/a"}] * 100}, **{"$defs": {"a": {"enum": list(range(10**6))}}})
    began = time.process_time()
    assert arguments("glm47", schema, [call("glm47", a=1)]) == ['{"a": 1}']
    assert time.process_time() - began < 0.5


@pytest.mark.parametrize("name", TAGS)
def test_a_value_may_hold_the_formats_own_tags(name):
    argument = TAGS[name].rstrip()
    text = f"Write {argument} or\n{argument}\nbetween <tool_call> and </tool_call>.\n{argument}"
    assert arguments(name, takes(STRING), call(name, a=text, b="1")) == [json.dumps({"a": text, "b": 1})]


@pytest.mark.parametrize("name", [*TAGS, "deepseek_v4", "minimax_m3"])
@pytest.mark.parametrize("value", [STRING, {"anyOf": [STRING, NULL]}])
def test_a_string_streams_before_it_is_closed(name, value):
    begun = call(name, a="a long file|").partition("|")[0]
    pieces = Parser(None, TOOLS[name], {"f": {"parameters": takes(value)}}, thinking=False).feed(begun)
    assert "".join(text for _, text in pieces) == 'f{"a": "a long file'


@pytest.mark.parametrize("name", [*TAGS, "deepseek_v4", "minimax_m3"])
def test_a_call_that_the_limit_cuts_is_never_whole_json_with_less_in_it(name):
    text, whole = call(name, a=12345, b="two words"), {"a": 12345, "b": "two words"}
    for end in range(text.index("12345"), len(text)):
        (got,) = arguments(name, takes(INTEGER), [text[:end]], cut=True)
        assert not got.endswith("}") or json.loads(got) == whole


@pytest.mark.parametrize("name", [*TAGS, *OTHERS])
def test_calls_are_written_as_the_model_writes_them(name):
    calls = [("f", json.dumps({"a": "b\n", "c": [1, "é"], "d": True})), ("g", "{}")]
    assert write_calls(TOOLS[name], calls) == wire(name, calls)


@pytest.fixture(scope="module")
def grammars(tiny):
    @functools.cache
    def vocabulary(single_tokens):
        tokenizer = AutoTokenizer.from_pretrained(tiny)
        tokenizer.add_tokens([AddedToken(token, special=True) for token in TOKENS if single_tokens])
        # Tokens that reach across the edge of a value or a tag.
        tokenizer.add_tokens(["\n</", ">\n", "a</", "1\n", '">a'])
        return tokenizer, Compiler(read_vocabulary(tokenizer.backend_tokenizer).for_model(len(tokenizer), [END]))

    def make(name, schema, *, single_tokens=True, strict=True, forced=True):
        added = vocabulary(single_tokens)[0].get_added_vocab()
        grammar = Grammar({token: text for text, token in added.items() if text in TOKENS})
        calls = grammar.calls(TOOLS[name], {"f": schema}, ["f"] * strict, many=False)
        lark = grammar.finish(calls if forced else grammar.text_or_calls(TOOLS[name], calls))
        return Guided(*vocabulary(single_tokens), lark)

    return make


class Guided:
    def __init__(self, tokenizer, compiler, lark):
        self._tokenizer = tokenizer
        self._guide = lambda: Guide(compiler, Request(id=0, prompt=[0], max_tokens=1), lark)

    def accepts(self, text):
        guide = self._guide()
        for token in [*self._tokenizer.encode(text), END]:
            if not int.from_bytes(guide.mask(), "little") >> token & 1:
                return False
            guide.advance(token)
        return True

    def sample(self, generator):
        """A random reply, from a model that likes tags, JSON's punctuation, and sooner or later to close them."""
        guide, tokens = self._guide(), []
        liked = set(self._tokenizer.encode('"]}[{ 1-a')) | set(range(END, len(self._tokenizer)))
        plan = []
        while END not in tokens:
            mask = int.from_bytes(guide.mask(), "little")
            allowed = [token for token in range(len(self._tokenizer)) if mask >> token & 1]
            if not plan and generator.random() < 0.2:
                closers = ["\n</parameter>", "</parameter>", "</arg_value>", "</function>", "@a.b", QUOTE, ":"]
                closers += ["</｜DSML｜parameter>", f"{MINIMAX}</"]
                plan = self._tokenizer.encode(generator.choice(closers))
            if plan and plan[0] in allowed:
                tokens.append(plan.pop(0))
            else:
                plan = []
                tokens += generator.choices(allowed, [30 if token in liked else 1 for token in allowed])
            guide.advance(tokens[-1])
        return self._tokenizer.decode(tokens[:-1])


class Node(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, le=9)
    below: "Node | None" = None


class Edit(pydantic.BaseModel):
    path: str = pydantic.Field(pattern=r"^/[a-z]{1,3}$|^~$")
    text: str | None = None
    mode: Literal["1", "add", 2] = "add"
    tree: Node | None = None
    tags: str | list[Literal["x"]] = ""
    count: str | pydantic.conint(ge=5, le=7) = 5
    force: bool = False


EDIT = Edit.model_json_schema()
FORMATS = ("date", "time", "date-time", "uuid", "ipv4", "hostname", "email", "uri")
SCHEMAS = [
    EDIT,
    {"properties": {each: STRING | {"format": each} for each in FORMATS}, "required": list(FORMATS)},
    {"anyOf": [takes(STRING | {"minLength": 2, "maxLength": 3}), {"properties": {"b": NULL}, "required": ["b"]}]},
    {"$ref": "#/$defs/A", "$defs": {"A": takes({"type": "array", "items": {"$ref": "#"}, "maxItems": 1})}},
    takes({"const": "x"}, additionalProperties={"type": "boolean"}),
    {"properties": {}},
    takes({"anyOf": [STRING | {"minLength": 1}, {"type": "array", "items": NULL}, {"properties": {"item": INTEGER}}]}),
]


@pytest.mark.parametrize("single_tokens", [True, False])
@pytest.mark.parametrize("name", [*TAGS, *OTHERS])
def test_whatever_the_grammar_allows_is_read_back_as_valid_arguments(name, single_tokens, grammars):
    generator = random.Random(name)
    for schema in SCHEMAS:
        guided = grammars(name, schema, single_tokens=single_tokens)
        for _ in range(8 if schema is EDIT else 2):
            (got,) = arguments(name, schema, [text := guided.sample(generator)])
            jsonschema.validate(json.loads(got), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
            assert [got] == arguments(name, schema, text)


@pytest.mark.parametrize("single_tokens", [True, False])
@pytest.mark.parametrize("name", TAGS)
def test_the_grammar_takes_valid_arguments_and_no_others(name, single_tokens, grammars):
    guided = grammars(name, EDIT, single_tokens=single_tokens)
    valid = [{"text": text} for text in ("", "1", None, 'a\n  "<b>" é\n')] + [{"mode": each} for each in ("1", 2)]
    valid += [{"tree": each} for each in (None, {"size": 1, "below": {"size": 2}})] + [{"force": "True"}]
    valid += [{"tags": each} for each in ("x", ["x"])] + [{"count": 6, "force": False}, {"count": "six"}, {"path": "~"}]
    invalid = [{"path": each} for each in ("a/b", "/abcd", "~/a")] + [{"mode": "cut"}, {"tree": {"size": 0}}]
    invalid += [{"tags": ["y"]}, {"count": 4}, {"force": 1}, {"other": 1}]
    for cases, expected in [(valid, True), (invalid, False)]:
        for each in cases:
            assert guided.accepts(call(name, **{"path": "/a"} | each)) == expected, each
    assert not guided.accepts(call(name, text="no path"))
    assert grammars(name, {}, single_tokens=single_tokens).accepts(call(name, **{"any key": "a", "b": [1]}))


@pytest.mark.parametrize("single_tokens", [True, False])
@pytest.mark.parametrize("name", ["deepseek_v4", "minimax_m3"])
def test_the_grammar_follows_typed_and_nested_values(name, single_tokens, grammars):
    guided = grammars(name, EDIT, single_tokens=single_tokens)
    tree = {"size": 1, "below": {"size": 2, "below": None}}
    assert guided.accepts(call(name, path="/a", text='<b>"a"</b>\n', mode=2, tree=tree, tags=["x", "x"], force=True))
    assert guided.accepts(call(name, path="~", text="", count="six"))
    for wrong in ({"tree": {"size": 0}}, {"tree": {}}, {"tags": ["y"]}, {"count": 4}, {"force": 1}, {"z": 1}):
        assert not guided.accepts(call(name, path="/a", **wrong)), wrong
    assert not guided.accepts(call(name))
    assert guided.accepts(call(name, path="/a", force="true")) == (name == "minimax_m3")  # which spells both alike
    assert grammars(name, {}, single_tokens=single_tokens).accepts(call(name, b=[{"any key": ["c"]}, 1.5], a="d"))


@pytest.mark.parametrize("single_tokens", [True, False])
def test_gemmas_grammar_follows_nested_values(single_tokens, grammars):
    def accepts(schema, **values):
        return grammars("gemma4", schema, single_tokens=single_tokens).accepts(call("gemma4", **values))

    assert accepts(
        EDIT, count=6, mode="1", path="/a", tags=["x", "x"], text='"a"\n{b}', tree={"below": None, "size": 1}
    )
    assert accepts(EDIT, path="~", tree={"below": {"below": {"size": 3}, "size": 2}, "size": 1})
    for wrong in ({"tree": {"below": {"size": 0}, "size": 1}}, {"tree": {}}, {"tags": ["y"]}, {"text": 1}, {"z": 1}):
        assert not accepts(EDIT, path="/a", **wrong)
    assert not accepts(EDIT)
    bounded = takes({"type": "array", "minItems": 2, "maxItems": 3, "items": {"enum": [{"b": "c"}, 1]}})
    assert [accepts(bounded, a=[{"b": "c"}] * count) for count in range(5)] == [False, False, True, True, False]
    assert accepts({}, b=[{"any key": [None, "c"]}, 1.5], a={})
    assert accepts({})
    with pytest.raises(RequestError, match="uniqueItems"):
        grammars("gemma4", takes({"uniqueItems": True}))


@pytest.mark.parametrize("name", [*TAGS, *OTHERS])
def test_a_generous_max_length_does_not_exhaust_the_lexer(name, grammars):
    value = {"anyOf": [STRING | {"minLength": 1, "maxLength": 100_000}, {"type": "array"}]}
    guided = grammars(name, takes(value), single_tokens=False)
    assert guided.accepts(call(name, a="<p>a</p>"))
    assert not guided.accepts(call(name, a=""))


@pytest.mark.parametrize("single_tokens", [True, False])
@pytest.mark.parametrize("name", [*TAGS, "deepseek_v4", "minimax_m3"])
def test_free_text_cannot_hold_a_call_that_the_grammar_has_not_checked(name, single_tokens, grammars):
    guided = grammars(name, takes(INTEGER), single_tokens=single_tokens, forced=False)
    assert guided.accepts("No <b>call</b>.")
    assert guided.accepts(call(name, a=1))
    if single_tokens and name in OTHERS:
        assert guided.accepts("I will look: 1 < 2." + call(name, a=1))
    wrong = call(name, a="one")
    assert not guided.accepts(wrong)
    if name in ("qwen3_coder", "minimax_m2"):  # the parser takes these without their outer tags
        assert not guided.accepts("\n".join(wrong.splitlines()[1:-1]))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (takes(STRING | {"not": {"const": "a"}}), "`not`"),
        (takes(STRING | {"format": "duration"}), "`format`"),
        (takes(STRING | {"pattern": "(^a|b)c"}), "`pattern`"),
        (takes(STRING, maxProperties=1), "`maxProperties`"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(schema, text, grammars):
    with pytest.raises(RequestError, match=f"'f' cannot be enforced.*{text}"):
        grammars("qwen3_coder", schema)
    assert grammars("qwen3_coder", schema, strict=False).accepts(call("qwen3_coder", a="b"))


_LARGE = {"type": "object", "description": "a" * 100_000}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"required": ["<a>"]}, "tags can carry"),
        (takes({"$ref": "#/nowhere"}), "points to nothing"),
        (takes({"type": "array", "items": {"$ref": "https://example.com/a"}}), "points to nothing"),
        (takes({"$ref": "#/properties/a"}), "points to nothing"),
        (takes({"anyOf": [{"$ref": "#/properties/a"}]}), "too many or too deep"),
        (takes({"allOf": [{"anyOf": [STRING, NULL]}] * 40}), "too many or too deep"),
        (takes(STRING | {"maxLength": "3"}), "whole numbers"),
        ({"anyOf": [{}] * 150, "properties": dict.fromkeys(map(str, range(15_000)), False)}, "large"),
        (
            {"$defs": {"a": _LARGE}, "properties": {f"k{n}": {"$ref": "#/$defs/a", "title": n} for n in range(999)}},
            "large",
        ),
    ],
)
def test_a_schema_that_tags_cannot_follow_is_refused_quickly(schema, text, grammars, monkeypatch):
    grammars("glm47", {})
    # Each look at this clock takes a millisecond, so that what is too large is so on any machine.
    monkeypatch.setattr(
        "engine.frontend.chat.lark.time", SimpleNamespace(thread_time=itertools.count(0, 1e-3).__next__)
    )
    began = time.process_time()
    with pytest.raises(RequestError, match=text):
        grammars("glm47", schema, strict=False)
    assert time.process_time() - began < 3


@pytest.mark.parametrize(
    "fields",
    [{"argument": "{key}={value};"}, {"argument": "<{key}>{value}"}, {"argument": "<{key}>{value};", "end": ""}],
)
def test_a_description_without_tags_is_refused(fields):
    with pytest.raises(ValueError, match="has an `argument`"):
        ToolFormat(**{"name": "f", "start": "<call>", "heads": ("{name}",), "end": "</call>"} | fields)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("So.\n</think>\n\nYes.", "<think>\nSo.\n</think>\n\nYes."),
        ("So.\n</think>\n\n" + call("minimax_m2"), "<think>\nSo.\n</think>\n\n"),
        ("So.\n</think>", "<think>\nSo.\n</think>"),
        ("So", "<think>\nSo"),
    ],
)
def test_reasoning_can_stay_in_the_content(text, content):
    (form,) = (each for each in formats.REASONING if each.name == "minimax_m2_append_think")
    for chunks in ([text], text):
        parser = Parser(form, TOOLS["minimax_m2"], {"f": {}}, thinking=True)
        pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", last=True)
        assert "".join(part for kind, part in pieces if kind in ("content", "reasoning")) == content
        assert (("call", "f") in pieces, "reasoning" in dict(pieces)) == ("invoke" in text, False)
