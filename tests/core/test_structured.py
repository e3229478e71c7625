"""Structured output on a model with random weights, so that nothing but the grammar makes a reply valid."""

import json
import re
import socket
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import jsonschema
import psutil
import pytest
import torch

from engine import LLM, RequestError, SamplingParams, StructuredOutputsParams
from engine.config.options import parse_options
from engine.frontend.structured import checker
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source
from engine.scheduler.request import Request
from engine.worker import startup
from engine.worker.loop import Leader
from engine.worker.messages import Abort, Submit
from engine.worker.structured import guides
from engine.worker.structured.guide import Compiler
from engine.worker.structured.vocabulary import read_vocabulary
from support.checkpoints import END, VOCAB

SCHEMA = {
    "type": "object",
    "properties": {"pet": {"$ref": "#/$defs/pet"}, "legs": {"type": "integer", "minimum": 0, "maximum": 8}},
    "required": ["pet", "legs"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "蜘蛛", None]}},
}
CHOICES = ["yes", "<end>", 'a "b" 🙂\n']


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", num_gpu_blocks_override=24, max_num_batched_tokens=32) as started:
        yield started


def replies(llm, form, **settings):
    settings = {"n": 6, "seed": 0, "max_tokens": 300} | settings
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**form), **settings)
    return llm.generate("Go", params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    ("form", "valid"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
        ({"json": '{"type": "boolean"}'}, {"true", "false"}.__contains__),
        ({"regex": r"\d{2}/[α-ω]+\."}, re.compile(r"[0-9]{2}/[α-ω]+\.").fullmatch),
        ({"choice": CHOICES}, CHOICES.__contains__),
        ({"choice": ["", *map(str, range(30_000))]}, re.compile(r"[12]?\d{0,4}").fullmatch),
        ({"grammar": 'root ::= "(" root ")" | [xy]'}, re.compile(r"\(*[xy]\)*").fullmatch),
        ({"grammar": 'start: "=" %json {"enum": [1, 22]}'}, {"=1", "=22"}.__contains__),
    ],
)
def test_every_form(llm, form, valid):
    outputs = replies(llm, form, ignore_eos=True)
    assert all(output.finish_reason == "stop" and valid(output.text) for output in outputs), outputs
    assert len({output.text for output in outputs}) > 1


def test_any_json_object(llm):
    closers = dict.fromkeys(llm.get_tokenizer().encode('"}]'), 4)
    assert all(
        isinstance(json.loads(output.text), dict) for output in replies(llm, {"json_object": True}, logit_bias=closers)
    )


def test_an_object_with_many_optional_keys(llm):
    schema = {"type": "object", "properties": {f"k{index}": {"const": index} for index in range(500)}}
    schema |= {"additionalProperties": False, "required": ["k499"]}
    (output,) = replies(llm, {"json": schema}, n=1, logit_bias=dict.fromkeys(llm.get_tokenizer().encode('"4,:'), 9))
    jsonschema.validate(json.loads(output.text), schema)


def test_min_tokens_holds_while_the_grammar_can_go_on(llm):
    eager = {"n": 1, "logit_bias": {END: 100}, "min_tokens": 4}
    assert [replies(llm, {"regex": regex}, **eager)[0].text for regex in ("a*", "a{0,2}")] == ["aaaa", "aa"]


def test_a_grammar_that_fails_midway_ends_only_its_request(llm):
    broken = StructuredOutputsParams(grammar='start: "a" "b" "c" endless\nendless: endless')
    plain = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    bad, good = llm.generate(["a", "b"], [SamplingParams(structured_outputs=broken), plain], use_tqdm=False)
    assert bad.outputs[0].finish_reason == "error"
    assert "grammar could not go on" in bad.outputs[0].stop_reason
    assert bad.outputs[0].token_ids
    assert good.outputs == llm.generate("b", plain, use_tqdm=False)[0].outputs


CHAIN = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(20_000)} | {"20000": {}}


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"json": {"type": "sort"}}, "JSON schema cannot be used: .*sort"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{"}, "Expecting property name"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"const": {1, 2}}}, "not JSON serializable"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too deep"),  # this crashes llguidance
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: start"}, "no token"),
        ({"grammar": "root ::= ("}, "grammar cannot be used"),
        ({"choice": []}, "one or more"),
        ({"choice": ["a"], "regex": "a"}, "has regex and choice"),
        ({"json_object": False}, "has none"),
    ],
)
def test_a_broken_grammar_is_refused(llm, form, expected):
    with pytest.raises(RequestError, match=expected) as refusal:
        replies(llm, form)
    assert refusal.value.field == "structured_outputs"


