"""Speculative decoding changes no reply. transformers judges the tokens and the logprobs."""

import functools
import json
from collections import Counter

import pytest
import torch

from engine import EngineError
from engine.config.options import parse_options
from engine.model.layers.config import Config
from engine.planner.build import build_model
from engine.planner.plan import parallel_for
from engine.platform.registry import Registry
from engine.scheduler.step import Sampling
from engine.worker.buckets import Buckets
from support import oracle
from support.checkpoints import END, random_prompts, write_checkpoint
from support.drafting import WRONG_AT, Bench, replies
from support.matrix import in_ci
from support.predictors import Predicting, rewrite
from support.tiny import Tiny

SMALL = {"device": "cpu", "max_model_len": 400, "max_num_seqs": 4, "num_gpu_blocks_override": 100, "block_size": 4}
DENSE, PREDICTING = ["Llama", "Qwen2", "Qwen3"], ["qwen3_next", "deepseek_v3", "qwen3_5", "glm4_moe"]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def make(name):
        """Its folder, transformers on it, and the `Tiny` if it is one."""
        folder = tmp_path_factory.mktemp(name)
        if name in DENSE:
            return write_checkpoint(folder, name), oracle.load(folder), None
        tiny = (Predicting if name.startswith(tuple(PREDICTING)) else Tiny)(name, folder)
        return tiny.folder, tiny.load(), tiny

    return make


IN_CI = [(name, "ngram") for name in (*DENSE, *PREDICTING[:2], "qwen3_moe", "mistral4", "kimi_k25", "ministral3")]
IN_CI += [(name, "mtp") for name in PREDICTING[:2]]
OTHERS = [(name, "ngram") for name in ("minimax_m2", "gpt_oss_mxfp4", "gemma3", "gemma4_moe")]
OTHERS += [(name, method) for name in PREDICTING[2:] for method in ("ngram", "mtp")]


@pytest.mark.parametrize(("name", "method"), in_ci(IN_CI + OTHERS, *IN_CI))
def test_greedy_output_is_the_same_whatever_is_accepted(make, name, method):
    # Ministral's queries grow from position 32 on.
    (folder, model, _), prompts = make(name), random_prompts(1, 27 if name == "ministral3" else 9)
    plain = Bench(folder, **SMALL).run(prompts, 13)
    oracle.assert_exact(model, plain)
    for drafts in (1, 2, 3):
        bench = Bench(folder, method, drafts, **SMALL)
        if drafts == 2:  # padded, as for a graph
            bench.runner.buckets = Buckets(decode_rows=[4], verify_rows=[4], drafts=drafts)
        for accepted in WRONG_AT:
            bench.dictate(plain, accepted)
            runs = bench.run(prompts, 13)
            bench.assert_accepted(accepted)
            for (_, reply, steps), (_, expected, expected_steps) in zip(runs, plain, strict=True):
                assert reply == expected
                assert steps == [pytest.approx(step, abs=1e-4) for step in expected_steps]


MTP_IN_CI = ["qwen3_next", "deepseek_v3_fp8", "qwen3_5_moe_fp8", "glm4_moe"]


@pytest.mark.parametrize("name", in_ci([*MTP_IN_CI, "qwen3_5", "glm4_moe_lite"], *MTP_IN_CI))
def test_mtp_logits_match_plain_pytorch_with_chunks_prefix_hits_and_preemption(make, name):
    folder, model, tiny = make(name)
    stem, *rest = random_prompts(16, 1, 2, 7)
    # They part at the end of a block, whose last entry in the drafter's cache depends on the token after it.
    prompts, drafter = [stem + each for each in rest], tiny.drafter()
    plain = Bench(folder, **SMALL).run(prompts, 15)
    sizes = {"max_model_len": 40, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 15}
    bench = Bench(folder, "mtp", 4, **SMALL | sizes)
    bench.dictate(plain, "some")
    oracle.assert_exact(model, bench.run(prompts[:1], 15) + bench.run(prompts, 15))
    assert bench.scheduler.stats.preemptions
    assert bench.scheduler.stats.prefix_hits
    bench.assert_accepted("some")
    assert max(len(drafts) for _, _, drafts, _ in bench.proposals) == 4
    errors = [(got - drafter(text[:start], drafts)[-1]).abs().max() for text, start, drafts, got in bench.proposals]
    print(f"{len(errors)} drafts' logits are within {max(errors):.1g}")
    assert torch.stack(errors).max() <= 2e-4


