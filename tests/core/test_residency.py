"""Sleep, waking and weight updates."""

import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError, RequestError
from engine.worker.layer_memory import storages_in
from support import inprocess, oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.drafting import Bench, graphed, replies
from support.matrix import in_ci
from support.plugins import ON_GPU
from support.predictors import Predicting
from support.servers import serve
from support.tiny import Tiny

PROMPTS = random_prompts(21, 3)


def changed_copy(folder, to, change=lambda name, tensor: tensor * 0.9 if tensor.element_size() > 1 else tensor):
    """The checkpoint after some training."""
    shutil.copytree(folder, to)
    for path in to.glob("*.safetensors"):
        tensors = load_file(path)
        floats = {name: change(name, tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
        save_file({name: tensor for name, tensor in (tensors | floats).items() if tensor is not None}, path)
    return to


def held(bench):
    return storages_in(map(vars, bench.runner.plan.layers), bench.runner.device)


def make_bench(folder, name):
    drafting = ("mtp", 2) if name.endswith("+mtp") else ()
    return Bench(folder, *drafting, dtype="float32", num_gpu_blocks_override=16, enable_prefix_caching=False)


NAMES = ["deepseek_v3_fp8+mtp", "qwen3_next", "gemma4_moe", "gpt_oss_mxfp4", "kimi_k25_int4"]


@pytest.mark.parametrize("name", in_ci(NAMES, *NAMES[:3]))
@torch.inference_mode()
def test_new_weights_take_the_old_ones_places_and_survive_either_sleep(name, tmp_path):
    folder = (Predicting if "+" in name else Tiny)(name.removesuffix("+mtp"), tmp_path).folder
    trained = changed_copy(folder, tmp_path / "trained")
    expected = make_bench(trained, name).run(PROMPTS, 4)
    bench = make_bench(folder, name)
    assert bench.run(PROMPTS, 4) != expected
    addresses, graphs = held(bench).keys(), dict(bench.runner.replays.graphs)
    bench.residency.reload_weights(str(trained))()
    assert (held(bench).keys(), bench.runner.replays.graphs) == (addresses, graphs)
    assert bench.run(PROMPTS, 4) == expected
    for level in (1, 2):
        bench.residency.sleep(level)()
        assert sum(storage.nbytes() for storage in held(bench).values()) == 0
        bench.residency.wake_up(["weights", "kv_cache"])()
        assert bench.run(PROMPTS, 4) == expected


@torch.inference_mode()
def test_packed_weights_are_reloaded_under_their_graphs(tiny, tmp_path, monkeypatch):
    trained = changed_copy(tiny, tmp_path / "trained")
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8, "dtype": "float32"}
    bench, phases = graphed(monkeypatch, Bench(tiny, plugin=None if ON_GPU else "cdna3", **sizes))
    graphs, addresses = dict(bench.runner.replays.graphs), held(bench).keys()
    bench.residency.reload_weights(str(trained))()
    assert (bench.runner.replays.graphs, held(bench).keys()) == (graphs, addresses)
    oracle.assert_exact(oracle.load(trained, device=oracle.DEVICE), bench.run(PROMPTS[1:], 2))
    assert (phases["eager"], phases["decode"]) == (0, 1)


@torch.inference_mode()
def test_an_update_that_unties_the_head_leaves_the_embedding_alone(tmp_path):
    folder = write_checkpoint(tmp_path / "tied", "Llama", tie_word_embeddings=True)
    trained = changed_copy(folder, tmp_path / "trained")
    (path,) = trained.glob("*.safetensors")
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, path)
    bench = make_bench(folder, "")
    bench.residency.reload_weights(str(trained))()
    assert bench.run(PROMPTS, 3) == make_bench(trained, "").run(PROMPTS, 3)