def test_a_grammar_has_a_time_limit(llm, monkeypatch):
    monkeypatch.setattr(checker, "_SECONDS_TO_COMPILE", 0.1)
    with pytest.raises(RequestError, match=r"over 0\.1 s"):
        replies(llm, {"json": {"type": "object", "properties": dict.fromkeys(map(str, range(20_000)), True)}})
    assert not [child for child in psutil.Process().children() if "engine.frontend.structured" in child.cmdline()]


def test_a_remote_reference_is_never_fetched(llm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(RequestError, match="does not fetch"):
            replies(llm, {"json": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture(scope="module")
def lead(tiny):
    """Runs the leader's loop in this process until it is idle. `watch` sees each update, and may answer it."""
    with torch.inference_mode(), mock.patch.object(startup, "self_test"):
        rank = startup.start(parse_options({"model": str(tiny), "device": "cpu", "num_gpu_blocks_override": 40}))
    tokenizer = Tokenizer(Source(str(tiny)))
    vocabulary = read_vocabulary(tokenizer.original.backend_tokenizer).for_model(VOCAB, [END])

    @torch.inference_mode()
    def run(*requests, watch=lambda update: None):
        inbox, tokens = [vocabulary, Submit(list(requests))], {request.id: [] for request in requests}

        def send(message):
            for update in message.updates:
                tokens[update.id].append(update.token)
                inbox.extend(filter(None, [watch(update)]))

        def wait(sockets):
            if not inbox:
                raise EOFError

        frontend = SimpleNamespace(poll=lambda: bool(inbox), receive=lambda: inbox.pop(0), connection=None)
        channel = SimpleNamespace(send=send, time_limit=lambda *_: nullcontext())
        with mock.patch("engine.worker.loop.wait", wait), pytest.raises(EOFError):
            Leader(frontend, channel, rank).run()
        stats = rank.scheduler.stats
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        return tokens

    run.encode = tokenizer.encode
    return run


PLAIN = Request(id=0, prompt=[1], max_tokens=30)


def guided(**more):
    settings = {"id": 1, "prompt": [1], "max_tokens": 30, "grammar": 'start: "0123456789"'} | more
    return Request(**settings, stop_tokens=frozenset([END]))


def test_the_grammar_begins_after_reasoning(lead):
    free = lead(PLAIN)[0]
    thought = free[: free.index(free[3]) + 1]
    tokens = lead(guided(reasoning_ends=frozenset([free[3], 259])), guided(id=2, reasoning_ends=frozenset([259])))
    assert tokens == {1: [*thought, *lead.encode("0123456789"), END], 2: free}


def test_a_guided_request_gets_a_token_in_every_step(lead, monkeypatch):
    monkeypatch.setattr(guides, "_SLOW_SECONDS", 60)
    order = []
    lead(PLAIN, guided(), watch=lambda update: order.append(str(update.id)))
    assert re.fullmatch("0*(01){11}0*|0{30}1{11}|0*(01)+1+", "".join(order))  # its grammar may be ready late


@pytest.mark.parametrize("quick_masks", [0, 3])
@pytest.mark.parametrize("abandoned", [False, True])
def test_slow_work_on_a_grammar_holds_up_nobody_else(lead, monkeypatch, quick_masks, abandoned):
    """The first mask is part of compiling. A later one goes to a thread once the one before it was slow."""
    others_done, original, made = threading.Event(), Compiler.mask, []

    def mask(self, matcher):
        made.append(None)
        assert len(made) <= quick_masks or others_done.wait(20)
        return original(self, matcher)

    def watch(update):
        if update.id == 0 and update.finish_reason:
            others_done.set()
            return Abort([1]) if abandoned else None
        return None

    monkeypatch.setattr(guides, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(Compiler, "mask", mask)
    tokens = lead(PLAIN, guided(), watch=watch)
    expected = [*lead.encode("0123456789"), END]
    assert len(tokens[0]) == 30
    assert tokens[1] == expected[: len(tokens[1])]
    assert len(tokens[1]) <= quick_masks if abandoned else tokens[1] == expected
