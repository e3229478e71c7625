"""Draft models, EAGLE-3 and DFlash. transformers judges the replies, and separate forward passes the draft logits."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from engine import LLM, EngineError
from engine.cli.checking.fit import estimate_room
from engine.cli.checking.setup import Setup
from engine.config.options import parse_options
from engine.platform.registry import Registry
from engine.scheduler.step import Sampling
from engine.worker import graphs
from engine.worker.buckets import Buckets
from engine.worker.drafting.device import DeviceDrafting
from support import inprocess, oracle, published
from support.checking import assert_sound, check
from support.checkpoints import VOCAB, edit_json, random_prompts, write_checkpoint
from support.drafters import LAYERS, DFlash, DraftModel, Eagle3
from support.drafting import Bench, graphed, replies
from support.matrix import in_ci
from support.plugins import FAMILIES, ON_GPU, install
from support.tiny import Tiny

SMALL = {"device": "cpu", "max_model_len": 60, "max_num_seqs": 4, "num_gpu_blocks_override": 60, "block_size": 4}
KINDS = [
    *("draft_model", "eagle3 authors", "eagle3 specforge", "eagle3 speculators"),
    *("dflash authors", "dflash speculators"),
]
ONE_EACH = ["draft_model", "eagle3 authors", "dflash authors"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), "Qwen3", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def make(tmp_path_factory, target):
    @functools.cache
    def make(kind):
        folder, (method, _, layout) = tmp_path_factory.mktemp("drafter"), kind.partition(" ")
        if method == "draft_model":  # with a cache group that the model lacks, and a tied head
            shape = {"hidden_size": 48, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
            return DraftModel(write_checkpoint(folder, "Qwen2", tie_word_embeddings=True, **shape))
        return {"eagle3": Eagle3, "dflash": DFlash}[method](folder, target, layout)

    return make


def assert_drafts_match(bench, drafter, every=1, tolerance=2e-4):
    assert bench.proposals
    for (text, start, drafts, logits), size in list(zip(bench.proposals, bench.sizes, strict=True))[::every]:
        torch.testing.assert_close(logits, drafter(text[:start], drafts, size)[-1], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_plain_pytorch_with_chunks_prefix_hits_and_preemption(make, target, kind):
    stem, *rest = random_prompts(16, 1, 2, 7)
    prompts, drafter = [stem + each for each in rest], make(kind)
    plain = Bench(target, **SMALL).run(prompts, 15)
    sizes = {"max_model_len": 40, "num_gpu_blocks_override": 13, "max_num_batched_tokens": 15}
    bench = Bench(target, drafts=4, drafter=drafter.folder, **SMALL | sizes)
    assert bench.runner.plan.speculation.method == kind.split()[0]
    bench.dictate(plain, "some")
    oracle.assert_exact(oracle.load(target), bench.run(prompts[:1], 15) + bench.run(prompts, 15))
    assert bench.scheduler.stats.preemptions
    assert bench.scheduler.stats.prefix_hits
    bench.assert_accepted("some")
    assert max(bench.sizes) == 4 > min(bench.sizes)
    assert_drafts_match(bench, drafter, every=3)


@pytest.mark.parametrize("kind", ONE_EACH)
def test_a_drafter_keeps_up_with_drafts_that_are_verified_beside_prompts(make, target, kind):
    prompts = random_prompts(3, 9, 2, 5)
    bench = Bench(target, drafts=3, drafter=make(kind).folder, **SMALL)
    bench.dictate(Bench(target, **SMALL).run(prompts, 10), "some")
    oracle.assert_exact(oracle.load(target), bench.run(prompts, 10, gap=2))
    bench.assert_verified_beside_prompts()
    assert_drafts_match(bench, make(kind))


@pytest.mark.parametrize("kind", ["eagle3 authors", "dflash speculators"])
def test_drafts_are_sampled_from_their_logits(make, target, kind):
    """Greedy drafts are the best tokens. With the model's noise, they hit when that outweighs the logits."""
    bench, prompts = Bench(target, drafter=make(kind).folder, **SMALL), random_prompts(3, 9)
    bench.run(prompts, 6)
    assert [drafts[-1] for _, _, drafts, _ in bench.proposals] == [each[-1].argmax() for each in bench.proposals]
    samplings = [Sampling(temperature=50, seed=seed) for seed in range(2)]
    assert replies(bench.run(prompts, 30, samplings)) == replies(Bench(target, **SMALL).run(prompts, 30, samplings))
    assert bench.accepted > 0.05


