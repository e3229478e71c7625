"""All that the host does for a request, in one process, around a model that takes no time."""

import json
import sys
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import msgspec
import torch

from engine import SamplingParams
from engine.config.options import parse_options
from engine.frontend.chat.parser import Parser
from engine.frontend.reply import Reply
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.layers import Decoder, Model
from engine.model.checkpoint.source import Source
from engine.scheduler.request import Request, Update
from engine.server.openai.chat import ChatRequest
from engine.server.openai.chat_writer import ChatWriter
from engine.server.protocol.choice import Choice
from engine.worker import startup
from engine.worker.messages import Submit, Updates
from engine.worker.model_runner import ModelRunner
from engine.worker.overlap import OverlapLoop
from engine_models.formats import TOOLS


def over_the_wire(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def writer_for(reply, parser=None, *, stream=True):
    return ChatWriter("model", ChatRequest(messages=[], stream=stream), [Choice(0, reply, parser)])


class Host:
    """A worker's scheduler and runner, and the frontend's replies. Every token is the letter a."""

    def __init__(self, rank, tokenizer):
        self.scheduler, self._tokenizer = rank.scheduler, tokenizer
        self._writers, self._loop = {}, OverlapLoop(rank.scheduler, rank.runner)

    def submit(self, prompt, max_tokens, n=1):
        first, params = len(self._writers), SamplingParams(stop="END")
        requests = [Request(id=first + index, prompt=prompt, max_tokens=max_tokens) for index in range(n)]
        for request in requests:
            self._writers[request.id] = writer_for(Reply(request, 0, params, self._tokenizer))
        for request in over_the_wire(Submit.pack(requests)).unpack():
            self.scheduler.add(request)

    def work(self):
        """One turn of the worker's loop. Returns what it tells the frontend."""
        updates = self._loop.step() or []
        return msgspec.msgpack.encode(Updates(updates, self.scheduler.stats))

    def stream(self, message):
        """The frontend's part, up to the socket. Returns the number of tokens."""
        updates = msgspec.msgpack.decode(message, type=Updates).updates
        for update in updates:
            writer = self._writers[update.id]
            writer.choices[0].reply.add(update)
            writer.chunk(writer.choices[0])
        return len(updates)

    def step(self):
        return self.stream(self.work())

    def finish(self):
        while not self.scheduler.idle:
            self.step()


@contextmanager
def host(folder, *, max_num_seqs=256, tokens=2**17):
    """`tokens` is the size of the cache, which takes no memory here."""
    tokenizer = Tokenizer(Source(str(folder)))
    (letter,) = tokenizer.encode("a")
    options = {"model": str(folder), "device": "cpu", "max_num_seqs": max_num_seqs, "max_num_batched_tokens": 8192}
    options["hf_overrides"] = {"max_position_embeddings": tokens}
    options["num_gpu_blocks_override"] = -(-tokens // 16)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        for owner, name, stand_in in [
            (startup, "self_test", lambda _: None),
            (ModelRunner, "allocate", lambda *_: None),
            (
                ModelRunner,
                "_embed",
                lambda _, inputs, padded=0: (torch.empty(inputs.num_tokens, 1), inputs.make_batch()),
            ),
            (Decoder, "__call__", lambda *_: None),
            (Decoder, "run_for_tokens", Model.run_for_tokens),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        rank = startup.start(parse_options(options))
        rank.runner.plan.model.head.logits = lambda *_: None
        rank.runner.sampler._kernel = lambda logits, _: torch.full((len(logits),), letter, dtype=torch.int32)
        yield Host(rank, tokenizer)


@contextmanager
def decoding(folder, *, batch=25, context=1000, queued=0, blocked=False):
    """A host in steady decoding. `blocked` adds a request that waits for blocks, with most of its prompt cached."""
    with host(folder, max_num_seqs=batch + blocked, tokens=batch * (context + 2048)) as running:
        for index in range(batch):
            running.submit([index % 256] * context, 1000)
        if blocked:
            running.submit([0] * (context + batch * 2048 - 16), 1)
        for _ in range(queued):
            running.submit([1] * 8, 1)
        while running.step() < batch:
            pass
        running.step()  # the last prompt has just ended, which gives those that wait another try
        yield running


def reply_of(tokenizer, tokens, *, tools=False, stream=True):
    """Takes a reply through the frontend, and returns its text or its first call's arguments, if not streamed."""
    reply = Reply(Request(id=0, prompt=[1], max_tokens=len(tokens)), 0, SamplingParams(stop="END"), tokenizer)
    writer = writer_for(reply, Parser(None, TOOLS[0], {"f": {}}, thinking=False) if tools else None, stream=stream)
    for count, token in enumerate(tokens, 1):
        reply.add(Update(0, token, None, "length" if count == len(tokens) else None, 0))
        if stream:
            writer.chunk(writer.choices[0])
    message = {} if stream else writer.whole()["choices"][0]["message"]
    return message["tool_calls"][0]["function"]["arguments"] if "tool_calls" in message else reply.output.text


def call_of(size):
    """A tool call of about so many bytes, and its arguments."""
    arguments = json.dumps({"rows": [{"a": "b"}] * (size // 12)})
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>', arguments


class Work(NamedTuple):
    """Unlike seconds, these are the same on a busy machine."""

    lines: int
    """Of Python that ran."""
    peak_bytes: int
    """Of new memory. It shows a copy that a single line makes."""


def count_work(action):
    lines, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    tracemalloc.start()
    sys.settrace(trace)
    try:
        action()
        return Work(lines, tracemalloc.get_traced_memory()[1])
    finally:
        sys.settrace(before)
        tracemalloc.stop()


def seconds(action):
    began = time.process_time()
    action()
    return time.process_time() - began
