"""One request's replies, between the engine and the response."""

import asyncio
from types import SimpleNamespace

import pytest

from engine import SamplingParams
from engine.frontend.reply import Reply
from engine.scheduler.request import Request, Update
from engine.scheduler.step import Logprobs, Sampling
from engine.server.context import current_request
from engine.server.dispatch import Generation
from engine.server.protocol import limits
from engine.utils.errors import RequestError


async def generate(choices, tokens):
    current_request.set(SimpleNamespace(arrival=0))
    request = Request(id=0, prompt=[1], max_tokens=99, sampling=Sampling(logprobs=2))
    generation = Generation([Reply(request, index, SamplingParams(logprobs=2), None) for index in range(choices)])
    grown = aiter(generation)
    for _ in range(tokens // 2):
        for reply in generation.replies:
            for _ in range(2):
                reply.add(Update(0, 1, Logprobs(-1, 1, [1, 2], [-1, -2]), None, 0))
            generation.notify(reply)
            await anext(grown)


def test_a_request_ends_when_its_choices_together_hold_too_many_logprobs(monkeypatch):
    monkeypatch.setattr(limits, "_MOST_LOGPROBS", 3 * 4 * 3)
    asyncio.run(generate(choices=3, tokens=4))
    with pytest.raises(RequestError, match="Lower n"):
        asyncio.run(generate(choices=3, tokens=6))
