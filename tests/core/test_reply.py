"""What a stream shows, token by token."""

import pytest

from engine import SamplingParams
from engine.frontend.reply import Reply
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source
from engine.scheduler.request import Request, Update
from support.checkpoints import END


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Source(str(tiny)))


def shown(tokenizer, text, **settings):
    reply = Reply(
        Request(id=0, prompt=tokenizer.encode("你好"), max_tokens=99), 0, SamplingParams(**settings), tokenizer
    )
    tokens, texts = tokenizer.encode(text), []
    while not reply.output.finished():
        reply.add(Update(0, tokens.pop(0), None, None if tokens else "length", 0))
        texts.append(reply.output.text)
    return texts, reply.output


def test_a_character_waits_for_its_last_byte(tokenizer):
    assert shown(tokenizer, "a🙂é")[0] == ["a", "a", "a", "a", "a🙂", "a🙂", "a🙂é"]


def test_no_part_of_a_stop_string_is_ever_shown(tokenizer):
    texts, output = shown(tokenizer, "aabaabc and on", stop=["abc", "zz"])
    assert texts == ["", "a", "a", "aab", "aaba", "aaba", "aaba"]
    assert (output.finish_reason, output.stop_reason) == ("stop", "abc")


@pytest.mark.parametrize(("pieces", "expected"), [(["aE", "N", "Db"], "a"), (["aE", "N"], "aEN")])
def test_a_stop_string_over_tokens_of_several_characters(tiny, pieces, expected):
    tokenizer = Tokenizer(Source(str(tiny)))
    tokenizer.original.add_tokens(["aE", "Db"])
    texts, _ = shown(tokenizer, "".join(pieces), stop="END")
    assert texts == ["a"] * (len(pieces) - 1) + [expected]


@pytest.mark.parametrize("marked", [False, True])
def test_split_characters_and_a_stray_byte_stream_as_they_decode(tokenizer, marked):
    whole = tokenizer.encode("访🙂")
    stray = tokenizer.encode("\x80")[1]
    tokens = [*whole, stray, *whole, whole[0], *[END] * marked, *whole, *whole[:2]]
    stream = tokenizer.stream([], skip_special_tokens=True)
    stream.markers = {END: "<end>"}
    assert "".join(map(stream.add, tokens)) + stream.flush() == tokenizer.decode(tokens)


def test_a_stop_string_can_be_kept(tokenizer):
    assert shown(tokenizer, "one. two", stop=". ", include_stop_str_in_output=True)[1].text == "one. "


def test_held_text_comes_out_at_the_end(tokenizer):
    assert shown(tokenizer, "xab", stop="abc")[0] == ["x", "x", "xab"]


@pytest.mark.parametrize(("least", "expected"), [(2, "x"), (3, "xab-"), (5, "xab-"), (6, "xab-ab-c")])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(tokenizer, least, expected):
    assert shown(tokenizer, "xab-ab-c", stop=["ab", "abc"], min_tokens=least)[1].text == expected
