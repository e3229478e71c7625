"""The host tier of the prefix cache. The scheduler's test of random traffic covers it too."""

import pytest

from engine import LLM, EngineError, SamplingParams
from engine.model.reference.attention import TokenMajor
from engine.scheduler.block_pool import salt_key
from engine.scheduler.request import Request
from engine.spec.cache_group import FULL
from engine.worker import cache_sizes, host_cache
from support import inprocess, oracle
from support.checkpoints import random_prompts
from support.drafting import Bench
from support.matrix import in_ci
from support.plugins import ON_GPU
from support.predictors import Predicting
from support.simulated import Simulation, expected_output, window
from support.tiny import Tiny

FIRST, SECOND, THIRD = ([token] * 41 for token in (1, 2, 3))


def request(id_, prompt, **fields):
    return Request(id=id_, prompt=prompt, **{"max_tokens": 1} | fields)


@pytest.mark.parametrize("snapshots", [0, 2])
@pytest.mark.parametrize("blocks", [12, {FULL: 12, window(6): 5}])
def test_an_evicted_prefix_comes_back_but_not_under_another_salt(blocks, snapshots):
    sim = Simulation(blocks=blocks, snapshots=snapshots, host=(100, 4))
    for id_, prompt in enumerate([FIRST, SECOND, THIRD, FIRST]):
        sim.run(request(id_, prompt))
    sim.run(request(4, SECOND, salt=salt_key("other")))
    assert (sim.cached, sim.scheduler.stats.host_hits) == ({0: 0, 1: 0, 2: 0, 3: 40, 4: 0}, 40)
    sim.scheduler.reset_prefix_cache()
    sim.run(request(5, THIRD))
    assert sim.cached[5] == 0


def test_a_long_prefix_comes_back_beside_the_steps_of_other_requests():
    sim = Simulation(blocks=20, host=(100, 2))
    for id_, prompt in enumerate([FIRST, SECOND, THIRD]):
        sim.run(request(id_, prompt))
    decoding, returning = request(3, [7], max_tokens=20), request(4, FIRST, max_tokens=2)
    steps = sim.steps
    sim.run(decoding, returning)
    assert (sim.cached[4], sim.prefetching_steps, sim.steps - steps) == (40, 4, 20)
    assert sim.outputs[4] == expected_output(returning)


@pytest.mark.parametrize(
    ("name", "options"),
    in_ci(
        [("deepseek_v3", "mtp"), ("qwen3_next", "mtp"), ("gpt_oss", "plain"), ("qwen3_moe", "plain")],
        *(("qwen3_next", "mtp"), ("gpt_oss", "plain")),
    ),
)
def test_restored_blocks_give_the_logprobs_of_transformers(name, options, tmp_path, monkeypatch):
    for module in (host_cache, cache_sizes):
        monkeypatch.setattr(module, "STAGING_BYTES", 5000)  # so that transfers come in several pieces
    tiny = Predicting(name, tmp_path) if options == "mtp" else Tiny(name, tmp_path)
    sizes = {"block_size": 4, "num_gpu_blocks_override": 24, "max_num_seqs": 2, "max_model_len": 96}
    drafting = ("mtp", 2) if options == "mtp" else ()
    bench = Bench(tiny.folder, *drafting, dtype="float32", kv_offloading_size=0.01, **sizes)
    prompts = random_prompts(*[50] * (3 if name != "qwen3_next" else 18))
    runs = [run for prompt in prompts for run in bench.run([prompt], 1)][:1]
    runs += bench.run([[5], prompts[0]], 20) + bench.run(prompts[1:2], 3)
    stats = bench.scheduler.stats
    assert (stats.host_hits, stats.offloaded_bytes > stats.restored_bytes > 0) == (2 * 48, True)
    assert bool(bench.runner.replays.graphs) == ON_GPU
    oracle.assert_exact(tiny.load(device=oracle.DEVICE), runs)


LAYOUTS = {
    "fp8": {"kv_cache_dtype": "fp8"},
    "ranks": {"tensor_parallel_size": 2},
    "stages": {"pipeline_parallel_size": 2},
}


@pytest.mark.matrix
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "qwen3_moe"])
def test_in_other_layouts_a_restored_prefix_gives_what_a_resident_one_does(name, layout, tmp_path):
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(*[50] * 18)]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    sizes = {"num_gpu_blocks_override": 6, "max_num_seqs": 1, "kv_offloading_size": 0.01}
    with LLM(Tiny(name, tmp_path).folder, device="cpu", skip_tokenizer_init=True, **sizes, **LAYOUTS[layout]) as llm:
        _, resident, *_, restored = llm.generate([prompts[0], *prompts, prompts[0]], params, use_tqdm=False)
    assert (resident.num_cached_tokens, restored.num_cached_tokens) == (48, 48)
    assert oracle.as_run(restored) == oracle.as_run(resident)


def test_what_cannot_be_offloaded_is_refused_before_loading(tiny, monkeypatch):
    monkeypatch.setattr("engine.worker.startup.load_checkpoint", None)
    with pytest.raises(EngineError, match=r"--kv-offloading-size takes .* Lower it"):
        inprocess.start(tiny, device="cpu", kv_offloading_size=2**19)

    def write(layout, cache, slots, entries):
        cache.view(entries.shape[1], -1, entries.shape[2])[:, slots] = entries.transpose(0, 1)

    monkeypatch.setattr(TokenMajor, "write", write)
    with pytest.raises(EngineError, match="does not keep a block's bytes together"):
        inprocess.start(tiny, device="cpu", kv_offloading_size=0.01)
