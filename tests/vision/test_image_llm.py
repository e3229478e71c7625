"""Pictures in `LLM.generate` and `LLM.chat`, on Gemma 3, which wants text around each placeholder."""

import numpy as np
import pytest

from engine import LLM, RequestError, SamplingParams
from engine.frontend import llm as llm_module
from support import oracle
from support.pictures import data_url
from support.towers import TinyVision, picture

ONE, TWO = picture(100, 60), picture(50, 90)
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
MARK = "<start_of_image>"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return TinyVision("gemma3", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def check(seeing):
    model = seeing.load()

    def assert_exact(result, text, images):
        ids, expected = seeing.prompt(model, text, images)
        assert result.prompt_token_ids == ids
        oracle.assert_exact(expected, [oracle.as_run(result)])

    return assert_exact


@pytest.fixture(scope="module")
def llm(seeing):
    with LLM(seeing.folder, device="cpu", dtype="float32", max_model_len=256) as started:
        yield started


def test_generate(llm, seeing, check):
    one, two = f"a\n{MARK}b", f"{MARK}{MARK} c"
    stacked = np.stack([picture(30, 30, seed) for seed in (1, 2)])
    prompts = [
        {"prompt": one, "multi_modal_data": {"image": ONE}},
        {"prompt_token_ids": seeing.encode(one), "multi_modal_data": {"image": np.asarray(TWO), "video": []}},
        {"prompt_token_ids": seeing.encode(two), "multi_modal_data": {"image": [TWO, ONE]}},
        {"prompt": two, "multi_modal_data": {"image": stacked}, "multi_modal_uuids": {"image": ["a", "b"]}},
        {"prompt": "text", "multi_modal_data": {}},
    ]
    cases = [(one, [ONE]), (one, [TWO]), (two, [TWO, ONE]), (two, list(stacked)), ("text", [])]
    for result, (text, images) in zip(llm.generate(prompts, GREEDY, use_tqdm=False), cases, strict=True):
        check(result, text, images)


def test_chat(llm, check):
    content = [{"type": "image_pil", "image_pil": ONE}, {"type": "text", "text": "a"}, {"image_url": data_url(TWO)}]
    (result,) = llm.chat([{"role": "user", "content": content}], GREEDY, use_tqdm=False)
    check(result, f"user: {MARK}a{MARK}<end>assistant: ", [ONE, TWO])
    assert result.prompt == f"user: {MARK}a{MARK}<end>assistant: "


def test_prompts_wait_for_the_memory_of_earlier_pictures(llm, check, monkeypatch):
    frontend, waves = llm._frontend, []
    submit = frontend.submit
    monkeypatch.setattr(llm_module, "MAX_QUEUED_BYTES", 2 * 112 * 112 * 3)
    monkeypatch.setattr(frontend, "submit", lambda wave: (waves.append(len(frontend._open) + len(wave)), submit(wave)))
    images = [picture(20, 20, seed) for seed in range(7)]
    results = llm.generate([{"prompt": MARK, "multi_modal_data": {"image": each}} for each in images], GREEDY)
    assert max(waves) == 2
    for result, image in zip(results, images, strict=True):
        check(result, MARK, [image])


@pytest.mark.parametrize(
    ("prompt", "data", "expected"),
    [
        ("a", {"image": ONE}, f"Pictures: 1. Placeholders for them in the prompt: 0. Write {MARK}"),
        (MARK * 3, {"image": [ONE, TWO]}, "Pictures: 2. Placeholders for them in the prompt: 3"),
        (MARK, {"image": b"GIF89a"}, "Picture 1 of 1 is"),
        (MARK, {"video": np.zeros((1, 4, 4, 3))}, "type 'video'"),
        (MARK, ONE, "multi_modal_data must be"),
    ],
)
def test_a_bad_prompt_leaves_the_engine_usable(llm, prompt, data, expected):
    with pytest.raises(RequestError, match=expected):
        llm.generate(["fine", {"prompt": prompt, "multi_modal_data": data}], GREEDY, use_tqdm=False)
    assert len(llm.generate("fine", GREEDY, use_tqdm=False)[0].outputs[0].token_ids) == 4