def test_a_model_that_drafts_for_itself_is_always_right(target):
    bench = Bench(target, "draft_model", 3, target, **SMALL)
    bench.run(random_prompts(3, 9), 12, [Sampling(), Sampling(temperature=1, seed=0)])
    bench.assert_accepted("all")


@pytest.mark.parametrize("kind", ONE_EACH)
def test_an_fp8_cache(make, target, kind):
    options, prompts = SMALL | {"kv_cache_dtype": "fp8"}, random_prompts(9)
    bench = Bench(target, drafter=make(kind).folder, **options)
    plain = Bench(target, **options)
    assert replies(bench.run(prompts, 6)) == replies(plain.run(prompts, 6))
    own = [layer for layer in bench.runner.plan.speculation.layers if layer.cache_group]
    assert {layer.spec.cache.dtype for layer in own} == {torch.float8_e4m3fn}
    assert sum(bench.runner.plan.block_bytes.values()) > sum(plain.runner.plan.block_bytes.values())
    assert_drafts_match(bench, make(kind), tolerance=1)  # the logits' spread is several times that


@pytest.mark.matrix
@pytest.mark.parametrize(("model", "draft"), [("qwen3_next", "gemma4"), ("gemma3", "deepseek_v3_fp8")])
def test_other_architectures_draft_for_each_other(model, draft, tmp_path):
    model, draft, prompts = Tiny(model, tmp_path / "model"), Tiny(draft, tmp_path / "draft"), random_prompts(2, 35)
    bench = Bench(model.folder, drafter=draft.folder, **SMALL)
    bench.dictate(Bench(model.folder, **SMALL).run(prompts, 10), "some")
    oracle.assert_exact(model.load(), bench.run(prompts, 10))
    assert_drafts_match(bench, DraftModel(draft.folder, draft.load()), every=3)


@pytest.mark.parametrize("kind", KINDS if ON_GPU else in_ci(KINDS, "dflash speculators"))
@pytest.mark.parametrize("name", FAMILIES if ON_GPU else ["cdna3"])
@pytest.mark.filterwarnings("ignore:overflow encountered")  # padding rows hold whatever was in memory
def test_a_familys_kernels_in_graphs(make, target, name, kind, monkeypatch):
    """Interpreted, with stand-ins for the graphs, or on the GPU. In fp32, so that every draft can be judged."""
    prompts, tokens = (random_prompts(1, 9, 33), 20) if ON_GPU else (random_prompts(9), 6)
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 3 if ON_GPU else 1, "max_model_len": 60}
    plain = Bench(target, **SMALL).run(prompts, tokens)
    bench = Bench(
        target, None, 2, make(kind).folder, plugin=name, dtype="float32", num_gpu_blocks_override=16, **options
    )
    assert {operation.chosen.plugin for operation in bench.runner.plan.operations.values()} == {name}
    bench, phases = graphed(monkeypatch, bench)
    bench.dictate(plain, "some")
    oracle.assert_exact(oracle.load(target), bench.run(prompts, tokens))
    bench.assert_accepted("some")
    assert phases["prefill"]
    assert phases["verify"]
    assert not phases["eager"]
    assert_drafts_match(bench, make(kind))


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ONE_EACH)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_start_ups_check_of_the_graphs_finds_no_fault(make, target, kind, monkeypatch):
    """It runs each step twice, so a drafter that its own last step had changed would turn the graphs off."""
    monkeypatch.setattr(graphs, "_DECODE_REPLAYS", 2)
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 1, "max_model_len": 60, "num_gpu_blocks_override": 16}
    bench = Bench(target, None, 2, make(kind).folder, plugin="rdna2", **options)
    bench.runner.buckets = buckets = Buckets.for_plan(bench.runner.plan, prefill=False)
    with torch.inference_mode():
        assert graphs.check_replays(bench.runner, buckets, bench.scheduler.blocks) == []


