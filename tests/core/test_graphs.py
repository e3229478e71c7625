"""Steps that are padded to buckets and replayed give the logprobs of transformers, as eager steps do.

Without a GPU, kernels are interpreted, and a graph is the captured call, run again with the host values it had then.
"""

import random
from collections import Counter

import pytest
import torch

from engine.layers import Attention
from engine.scheduler.step import Draft, Row, Sampling, Step
from engine.worker import graphs
from engine.worker.buckets import Bucket, Buckets
from engine.worker.replays import Replays
from support import inprocess, oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.drafting import Bench, replies
from support.plugins import ON_GPU, SLOW_ON_CPU, gated_product, install
from support.predictors import Predicting

FAMILY = {} if ON_GPU else {"plugin": "cdna3"}
SIZES = (
    {"max_num_seqs": 7, "max_num_batched_tokens": 100} if ON_GPU else {"max_num_seqs": 3, "max_num_batched_tokens": 20}
)
OPTIONS = SIZES | {"dtype": "float32", "num_gpu_blocks_override": 400, "max_model_len": 512}


@pytest.fixture(scope="module")
def buckets(tiny):
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    sizes = {"max_num_seqs": 600, "max_num_batched_tokens": 8192, "num_gpu_blocks_override": 40}
    plan = inprocess.start(tiny, device="cpu", speculative_config=speculation, **sizes).runner.plan
    return Buckets.for_plan(plan, prefill=True)


def step_of(*lengths, sampling=None):
    rows = [Row(index, 0, [0] * length, sampling is None or index < sampling) for index, length in enumerate(lengths)]
    return Step(rows=rows)


def test_a_step_gets_the_smallest_bucket_and_a_head_for_its_sampled_rows(buckets):
    assert buckets.for_step(step_of(1, 1, 1)) == Bucket("decode", 4, 4, 4)
    assert buckets.for_step(step_of(1, 1, 1, sampling=2)) == Bucket("prefill", 16, 16, 2)
    assert buckets.for_step(step_of(1, 128)) == Bucket("prefill", 144, 144, 2)
    assert buckets.for_step(step_of(2048, sampling=0)) == Bucket("prefill", 2048, 600, 0)
    assert buckets.for_step(step_of(*[1] * 513)) == Bucket("prefill", 544, 544, 600)
    assert buckets.for_step(step_of(1, 2048)) is None
    assert buckets.for_step(Step(rows=step_of(*[1] * 5).rows, drafts=[Draft(1, [])] * 5)) == Bucket("verify", 24, 6, 24)


def test_every_prefill_has_graphs_and_little_padding(buckets):
    captured = [bucket for bucket in buckets.to_capture() if bucket.phase == "prefill"]
    sizes, heads = {bucket[:3] for bucket in captured}, {bucket.logits for bucket in captured}
    for tokens in (*range(2, 300), *range(305, 2049, 16), 2048):
        bucket = buckets.for_step(step_of(*[1] * min(tokens - 2, 599), max(tokens - 599, 2)))
        assert bucket[:3] in sizes
        assert bucket.logits in heads
        assert tokens <= bucket.tokens < max(tokens + 16, 1.125 * tokens)


def with_graphs(monkeypatch, folder, *speculation):
    """A `Bench` whose graphs are captured, and a count of its steps by the phase of their bucket."""
    bench = Bench(folder, *speculation, **OPTIONS, **FAMILY)
    runner, phases = bench.runner, Counter()
    if not ON_GPU:
        monkeypatch.setattr(Replays, "_record", lambda _, work: work)
        runner.buckets = Buckets.for_plan(runner.plan, prefill=not runner.plan.why_eager_prefill)
        with torch.inference_mode():
            assert graphs.capture(runner, runner.buckets, bench.scheduler.blocks) == []

    def run(key, work, original=runner.replays.run):
        assert key is None or key in runner.replays.graphs
        original(key, work)

    def forward(step, original=runner.forward):
        launched = original(step)
        bucket = launched.inputs.bucket
        phases[bucket.phase if bucket else "eager"] += 1
        phases["mixed"] += step.rows[0].length == 1 < step.rows[-1].length
        return launched

    runner.replays.run, runner.forward = run, forward
    return bench, phases