@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize(("name", "method"), [("Qwen3", "ngram"), ("deepseek_v3", "mtp")])
def test_drafts_are_verified_in_steps_that_read_prompts(make, name, method, padded):
    """Short prompts, chunks and prefix hits arrive while requests with every sampling option decode."""
    folder, model, tiny = make(name)
    stem, *rest = random_prompts(8, 3, 30, 1, 9, 26, 2, 5)
    prompts = [stem * (index % 2) + each for index, each in enumerate(rest)]
    settings = [
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"temperature": 1, "frequency_penalty": 0.4, "presence_penalty": 0.5, "logit_bias": {20: 9.0, 21: 9.0}},
        {"repetition_penalty": 1.5, "logit_bias": dict.fromkeys(range(30, 33), 8.0)},
        {"logit_bias": {7: 100.0}, "banned": [7], "banned_before": len(prompts[3]) + 7},
    ]
    samplings = [Sampling(seed=seed, logprobs=3, **settings[seed % 4]) for seed in range(len(prompts))]
    plain = Bench(folder, **SMALL).run(prompts, 12, samplings)
    bench = Bench(folder, method, 3, **SMALL, max_num_batched_tokens=24)
    if padded:
        bench.runner.buckets = Buckets.for_plan(bench.runner.plan, prefill=True)
    bench.dictate(plain, "some")
    runs = bench.run(prompts, 12, samplings, gap=2)
    assert replies(runs) == replies(plain)
    assert oracle.errors(model, runs).max() <= 2e-4
    assert bench.scheduler.stats.prefix_hits
    bench.assert_verified_beside_prompts()
    drafter = tiny and tiny.drafter()
    for text, start, drafts, logits in bench.proposals:
        if len(drafts) == 1:  # which starts from what the drafter has observed
            torch.testing.assert_close(logits, drafter(text[:start], drafts)[-1], atol=2e-4, rtol=0)
    bench.dictate(plain, "all")  # a draft that reached the wrong position would only be rejected
    assert replies(bench.run(prompts[:3], 12, samplings, gap=2)) == replies(plain[:3])
    bench.assert_accepted("all")


def test_a_hybrid_saves_its_state_in_the_middle_of_drafts(make):
    (folder, model, _), prompts = make("qwen3_next"), random_prompts(236)
    plain = Bench(folder, **SMALL).run(prompts, 30)
    for accepted in ("all", "some"):
        bench = Bench(folder, "mtp", 3, **SMALL)
        bench.dictate(plain, accepted)
        runs = bench.run(prompts, 30)
        runs += bench.run([prompts[0] + runs[0][1]], 1)
        assert bench.scheduler.stats.prefix_hits == 256
        oracle.assert_exact(model, runs)


@pytest.mark.parametrize(("name", "method"), [("Qwen3", "ngram"), ("qwen3_next", "mtp")])
def test_a_seed_gives_the_same_text_with_every_sampling_option(make, name, method):
    (folder, _, _), prompts = make(name), random_prompts(5, 6, 7, 8)
    stop = dict.fromkeys(range(9), 5.0)
    samplings = [
        Sampling(temperature=0.8, top_k=20, top_p=0.9, min_p=0.02, seed=1, logprobs=1),
        Sampling(temperature=1, seed=2, frequency_penalty=0.4, presence_penalty=0.5, logit_bias={20: 9.0, 21: 9.0}),
        Sampling(repetition_penalty=1.5, logit_bias=dict.fromkeys(range(30, 36), 8.0)),
        Sampling(temperature=1, seed=3, logit_bias=stop | {END: 100}, banned=[END], banned_before=8 + 17),
    ]
    plain = Bench(folder, **SMALL).run(prompts, 30, samplings, frozenset([END]))
    assert len(plain[3][1]) == 18
    bench = Bench(folder, method, 3, **SMALL)
    for accepted in WRONG_AT:
        bench.dictate(plain, accepted)
        assert replies(bench.run(prompts, 30, samplings, frozenset([END]))) == replies(plain)
        bench.assert_accepted(accepted)
    # A stop token in the middle of accepted drafts.
    bench.dictate(plain, "all")
    reply = plain[0][1]
    assert replies(bench.run(prompts[:1], 30, samplings, frozenset(reply[2:3]))) == [reply[: reply.index(reply[2]) + 1]]


