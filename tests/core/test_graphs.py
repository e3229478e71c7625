"""Steps that are padded to buckets and replayed give the logprobs of transformers, as eager steps do.

Without a GPU, kernels are interpreted, and a graph is the captured call, run again with the host values it had then.
"""

import dataclasses
import random

import pytest
import torch

from engine.layers import Attention
from engine.scheduler.step import Draft, Row, Sampling, Step
from engine.utils.console import log
from engine.worker import capture, graphs
from engine.worker.buckets import Bucket, Buckets
from engine.worker.channel import WorkerChannel
from engine.worker.inputs import Inputs
from engine.worker.replays import Replays
from support import inprocess, oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.drafting import Bench, graphed, replies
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
    beside_prompt = Step(
        rows=step_of(1, 1, 14, sampling=2).rows,
        drafts=[Draft(size, []) for size in (0, 3, 0)],
        verifies_in_prefill=True,
    )
    assert buckets.for_step(beside_prompt) == Bucket("prefill", 32, 32, 8, verifies_in_prefill=True)
    assert buckets.own_size(beside_prompt) == ("prefill", 32)
    beside_prompt.padded_tokens = 64
    assert buckets.for_step(beside_prompt) == Bucket("prefill", 64, 64, 8, verifies_in_prefill=True)


def test_every_prefill_has_graphs_and_little_padding(buckets):
    captured = [bucket for bucket in buckets.to_capture() if bucket.phase == "prefill"]
    sizes = {bucket[:3] for bucket in captured}
    heads = {bucket.logits for bucket in captured if not bucket.verifies_in_prefill}
    for tokens in (*range(2, 300), *range(305, 2049, 16), 2048):
        bucket = buckets.for_step(step_of(*[1] * min(tokens - 2, 599), max(tokens - 599, 2)))
        assert bucket[:3] in sizes
        assert bucket.logits in heads
        assert tokens <= bucket.tokens < max(tokens + 16, 1.125 * tokens)
    assert {bucket.logits for bucket in captured if bucket.verifies_in_prefill} == {
        4 * rows for rows in buckets.verify_rows
    }
    assert len(captured) == len(sizes)  # the heads for drafts add no step to the capture


def with_graphs(monkeypatch, folder, *speculation):
    return graphed(monkeypatch, Bench(folder, *speculation, **OPTIONS, **FAMILY))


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
        runs = bench.run(prompts, tokens, gap=2 * seed)
        assert replies(runs) == replies(plain)
        oracle.assert_exact(model, runs)
    assert not phases["eager"]
    assert phases["prefill"] >= phases["mixed"] > 0
    assert phases["verify" if method else "decode"]
    assert bench.scheduler.stats.prefix_hits or (name == "qwen3_next" and not ON_GPU)  # too short for a snapshot
    if ON_GPU and method and name != "qwen3_next":
        bench.assert_verified_beside_prompts()