RECORDER = """
    import os
    import torch
    from engine.worker.drafting.device import DeviceDrafting

    api_version = 1
    seen = []

    def propose(drafting, inputs, index, original=DeviceDrafting.propose):
        logits = original(drafting, inputs, index)
        ((_, position, tokens),) = inputs.spans
        seen.append((position + 1, inputs.token_ids[1 : index + 2].tolist(), tokens - 1, logits[0].clone()))
        torch.save(seen, os.path.join(os.path.dirname(__file__), f"{os.getpid()}.pt"))
        return logits

    DeviceDrafting.propose = propose
"""


@pytest.mark.matrix
@pytest.mark.parametrize(("kind", "ranks"), [*((kind, 2) for kind in KINDS), ("dflash authors", 3)])
def test_every_rank_has_the_same_draft_logits(make, target, kind, ranks, tmp_path, monkeypatch):
    install(tmp_path, "recorder", RECORDER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(DeviceDrafting, "propose", DeviceDrafting.propose)  # this process imports the recorder too
    config = {"model": str(make(kind).folder)}
    with LLM(target, speculative_config=config, tensor_parallel_size=ranks, skip_tokenizer_init=True, **SMALL) as llm:
        runs = oracle.greedy(llm, random_prompts(11), 8)
    oracle.assert_exact(oracle.load(target), runs)
    ((prompt, reply, _),), records = runs, [torch.load(path) for path in tmp_path.glob("*.pt")]
    assert len(records) == ranks
    for start, drafts, size, logits in (each for record in records for each in record):
        torch.testing.assert_close(logits, make(kind)((prompt + reply)[:start], drafts, size)[-1], atol=2e-4, rtol=0)


QWEN3_8B = published.QWEN3_8B | {"num_hidden_layers": 6}
PUBLISHED = {
    "draft_model": QWEN3_8B | {"hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True},
    "eagle3": QWEN3_8B
    | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000},
    "dflash": QWEN3_8B
    | {"architectures": ["DFlashDraftModel"], "block_size": 16}
    | {"dflash_config": {"mask_token_id": 151669, "target_layer_ids": [0, 1, 2, 3, 4]}},
}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("method", "card", "flags"),
    [
        ("draft_model", "mi210", ()),
        ("eagle3", "v620", ("-tp", 2)),
        ("dflash", "mi300x", ("--kv-cache-dtype", "fp8")),
    ],
)
def test_engine_check_compiles_them(method, card, flags, tmp_path):
    for name, config in (("model", QWEN3_8B), ("drafter", PUBLISHED[method])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    flags += ("--max-num-batched-tokens", 16, "--speculative-config", json.dumps({"model": str(tmp_path / "drafter")}))
    findings = check(tmp_path / "model", card, *flags)
    assert_sound(findings, findings["plugin"])
    assert "verify" in {each["name"] for each in findings["kernels"]}


def test_engine_check_counts_their_weights_caches_and_hidden_states(tmp_path):
    def planned(**config):
        options = parse_options({"model": "m", "speculative_config": config, "dtype": "bfloat16"})
        plan = Setup(options, "mi300x", QWEN3_8B).plan(Registry.load())
        return plan, estimate_room(plan, options)

    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["dflash"]))
    plain, plain_room = planned(method="ngram", num_speculative_tokens=15)
    plan, room = planned(model=str(tmp_path))
    assert (plan.drafts, plan.token_budget) == (15, plain.token_budget)
    # As many blocks as the model's, `fc` and two norms, but no embedding and no head.
    assert room.weights == 2 * (plain_room.weights - 2 * 2 * 151936 * 4096) + 2 * 2 * 151936 * 4096 + 2 * 4096 * 20481
    assert sum(plan.block_bytes.values()) == 2 * sum(plain.block_bytes.values())
    assert room.working - plain_room.working >= plan.token_budget * 5 * 4096 * 2