def test_sampled_replies_follow_the_models_distribution(make):
    """Pearson's test on whole replies of four tokens, the second and third of which the MTP layer drafts."""
    (folder, model, _), (prompt,), count = make("deepseek_v3"), random_prompts(2), 1500
    bias, temperature = {7: 50.0, 8: 50.0}, 2.5
    samplings = [Sampling(temperature=temperature, seed=seed, logit_bias=bias) for seed in range(count)]
    bench = Bench(folder, "mtp", 2, **SMALL | {"max_num_seqs": 64, "num_gpu_blocks_override": 200})
    bench.dictate([(prompt, [7, 7, 8, 8], [])], "all")
    seen = Counter(map(tuple, replies(bench.run([prompt] * count, 4, samplings))))
    assert 0.2 < bench.accepted < 0.8
    assert bench.scheduler.stats.drafts >= count
    statistic = 0
    for reply in torch.cartesian_prod(*[torch.tensor([7, 8])] * 4):
        chances = (oracle.logprobs(model, prompt, reply.tolist())[:, 7:9] / temperature).softmax(-1)
        expected = count * float(chances[range(4), reply - 7].prod())
        statistic += (seen[tuple(reply.tolist())] - expected) ** 2 / expected
    print(f"chi-squared {statistic:.1f}, with {bench.accepted:.0%} of drafts accepted")
    assert statistic < 30.6  # which 15 degrees of freedom exceed once in a hundred times


def test_a_checkpoint_without_the_layer_is_refused_by_name(make, tmp_path):
    with pytest.raises(EngineError, match=r"\(Qwen3ForCausalLM\) has no multi-token-prediction layer"):
        Bench(make("Qwen3")[0], "mtp", 1, **SMALL)
    folder, _, tiny = make("qwen3_next")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    for lacking, expected in [("mtp.", "saved without .* lacks mtp.fc.weight"), ("mtp.norm", "Missing: mtp.norm.w")]:
        rewrite(tmp_path, {name: tensor for name, tensor in tiny.tensors.items() if not name.startswith(lacking)})
        with pytest.raises(EngineError, match=expected):
            Bench(tmp_path, "mtp", 1, **SMALL)


@pytest.mark.parametrize(
    ("config", "others", "expected"),
    [
        ({"method": "eagle", "model": "a/b"}, {}, "'eagle' is not supported"),
        ({"num_speculative_tokens": 2}, {}, "names no method"),
        ({"method": "mtp", "model": "a/b"}, {}, "uses no other model"),
        ({"method": "mtp", "revision": "main"}, {}, "has no checkpoint of its own"),
        ({"method": "ngram"}, {}, "needs .num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": 16}, {}, "<= 15"),
        ({"method": "mtp", "num_speculative_token": 2}, {}, "Did you mean 'num_speculative_tokens'"),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, {}, "always verified exactly"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, {"spec_tokens": 1}, "more than"),
        ({"method": "ngram"}, {"spec_method": "mtp"}, "disagree about method"),
        ({"method": "mtp"}, {"pipeline_parallel_size": 2}, "pipeline stages"),
    ],
)
def test_a_bad_config_is_explained(make, config, others, expected):
    with pytest.raises(EngineError, match=expected):
        planned(make, config, **others)


def planned(make, config, **others):
    options = parse_options({"model": "m", "speculative_config": config, **others})
    values = Config(json.loads((make("qwen3_next")[0] / "config.json").read_text()))
    last = parallel_for(options, options.pipeline_parallel_size - 1)
    return build_model(options, values, Registry.load(), torch.float32, torch.float32, parallel=last).speculation


def test_vllms_spellings(make):
    mtp = planned(make, {"method": "qwen3_next_mtp", "model": "m", "draft_tensor_parallel_size": 1})
    assert (mtp.method, mtp.drafts) == ("mtp", 1)
    assert planned(make, {}, spec_model="m").method == "mtp"
    ngram = planned(make, {"model": "[ngram]", "num_speculative_tokens": 4})
    assert (ngram.method, ngram.drafts, ngram.drafter.lengths) == ("ngram", 4, [5])
    assert planned(make, {"method": "ngram", "prompt_lookup_max": 4}, spec_tokens=5).drafter.lengths == [4]