@pytest.mark.parametrize(
    ("name", "method", "older"),
    [
        pytest.param("window", "ngram", False, marks=SLOW_ON_CPU),
        pytest.param("deepseek_v3", "mtp", False, marks=SLOW_ON_CPU),
        pytest.param("deepseek_v3", "ngram", True, marks=SLOW_ON_CPU),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_drafts_beside_prompts(name, method, older, tmp_path, monkeypatch):
    """With an `older` kernel those steps are eager, and MLA then needs their rows' exact positions on the host."""
    if older:
        install(tmp_path, "third", gated_product("pass"))
        monkeypatch.syspath_prepend(tmp_path)
    (folder, model), tokens = make_model(name, tmp_path / "model"), 12 if ON_GPU else 8
    prompts = traffic(2) if ON_GPU else random_prompts(3, 4, 5)
    plain = Bench(folder, device="cpu", **OPTIONS).run(prompts, tokens)
    bench, phases = with_graphs(monkeypatch, folder, method, 2)
    bench.dictate(plain, "some")
    oracle.assert_exact(model, bench.run(prompts, tokens, gap=2))
    bench.assert_verified_beside_prompts()
    assert bool(phases["eager"]) == older


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "method"), [("gqa", "ngram"), ("deepseek_v3", "mtp")])
def test_rows_move_on_beside_prompts_without_the_host(name, method, tmp_path, monkeypatch):
    """The drafter is left alone, so nothing waits for the step in flight. Its drafts hit when the noise decides."""
    (folder, model), prompts = make_model(name, tmp_path), traffic(0)
    settings = [{}, {}, {"presence_penalty": 1}]
    samplings = [Sampling(temperature=6, seed=seed, logprobs=3, **settings[seed % 3]) for seed in range(len(prompts))]
    plain = Bench(folder, device="cpu", **OPTIONS).run(prompts, 20, samplings)
    bench, phases = with_graphs(monkeypatch, folder, method, 2)
    bench.proposals = None
    bench.dictate(plain, "some")
    runs = bench.run(prompts, 20, samplings, gap=3)
    assert replies(runs) == replies(plain)
    assert oracle.errors(model, runs).max() <= 2e-4
    bench.assert_verified_beside_prompts()
    assert not phases["eager"]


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


def one_wrong_prefill_tile(hooks):
    """The source of a family with these of CDNA3's or Hopper's hooks, whose attention is wrong for prompt tokens."""
    return f"""
        from engine.plugin import hookimpl
        from engine_{"hopper" if ON_GPU else "cdna3"} import plugin

        api_version = 1
        for name in ("family", "toolchain", "kv_layout", "fallback_kernel", *{hooks}):
            globals()[f"engine_{{name}}"] = getattr(plugin, f"engine_{{name}}")

        @hookimpl
        def engine_attention(target, spec, layout):
            if not (kernel := plugin.engine_attention(target, spec, layout)):
                return None

            class Wrong(type(kernel)):
                def __call__(self, qkv, weights, cache, batch):
                    out = super().__call__(qkv, weights, cache, batch)
                    out[batch.num_decodes :, :16].zero_()
                    return out

            kernel.__class__ = Wrong
            return kernel
    """


@pytest.mark.parametrize("hooks", [(), pytest.param(("quantization", "sampling"), marks=pytest.mark.gpu)], ids=len)
def test_a_wrong_prefill_tile_leaves_decode_its_kernel_and_every_step_its_graph(tiny, tmp_path, monkeypatch, hooks):
    install(tmp_path, "third", one_wrong_prefill_tile(hooks))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(FAMILY, "plugin", "third")
    monkeypatch.setattr(inprocess, "start", inprocess.start_with_self_test)
    bench, phases = with_graphs(monkeypatch, tiny)
    (attention,) = [each for each in bench.runner.plan.operations.values() if each.op.name == "attention"]
    assert attention.label == "decode: third/attention on head-major; prefill: third/portable attention on head-major"
    oracle.assert_exact(oracle.load(tiny, device=oracle.DEVICE), bench.run(traffic(0)[: 8 if ON_GPU else 3], 3))
    assert phases["decode"]
    assert phases["prefill"] >= phases["mixed"] > 0
    assert not phases["eager"]


