import gc
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

from engine import LLM, EngineError, RequestError, SamplingParams, StructuredOutputsParams
from support import oracle
from support.checkpoints import END, VOCAB, random_prompts, write_checkpoint
from support.mixed import assert_prompt_logprobs, check_mixed_batch
from support.scripted import THOUGHT, write_scripted


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", num_gpu_blocks_override=12, max_num_batched_tokens=32, max_num_seqs=7) as started:
        yield started


def reply(llm, prompt="Hello", **settings):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": 40} | settings)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def test_the_shape_of_a_result(llm, tiny):
    messages = [{"role": "user", "content": "Hi"}]
    (result,) = llm.chat(messages, SamplingParams(n=2, max_tokens=5, logprobs=3, ignore_eos=True))
    assert (
        result.prompt_token_ids
        == AutoTokenizer.from_pretrained(tiny).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert [(output.index, output.finish_reason) for output in result.outputs] == [(0, "length"), (1, "length")]
    output = result.outputs[1]
    expected = oracle.logprobs(oracle.load(tiny), result.prompt_token_ids, output.token_ids)
    for token, step, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert step.keys() == {token, *row.topk(3).indices.tolist()}
        assert step[token].rank == (row >= row[token]).sum()
    assert output.cumulative_logprob == pytest.approx(float(expected[range(5), output.token_ids].sum()), abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_text_is_what_the_tokenizer_decodes_even_from_stray_bytes(llm, seed):
    output = reply(llm, temperature=2, seed=seed, max_tokens=100)
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)


def test_a_seed_fixes_the_reply_in_any_company(llm):
    seeded = SamplingParams(seed=7, top_k=50, presence_penalty=1, max_tokens=60, ignore_eos=True)
    alone = llm.generate("Hello", seeded)[0].outputs[0].token_ids
    others = SamplingParams(max_tokens=60, ignore_eos=True)
    crowd = [result.outputs[0].token_ids for result in llm.generate(["Hello"] * 6, [others] * 5 + [seeded])]
    assert crowd[-1] == alone
    assert len(set(map(tuple, crowd))) == 6


def test_penalties(llm, tiny):
    (prompt,) = random_prompts(30)
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": -0.4, "presence_penalty": 0.7}
    tokens = reply(llm, {"prompt_token_ids": prompt}, **penalties).token_ids
    with torch.inference_mode():
        logits = oracle.load(tiny)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
    for index, token in enumerate(tokens):
        scores = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + tokens[:index]]), logits[None, index])
        counts = torch.tensor(tokens[:index], dtype=torch.long).bincount(minlength=VOCAB)
        assert token == (scores[0] + 0.4 * counts - 0.7 * (counts > 0)).argmax()
    assert tokens != reply(llm, {"prompt_token_ids": prompt}).token_ids


def test_stop_tokens(llm):
    tokens = reply(llm).token_ids
    stopped = reply(llm, stop_token_ids=[tokens[5]])
    assert stopped.token_ids == tokens[: tokens.index(tokens[5]) + 1]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", tokens[5])


def test_biases_bans_grammars_and_prompt_logprobs_in_one_batch(llm, tiny):
    for _ in range(2):  # the second time, the prompts are in the cache
        check_mixed_batch(llm, oracle.load(tiny))


def test_prompt_logprobs_of_a_cached_prompt(llm, tiny):
    prompt = {"prompt_token_ids": random_prompts(100, seed=9)[0]}
    plain, scoring = (SamplingParams(max_tokens=1, prompt_logprobs=count) for count in (None, 20))
    results = [llm.generate(prompt, params, use_tqdm=False)[0] for params in (scoring, plain, scoring)]
    assert [result.num_cached_tokens for result in results] == [0, 96, 0]
    assert_prompt_logprobs(oracle.load(tiny), results[2], 20)
    for token, each in results[2].prompt_logprobs[1].items():
        assert each.decoded_token == llm.get_tokenizer().decode([token])


def test_min_tokens_holds_back_stop_tokens(llm):
    first = reply(llm).token_ids[0]
    output = reply(llm, stop_token_ids=[first], logit_bias={str(first): 1000}, min_tokens=3)
    assert (output.token_ids.index(first), output.stop_reason) == (3, first)


@pytest.mark.parametrize(("kept", "expected"), [(5, 5), (-1, 190)])
def test_a_prompt_is_cut_from_the_left(llm, kept, expected):
    (prompt,) = random_prompts(300)
    (result,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=2, truncate_prompt_tokens=kept))
    assert result.prompt_token_ids == prompt[-expected:]


