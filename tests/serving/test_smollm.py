"""A real model, a real client and transformers' own `generate`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from support import oracle
from support.checkpoints import SMOLLM
from support.servers import serve

TOPICS = ["rivers", "tea", "the moon", "owls", "chess", "salt", "trains", "glass"]
QUESTIONS = [f"{ask} {topic}." for topic in TOPICS for ask in ("Write a story about", "In one word, describe")]
TOKENS = 20


def conversation(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def expected():
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left"), oracle.load(SMOLLM)
    inputs = tokenizer.apply_chat_template(
        list(map(conversation, QUESTIONS)), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    done = model.generate(
        **inputs, do_sample=False, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
    )
    replies = {}
    for row, question in enumerate(QUESTIONS):
        tokens = done.sequences[row, inputs["input_ids"].shape[1] :].tolist()
        if tokenizer.eos_token_id in tokens:
            tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
        logprobs = [float(done.logits[step][row].log_softmax(-1)[token]) for step, token in enumerate(tokens)]
        replies[question] = (tokenizer.decode(tokens, skip_special_tokens=True), pytest.approx(logprobs, abs=1e-3))
    return replies


@pytest.fixture(scope="module")
def server():
    # Prompts are about 37 tokens: each takes two steps, and the pool holds less than half of the sixteen.
    flags = ["--max-num-batched-tokens", 24, "--block-size", 8, "--num-gpu-blocks-override", 30]
    with serve(SMOLLM, "--device", "cpu", "--dtype", "float32", *flags) as started:
        yield started


def ask(server, question, stream):
    request = {
        "model": "model",
        "messages": conversation(question),
        "temperature": 0,
        "max_tokens": TOKENS,
        "logprobs": True,
    }
    if stream:
        chunks = list(
            server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        )
        choices = [choice for chunk in chunks for choice in chunk.choices]
        text, usage = "".join(choice.delta.content for choice in choices), chunks[-1].usage
    else:
        answer = server.client.chat.completions.create(**request)
        choices, text, usage = answer.choices, answer.choices[0].message.content, answer.usage
    logprobs = [entry.logprob for choice in choices for entry in choice.logprobs.content]
    assert usage.completion_tokens == len(logprobs)
    return (text, logprobs), usage.prompt_tokens_details.cached_tokens


def test_alone_then_among_sixteen(server, expected):
    assert ask(server, QUESTIONS[0], stream=False) == (expected[QUESTIONS[0]], 0)
    assert ask(server, QUESTIONS[0], stream=True) == (expected[QUESTIONS[0]], 32)
    assert "preempted" not in server.log
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda index: ask(server, QUESTIONS[index], stream=index % 4 < 2), range(16)))
    assert [reply for reply, _ in answers] == [expected[question] for question in QUESTIONS]
    assert all(cached >= 16 for _, cached in answers)
    assert "preempted" in server.log