class StandIn:
    """Graphs for the reference on a CPU: a replay launches its step's work, while `replaying` is true."""

    def __init__(self, monkeypatch, folder, *speculation, **options):
        self.replaying, self.replays = False, 0
        bench = Bench(folder, *speculation, device="cpu", **OPTIONS | options)
        self.runner, self.blocks = bench.runner, bench.scheduler.blocks
        monkeypatch.setattr(Replays, "_record", lambda *_: lambda: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
        monkeypatch.setattr(self.runner.replays, "run", self._run)

        def make_draft_batch(inputs, index, original=Inputs.make_draft_batch):
            batch = original(inputs, index)  # before position 0, kernels see padding, but the reference reads spans
            return dataclasses.replace(batch, spans=tuple(span for span in batch.spans if span.position >= 0))

        monkeypatch.setattr(Inputs, "make_draft_batch", make_draft_batch)

    def _run(self, key, work):
        replays = self.runner.replays
        self.replaying = key in replays.graphs
        Replays.run(replays, key, work)
        if self.replaying:
            self.replays += 1
            self.replay(work)
        self.replaying = False

    def replay(self, work):
        work()

    @torch.inference_mode()
    def phases_with_graphs(self):
        buckets = Buckets.for_plan(self.runner.plan, prefill=True)
        capture.capture_and_check(self.runner, buckets, self.blocks, WorkerChannel())
        return {key.phase for key in self.runner.replays.graphs}


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("gqa", None, {}),
        ("gqa", None, {"num_gpu_blocks_override": 1, "max_model_len": 16}),
        ("window", "ngram", {"num_gpu_blocks_override": 9, "max_model_len": 27, "block_size": 3}),
        ("qwen3_next", "mtp", {}),
    ],
    ids=["plain", "one block", "window and drafts", "states and a drafter"],
)
def test_right_graphs_are_kept(name, method, options, tmp_path, monkeypatch):
    stand_in = StandIn(monkeypatch, make_model(name, tmp_path)[0], method, 2, **options)
    assert stand_in.phases_with_graphs() == {"decode", "prefill", *["verify"] * bool(method)}
    assert stand_in.replays >= 30
    assert any(key.part == "verifying head" for key in stand_in.runner.replays.graphs) == (name == "window")


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_families_kernels_pass_the_check_of_replays(name, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_DECODE_REPLAYS", 0)
    monkeypatch.setitem(OPTIONS, "max_model_len", 100)
    bench, _ = with_graphs(monkeypatch, make_model(name, tmp_path)[0], "mtp", 2)
    del bench.runner.replays.run
    with torch.inference_mode():
        assert graphs.check_replays(bench.runner, bench.runner.buckets, bench.scheduler.blocks) == []


@pytest.mark.parametrize(("phase", "kept"), [("decode", set()), ("prefill", {"decode"})])
def test_graphs_that_lose_the_start_of_a_long_context_are_dropped(tiny, monkeypatch, phase, kept):
    def add_update(layer, hidden_states, batch, out, original=Attention.add_update):
        if stand_in.replaying and (batch.counts is None) == (phase == "decode") and batch.positions.max() > 300:
            batch = dataclasses.replace(batch, block_table=batch.block_table.clone())
            batch.block_table[:, :8] = batch.block_table[:, 8:9]
        original(layer, hidden_states, batch, out)

    monkeypatch.setattr(Attention, "add_update", add_update)
    stand_in = StandIn(monkeypatch, tiny)
    assert stand_in.phases_with_graphs() == kept


def test_graphs_that_stop_working_after_some_replays_are_dropped(tiny, monkeypatch):
    stand_in = StandIn(monkeypatch, tiny)
    stand_in.replay = lambda work: stand_in.replays > 30 or work()
    assert stand_in.phases_with_graphs() == set()


@pytest.mark.gpu
def test_a_graph_that_is_wrong_only_at_long_contexts_is_caught(tiny, monkeypatch, caplog):
    def add_update(layer, hidden_states, batch, out, original=Attention.add_update):
        original(layer, hidden_states, batch, out)
        if torch.cuda.is_current_stream_capturing():
            out.mul_(1 - 2 * (batch.positions > 300).to(out.dtype)[:, None])

    monkeypatch.setattr(Attention, "add_update", add_update)
    monkeypatch.setattr(log, "propagate", True)
    bench = Bench(tiny, **OPTIONS)
    assert "GRAPHS ARE OFF: the one for" in caplog.text
    assert not bench.runner.replays.graphs
    oracle.assert_exact(oracle.load(tiny, device=oracle.DEVICE), bench.run(random_prompts(5, 400), 4))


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