@torch.inference_mode()
def test_sleep_is_refused_while_half_awake(tiny):
    residency = Bench(tiny, device="cpu", num_gpu_blocks_override=8, max_model_len=64).residency
    residency.sleep(1)()
    residency.sleep(1)()
    residency.wake_up(["weights"])()
    with pytest.raises(EngineError, match="Wake up its kv_cache too"):
        residency.sleep(1)


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
@torch.inference_mode()
def test_sleep_frees_the_gpus_memory_and_waking_gives_the_same_replies(level, tmp_path):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    bench = Bench(Tiny("qwen3_next", tmp_path).folder, kv_cache_memory_bytes=8 * 2**30, enable_prefix_caching=False)
    expected, taken = replies(bench.run(PROMPTS, 8)), torch.cuda.memory_reserved() - before
    bench.residency.sleep(level)()
    assert torch.cuda.memory_reserved() - before < 0.1 * taken
    bench.residency.wake_up(["weights", "kv_cache"])()
    assert bench.runner.replays.graphs
    assert replies(bench.run(PROMPTS, 8)) == expected


LAYOUTS = {
    "one": {},
    "ranks": {"tensor_parallel_size": 2},
    "stages": {"pipeline_parallel_size": 2},
    "spread": {"data_parallel_size": 2, "enable_expert_parallel": True, "kv_offloading_size": 0.01},
}


@pytest.mark.parametrize("layout", in_ci(LAYOUTS, "one"))
def test_an_rl_loop(layout, tmp_path):
    tiny = Tiny("qwen3_moe", tmp_path)
    trained = changed_copy(tiny.folder, tmp_path / "trained")
    partial = changed_copy(
        tiny.folder, tmp_path / "partial", lambda name, tensor: None if ".1." in name else tensor * 2
    )
    with LLM(tiny.folder, device="cpu", skip_tokenizer_init=True, **LAYOUTS[layout]) as llm:
        for folder, reason in ((partial, "Missing: model.layers.1"), (tmp_path / "none", "is not a folder")):
            with pytest.raises(RequestError, match=reason):
                llm.reload_weights(folder)
        oracle.assert_exact(tiny.load(), oracle.greedy(llm, PROMPTS, 3))
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": trained})
        with pytest.raises(EngineError, match="asleep"):
            oracle.greedy(llm, PROMPTS, 3)
        llm.wake_up(tags=["kv_cache"])
        oracle.assert_exact(oracle.load(trained), oracle.greedy(llm, PROMPTS, 3))
        llm.reload_weights(tiny.folder)
        oracle.assert_exact(tiny.load(), oracle.greedy(llm, PROMPTS, 3))


@torch.inference_mode()
def test_an_update_that_fails_halfway_is_fatal(tiny, tmp_path):
    too_large = changed_copy(tiny, tmp_path / "large", lambda name, tensor: tensor * (1e9 if "1.mlp" in name else 1))
    commit = inprocess.start(tiny, device="cpu", dtype="float16").residency.reload_weights(str(too_large))
    with pytest.raises(EngineError, match=r"Only some of the new weights .* too large for float16"):
        commit()


def test_the_routes_need_the_key_and_no_reply_mixes_two_models(tiny, tmp_path):
    trained = changed_copy(tiny, tmp_path / "trained")
    with serve(tiny, "--device", "cpu", "--enable-sleep-mode", "--api-key", "none") as server:
        http = server.http
        assert http.post("/sleep", headers={"authorization": "Bearer other"}).status_code == 401
        http.headers["authorization"] = "Bearer none"
        assert [http.post(path).status_code for path in ("/sleep?level=3", "/wake_up?tags=all")] == [400, 400]
        assert http.post("/collective_rpc", json={"method": "exit"}).status_code == 400

        body = {"prompt": [1, 2], "max_tokens": 200, "temperature": 0, "ignore_eos": True}
        whole = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as live:
            lines = live.iter_lines()
            events = [next(lines)]
            update = {"method": "reload_weights", "kwargs": {"weights_path": str(trained)}}
            assert http.post("/collective_rpc", json=update).status_code == 200
            events += lines
        chunks = [json.loads(line[6:]) for line in events if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole

        assert (http.post("/sleep").status_code, http.get("/is_sleeping").json()) == (200, {"is_sleeping": True})
        runs = []
        waiting = threading.Thread(target=lambda: runs.extend(server.greedy(PROMPTS[:1], 3)))
        waiting.start()
        while not http.get("/load").json()["server_load"]:
            assert waiting.is_alive()
        assert http.post("/wake_up").status_code == 200
        waiting.join()
    assert len(runs) == 1
    oracle.assert_exact(oracle.load(trained), runs)