def traffic(seed):
    """Prompts of random lengths, more than can run at once. Some share a prefix, and some need several steps."""
    draw = random.Random(seed)
    lengths = [draw.randint(1, draw.choice([10, 200])) for _ in range(24)] if ON_GPU else [2, 21]
    stem, *rest = random_prompts(draw.randint(257, 290) if ON_GPU else 18, *lengths, seed=seed)
    return [stem, *(stem * (index % 2) + each for index, each in enumerate(rest))]


def make_model(name, folder):
    """Its folder, and transformers on it."""
    if name in ("gqa", "window"):
        window = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1} if name == "window" else {}
        return write_checkpoint(folder, "Qwen3", **window), oracle.load(folder, device=oracle.DEVICE)
    tiny = Predicting(name, folder)
    return tiny.folder, tiny.load(device=oracle.DEVICE)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("gqa", None),
        pytest.param("window", "ngram", marks=SLOW_ON_CPU),
        pytest.param("deepseek_v3", "mtp", marks=SLOW_ON_CPU),
        pytest.param("qwen3_next", "mtp", marks=SLOW_ON_CPU),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_random_mixes_are_all_replayed(name, method, tmp_path, monkeypatch):
    (folder, model), tokens = make_model(name, tmp_path), 12 if ON_GPU else 4
    eager = Bench(folder, device="cpu", **OPTIONS)
    bench, phases = with_graphs(monkeypatch, folder, method, 2)
    for seed in range(2 if ON_GPU else 1):
        prompts = traffic(seed)
        plain = eager.run(prompts, tokens)
        bench.dictate(plain, "some")
        bench.run(prompts[:1], 1)  # caches the prefix
        runs = bench.run(prompts, tokens)
        assert replies(runs) == replies(plain)
        oracle.assert_exact(model, runs)
    assert not phases["eager"]
    assert phases["prefill"] >= phases["mixed"] > 0
    assert phases["verify" if method else "decode"]
    assert bench.scheduler.stats.prefix_hits or (name == "qwen3_next" and not ON_GPU)  # too short for a snapshot


@pytest.mark.gpu
@pytest.mark.parametrize("method", [None, "mtp"])
def test_sampling_inside_graphs_draws_what_eager_steps_do(method, tmp_path, monkeypatch):
    """The first two settings are sampled by the graph. The others change the logits after it, and are drawn again."""
    (folder, _), prompts = make_model("qwen3_next", tmp_path), traffic(0)
    settings = [{}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}, {"presence_penalty": 1}, {"logit_bias": {7: 9.0}}]
    eager = Bench(folder, enforce_eager=True, **OPTIONS)
    bench, _ = with_graphs(monkeypatch, folder, method, 2)
    bench.proposals = None
    for kinds in (2, 4):
        samplings = [Sampling(temperature=3, seed=seed, **settings[seed % kinds]) for seed in range(len(prompts))]
        assert replies(bench.run(prompts, 12, samplings)) == replies(eager.run(prompts, 12, samplings))


def test_an_older_kernel_keeps_eager_prefills_and_decode_graphs(tiny, tmp_path, monkeypatch):
    install(tmp_path, "third", gated_product("pass"))
    monkeypatch.syspath_prepend(tmp_path)
    bench, phases = with_graphs(monkeypatch, tiny)
    assert "third/product" in bench.runner.plan.why_eager_prefill
    oracle.assert_exact(oracle.load(tiny, device=oracle.DEVICE), bench.run(traffic(0)[: None if ON_GPU else 2], 3))
    assert phases["decode"]
    assert phases["eager"]
    assert not phases["prefill"]


@pytest.mark.gpu
def test_a_kernel_that_freezes_a_prefills_rows_costs_only_the_prefill_graphs(tiny, monkeypatch):
    def add_update(layer, hidden_states, batch, out, original=Attention.add_update):
        original(layer, hidden_states, batch, out)
        if batch.counts is not None:
            out[sum(span.tokens for span in batch.spans) :] = 0

    monkeypatch.setattr(Attention, "add_update", add_update)
    bench, phases = with_graphs(monkeypatch, tiny)
    oracle.assert_exact(oracle.load(tiny, device=oracle.DEVICE), bench.run(traffic(0), 4))
    assert phases["decode"]
    assert not phases["prefill"]
