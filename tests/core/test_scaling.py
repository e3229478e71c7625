"""The host's work grows no faster than the job. Work is counted, not timed; tests/scaling.py gives the seconds."""

from unittest import mock

import pytest

from engine.frontend.tokenizer.tokenizer import TextStream, Tokenizer
from engine.model.checkpoint.source import Source
from support.checkpoints import END, VOCAB
from support.hosting import call_of, count_work, decoding, host, reply_of


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Source(str(tiny)))


def steps(folder, **load):
    """Lines in 16 steps, in which each request fills one block; and the least memory that one of them took."""
    with decoding(folder, **load) as running:
        counts = [count_work(running.step) for _ in range(16)]
        assert running.scheduler.stats.waiting == load.get("queued", 0) + load.get("blocked", 0)
    return sum(each.lines for each in counts), min(each.peak_bytes for each in counts)


@pytest.fixture(scope="module")
def usual(tiny):
    return steps(tiny)


def test_a_step_grows_no_faster_than_its_batch(tiny, usual):
    for large, small in zip(steps(tiny, batch=256, context=100), usual, strict=True):
        assert small < large <= small * 256 / 25


@pytest.mark.parametrize("load", [{"context": 30_000}, {"queued": 2000}, {"context": 30_000, "blocked": True}], ids=str)
def test_a_step_does_not_grow_with_the_context_or_the_queue(tiny, usual, load):
    assert steps(tiny, **load) == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize(("length", "count"), [(10, 1), (1, 10)])
def test_ten_times_the_prompt_or_the_queue(tiny, length, count):
    def work(length, count):
        with host(tiny, max_num_seqs=4) as running:
            return count_work(lambda: ([running.submit([i] * length, 2) for i in range(count)], running.finish()))

    usual = (10_000, 1) if length > 1 else (20, 20)
    for large, small in zip(work(usual[0] * length, usual[1] * count), work(*usual), strict=True):
        assert large <= 11 * small


def test_waiting_choices_share_their_prompt(tiny):
    with host(tiny) as running:
        one, many = (count_work(lambda n=n: running.submit([1] * 100_000, 1, n)).peak_bytes for n in (1, 100))
    assert many < 1.5 * one


@pytest.mark.parametrize("stream", [False, True])
def test_ten_times_the_arguments_of_a_call(tokenizer, stream):
    def work(size):
        (text, arguments), got = call_of(size), []
        tokens = tokenizer.encode(text)
        counted = count_work(lambda: got.append(reply_of(tokenizer, tokens, tools=True, stream=stream)))
        assert got == [text if stream else arguments]
        return counted

    for large, small in zip(work(3000), work(300), strict=True):
        assert large <= 11 * small


@pytest.mark.parametrize("kind", ["stray bytes", "cut characters", "end tokens", "unknown ids"])
def test_tokens_without_text_do_not_pile_up(tokenizer, kind):
    whole = tokenizer.encode("🙂")
    filler = {"stray bytes": whole[1:2], "cut characters": whole[:3], "end tokens": [END], "unknown ids": [VOCAB - 1]}
    add, held = TextStream.add, []

    def watched(self, token):
        held.append(len(self._held))
        return add(self, token)

    for count in range(100, 132):
        tokens = [*whole[:2], *filler[kind] * count, *whole[2:], *whole]
        with mock.patch.object(TextStream, "add", watched):
            assert reply_of(tokenizer, tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert max(held) < 40


def test_a_text_far_beyond_the_context_is_not_read_to_its_end(tokenizer):
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        assert tokenizer.far_exceeds("a" * 10**7, 1000)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 10**5
    long_tokens = Tokenizer(Source(tokenizer.original.name_or_path))
    long_tokens.original.add_tokens(["a" * 300])
    assert not long_tokens.far_exceeds("a" * 300_000, 1000)