def test_a_salt_keeps_the_cache_apart(llm):
    prompts = [{"prompt": "s" * 20, "cache_salt": salt} for salt in (None, "a", "b", "a")]
    results = [llm.generate(prompt, SamplingParams(max_tokens=1))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 16]


def test_the_lower_priority_runs_first_and_so_fills_the_cache(llm):
    results = llm.generate(["p" * 120] * 2, SamplingParams(max_tokens=1), priority=[1, 0])
    assert results[0].num_cached_tokens > results[1].num_cached_tokens == 0


@pytest.mark.parametrize(
    "settings", [{"logit_bias": {VOCAB: 1}}, {"prompt_logprobs": 21}, {"min_tokens": 190, "max_tokens": None}]
)
def test_settings_beyond_the_model(llm, settings):
    with pytest.raises(RequestError) as refusal:
        reply(llm, **settings)
    assert refusal.value.field == next(iter(settings))


def test_a_reply_ends_with_the_context(llm):
    assert len(reply(llm, "x" * 190, max_tokens=None).token_ids) == 2


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("", "empty"),
        ("x" * 192, "maximum context length is 192"),
        ("\ud800", "Unicode"),
        ({"prompt_token_ids": [VOCAB]}, "not in the vocabulary"),
        ({"prompt_token_ids": [1.5]}, "integers"),
        ({"prompt": "a", "images": []}, "A prompt must be"),
        ({"prompt": "a", "multi_modal_data": {"image": "data:,"}}, "no vision tower"),
    ],
)
def test_a_bad_prompt_leaves_the_engine_usable(llm, prompt, expected):
    with pytest.raises(RequestError, match=expected):
        llm.generate(["fine", prompt])
    assert len(reply(llm, max_tokens=2).token_ids) == 2


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": -1}, {"top_p": 0}, {"n": 0}, {"min_p": float("nan")}, {"stop": [""]}, {"min_tokens": 17}),
        *({"logit_bias": {"a": 1}}, {"logit_bias": {1: float("nan")}}, {"logit_bias": {1: "1"}}, {"logit_bias": [1]}),
        *({"truncate_prompt_tokens": 0}, {"structured_outputs": {"regex": "a"}}),
    ],
)
def test_bad_sampling_params(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_logits_that_are_not_numbers_fail_one_request_and_the_end_token_stops_another(tmp_path):
    def poison(model):
        model.model.embed_tokens.weight[9] = torch.nan
        model.lm_head.weight.zero_()
        model.lm_head.weight[END] = model.model.embed_tokens.weight[1] * model.model.norm.weight
        model.model.embed_tokens.weight[1] *= 1000

    with LLM(write_checkpoint(tmp_path, "Qwen3", edit=poison), device="cpu") as llm:
        results = llm.generate([{"prompt_token_ids": [9]}, {"prompt_token_ids": [1]}], SamplingParams(temperature=0))
    bad, good = (result.outputs[0] for result in results)
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert (good.finish_reason, good.token_ids, good.text) == ("stop", [END], "")


def test_a_grammar_in_chat_waits_for_reasoning(tmp_path):
    (write_scripted(tmp_path) / "generation_config.json").write_text('{"max_new_tokens": 2}')
    params = SamplingParams(temperature=0, max_tokens=None, structured_outputs=StructuredOutputsParams(choice=["red"]))
    with LLM(tmp_path, device="cpu") as llm:
        for arguments, thought in [
            ({}, THOUGHT),
            ({"opening": "<think>"}, THOUGHT),
            ({"enable_thinking": False}, None),
        ]:
            (result,) = llm.chat([{"role": "user", "content": "Hi"}], params, chat_template_kwargs=arguments)
            assert (result.outputs[0].reasoning, result.outputs[0].text) == (thought, "red")
        (plain,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0))[0].outputs
        assert (THOUGHT in plain.text, plain.reasoning) == (True, None)


def test_the_worker_ends_with_its_llm(tiny):
    before = set(psutil.Process().children())
    llm = LLM(tiny, device="cpu", skip_tokenizer_init=True)
    (worker,) = set(psutil.Process().children()) - before
    del llm
    gc.collect()
    assert not worker.is_running()


def test_a_closed_llm_says_so(tiny):
    with LLM(tiny, device="cpu", skip_tokenizer_init=True) as llm, pytest.raises(RequestError, match="tokenizer"):
        llm.generate("text")
    with pytest.raises(EngineError, match="closed"):
        llm.generate({"prompt_token_ids": [1]})


def test_a_plain_script_needs_no_main_guard_and_no_web_framework(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom engine import LLM\n"
        f"results = LLM({str(tiny)!r}, device='cpu').generate(['a', 'b'])\n"
        "print(len(results), {'fastapi', 'uvicorn'} & set(sys.modules))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "2 set()\n"