@pytest.mark.parametrize(
    ("kind", "changes", "tensors", "expected"),
    [
        ("dflash authors", {"architectures": ["DFlash2DraftModel"]}, {}, "is DFlash2, which is not supported. Use"),
        ("dflash authors", {}, {"candidate_selector.successor_codebook": 1}, "is DFlash2"),
        ("dflash speculators", {"speculators_model_type": "dspark"}, {}, "is DSpark"),
        ("dflash authors", {}, {"markov_head.weight": 1}, "is DSpark"),
        ("eagle3 speculators", {"speculators_model_type": "peagle"}, {}, "is P-EAGLE"),
        ("draft_model", {}, {"fc.weight": 1}, "is EAGLE 1 or 2"),
        ("draft_model", {"architectures": ["Other"]}, {}, "Other is not supported"),
        ("draft_model", {"vocab_size": 300}, {}, f"has 300 tokens, and the model's has {VOCAB}"),
        ("eagle3 authors", {"vocab_size": 300}, {}, "has 300 tokens"),
        ("eagle3 authors", {"target_hidden_size": 128}, {}, "of size 128, and the model's have 64"),
        ("eagle3 authors", {"kv_lora_rank": 512}, {}, "sets kv_lora_rank"),
        ("eagle3 authors", {"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, {}, r"\[1, 2, 7\] layers, and the model"),
        ("eagle3 authors", {}, {"d2t": 100}, "d2t names tokens outside"),
        ("eagle3 authors", {}, {"input_norm.weight": 1}, "Unknown: input_norm.weight"),
        ("dflash authors", {"hidden_size": 32}, {}, "of size 32"),
        ("dflash authors", {"num_target_layers": 36}, {}, "a model of 36 layers"),
        ("dflash authors", {"block_size": 3}, {}, "trained to draft 2 tokens"),
        ("dflash speculators", {"sample_from_anchor": True}, {}, "sets sample_from_anchor"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_refused_by_name(
    make, target, tmp_path, kind, changes, tensors, expected
):
    folder = shutil.copytree(make(kind).folder, tmp_path / "drafter")
    edit_json(folder / "config.json", **changes)
    if tensors:
        added = {name: torch.full([size], VOCAB) for name, size in tensors.items()}
        save_file(getattr(make(kind), "tensors", {}) | added, folder / "model.safetensors")
    with pytest.raises(EngineError, match=expected):
        Bench(target, None, 3, folder, **SMALL)


def test_a_wrong_method_and_a_recurrent_draft_model_are_refused(make, target, tmp_path):
    with pytest.raises(EngineError, match=r'is DFlash\. Set "method" to "dflash"'):
        Bench(target, "eagle3", 3, make("dflash authors").folder, **SMALL)
    (tmp_path / "config.json").write_text(json.dumps(published.QWEN3_NEXT | {"vocab_size": VOCAB}))
    with pytest.raises(EngineError, match="Qwen3NextForCausalLM has a recurrent state"):
        Bench(target, None, 3, tmp_path, load_format="dummy", **SMALL)


def test_a_drafter_can_be_quantized_while_it_loads_or_be_made_up(make, target):
    config = {"model": str(make("eagle3 authors").folder), "quantization": "fp8"}
    plan = inprocess.start(target, speculative_config=config, load_format="dummy", **SMALL).runner.plan
    kinds = {layer: layer.spec.weight_format.kind for layer in plan.layers if hasattr(layer.spec, "weight_format")}
    quantized = {layer for layer, kind in kinds.items() if kind == "fp8"}
    assert len(quantized) == 4
    assert quantized < set(plan.speculation.layers)
