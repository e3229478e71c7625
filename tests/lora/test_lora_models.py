"""Batches of several adapters and the base model, against PEFT."""

import pytest

from engine.config.options import parse_options
from engine.model.checkpoint.readers import FileReader
from engine.model.lora.layer import Lora
from engine.spec.weights import DENSE
from engine.worker.reloading import reload_in_place
from support import inprocess, oracle
from support.adapters import ALL, SOME, Adapted, assert_each_exact, greedy, load_into, write_adapter, write_quantized
from support.checkpoints import random_prompts, write_checkpoint
from support.drafting import Bench, graphed
from support.families import with_fp8_inputs
from support.matrix import in_ci
from support.plugins import FAMILIES, ON_GPU
from support.predictors import Predicting
from support.tiny import MODELS, Tiny

LORA = {"enable_lora": True, "max_loras": 2}
SMALL = {"max_num_seqs": 8, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 32}
EXACT = {"dtype": "float32", "plugin": "reference", "device": "cpu"}
FP32 = {"dtype": "float32"}
OPTIONS = parse_options({"model": "m", **LORA})


def keys_of(engine, adapters):
    return {None: b""} | {name: load_into(engine.runner, OPTIONS, folder) for name, folder in adapters.items()}


def run(engine, keys, names, prompts, tokens):
    return greedy(engine, prompts, [keys[name] for name in names], tokens)


def test_more_adapters_than_slots_with_preemption(tiny, adapters, judges):
    engine = inprocess.start(tiny, **LORA | SMALL | EXACT | {"num_gpu_blocks_override": 24, "block_size": 4})
    names = ["all", "some", None, "other", "all", "other", None, "some"]
    runs = run(engine, keys_of(engine, adapters), names, random_prompts(5, 40, 9, 3, 1, 35, 12, 7), 14)
    assert_each_exact(judges, names, runs)
    assert engine.scheduler.stats.preemptions


def test_a_prefix_is_shared_only_under_the_same_weights(tiny, adapters, judges):
    engine = inprocess.start(tiny, **LORA | SMALL | EXACT | {"max_loras": 1})
    keys, prompts, hits = keys_of(engine, adapters), random_prompts(40), []
    for name in (None, "all", "some", "all", None):
        before = engine.scheduler.stats.prefix_hits
        assert_each_exact(judges, [name], run(engine, keys, [name], prompts, 2))
        hits.append(engine.scheduler.stats.prefix_hits - before)
    assert hits == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("family", in_ci(FAMILIES, "cdna3"))
def test_each_familys_kernels_in_graphs_and_with_drafts(family, tmp_path, monkeypatch):
    """Graphs are captured before any adapter is loaded, and replayed as a slot changes hands."""
    base = write_checkpoint(tmp_path / "base", "Qwen3", num_hidden_layers=1, num_key_value_heads=1)
    settings = {"all": ALL, "some": SOME | {"alpha_pattern": {"q_proj": 5}}, "other": ALL}
    adapters = {name: write_adapter(tmp_path / name, oracle.load(base), own) for name, own in settings.items()}
    judges = {name: Adapted(base, adapters.get(name)).load() for name in (None, *adapters)}
    options = LORA | SMALL | {"max_num_seqs": 3, "max_num_batched_tokens": 16, "max_model_len": 32}
    bench, phases = graphed(monkeypatch, Bench(base, "ngram", 2, plugin=family, dtype="float32", **options))
    assert {operation.chosen.plugin for operation in bench.runner.plan.operations.values()} == {family}
    names, prompts = ["all", None, "some", "other"], random_prompts(4, 14, 3, 2)
    texts = [list(prompt) for prompt in prompts]
    for name, text in zip(names * 5, texts * 5, strict=True):
        text.append(int(oracle.logprobs(judges[name], text, [0]).argmax()))
    bench.dictate([(text, [], []) for text in texts], "some")
    assert_each_exact(judges, names, run(bench, keys_of(bench, adapters), names, prompts, 5))
    stats = bench.scheduler.stats
    assert phases["prefill"] and phases["verify"] and phases["decode"] and not phases["eager"]
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert bench.beside_prompts["accepted"]


@pytest.mark.parametrize("family", in_ci(["reference", *FAMILIES], "reference", "cdna3"))
def test_a_in_the_gemms_of_a_wide_model(family, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
    base = write_checkpoint(tmp_path / "base", "Qwen2", num_hidden_layers=1, **sizes)  # it has biases
    settings = {"all": ALL, "some": SOME, "other": ALL}
    adapters = {name: write_adapter(tmp_path / name, oracle.load(base), own) for name, own in settings.items()}
    judges = {name: Adapted(base, adapters.get(name)).load() for name in (None, *adapters)}
    engine = inprocess.start(base, **LORA | SMALL | (EXACT if family == "reference" else {"plugin": family}) | FP32)
    layers = engine.runner.plan.layers
    assert [layer.spec.shrunk for layer in layers if isinstance(layer, Lora)] == [True] * 4
    keys, names = keys_of(engine, adapters), ["all", None, "some", "other"]
    assert_each_exact(judges, names, run(engine, keys, names, random_prompts(4, 3, 5, 2), 2))

    reader = FileReader([base / "model.safetensors"], engine.runner.device, engine.runner.plan.max_length)
    assert reload_in_place(engine.runner.plan, layers, reader)
    engine.runner.adapters.forget_slots()
    assert_each_exact(judges, ["some"], run(engine, keys, ["some"], random_prompts(6), 1))


def test_without_the_flag_the_plan_has_nothing_of_lora(tiny):
    plan = inprocess.start(tiny, max_loras=2, **SMALL).runner.plan
    assert not any(isinstance(layer, Lora) or layer.step_inputs for layer in plan.layers)
    linears = [spec for spec in plan.operations if plan.operations[spec].op.name == "linear"]
    assert [sum(getattr(spec, name) for spec in linears) for name in ("gated", "residual")] == [1, 2]


def test_the_slots_count_as_weights(tiny):
    base = inprocess.start(tiny, **SMALL | EXACT).runner.plan
    plan = inprocess.start(tiny, lora_target_modules=["o_proj", "up_proj"], **LORA | SMALL | EXACT).runner.plan
    slots = [layer._slots for layer in plan.layers if isinstance(layer, Lora)]
    assert len(slots) == 4
    assert plan.weight_bytes - base.weight_bytes == sum(each.lora_a.nbytes + each.lora_b.nbytes for each in slots)


def assert_on_family(family, source, adapters, *, served=None, **options):
    prompts, tokens = (random_prompts(9, 150, 33), 12) if ON_GPU else (random_prompts(2, 7, 3), 3)
    engine = inprocess.start(served or source, plugin=family, **LORA | SMALL | options)
    plan, names = engine.runner.plan, [*adapters, None]
    runs = run(engine, keys_of(engine, adapters), names, prompts, tokens)
    chosen = [operation.chosen for operation in plan.operations.values()]
    assert {each.plugin for each in chosen} == {family}
    assert bool(engine.runner.replays.graphs) == ON_GPU
    for name, own in zip(names, runs, strict=True):
        alter = with_fp8_inputs if any(each.kernel.rounds_inputs for each in chosen) else None
        oracle.assert_within_rounding(Adapted(source, adapters.get(name)), plan.dtype, [own], alter=alter)


@pytest.mark.matrix
@pytest.mark.parametrize(("family", "dtype"), [("cdna3", "bfloat16"), ("hopper", "bfloat16"), ("rdna2", "float16")])
def test_in_16_bits(family, dtype, tiny, adapters):
    assert_on_family(family, tiny, {name: adapters[name] for name in ("all", "some")}, dtype=dtype)


@pytest.fixture(scope="module", params=["fp8", "int4"])
def quantized(request, tmp_path_factory):
    """A Qwen3 whose linear layers are all quantized, its dequantized twin, and two adapters."""
    folder = tmp_path_factory.mktemp(request.param)
    packed, plain = write_quantized(folder, request.param)
    settings = {"all": ALL, "some": SOME}
    return (
        packed,
        plain,
        {name: write_adapter(folder / name, oracle.load(plain), own) for name, own in settings.items()},
    )


def test_over_a_quantized_base(quantized):
    packed, plain, adapters = quantized
    engine = inprocess.start(packed, **LORA | SMALL | EXACT)
    assert sum(getattr(layer.spec, "weight_format", DENSE) != DENSE for layer in engine.runner.plan.layers) == 8
    judges, names = {name: Adapted(plain, adapters.get(name)).load() for name in (None, *adapters)}, [None, *adapters]
    assert_each_exact(judges, names, run(engine, keys_of(engine, adapters), names, random_prompts(5, 9, 35), 4))


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["cdna3", "rdna3"])
def test_over_a_quantized_base_on_a_familys_kernels(family, quantized):
    packed, plain, adapters = quantized
    assert_on_family(family, plain, adapters, served=packed)


# Asked for a dense MLP of these models, PEFT also adapts their experts.
_TARGETS_EXPERTS = ("qwen3_moe", "deepseek_v3", "deepseek_v3_fp8", "glm4_moe", "glm4_moe_lite")


def for_every_module(source, folder, runner):
    """Two adapters on all the modules that the engine offers, under their names in transformers."""
    modules = [name for layer in runner.plan.layers if isinstance(layer, Lora) for name in layer.modules]
    if source.folder.parent.name in _TARGETS_EXPERTS:
        modules = [name for name in modules if ".mlp." not in name]
    settings = ALL | {"target_modules": rf"(model\.|language_model\.)+({'|'.join(modules)})"}
    adapters = {name: write_adapter(folder / name, source.load(), settings) for name in ("one", "two")}
    return adapters, modules


@pytest.mark.parametrize("name", in_ci(list(MODELS)))
def test_each_model(name, tmp_path):
    source = Tiny(name, tmp_path / name)
    engine = inprocess.start(source.folder, language_model_only=True, **LORA | SMALL | EXACT)
    adapters, modules = for_every_module(source, tmp_path, engine.runner)
    judges = {name: Adapted(source, adapters.get(name)).load() for name in (None, *adapters)}
    assert sum(name.endswith("lora_A") for name, _ in judges["one"].named_modules()) == len(set(modules))
    names = ["one", None, "two"]
    assert_each_exact(judges, names, run(engine, keys_of(engine, adapters), names, random_prompts(5, 9, 35), 4))


@pytest.mark.parametrize("method", in_ci(["mtp", "draft_model"], "mtp"))
def test_a_drafter_on_the_device_takes_no_adapter(method, tiny, adapters, tmp_path):
    source, config = tiny, {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        source = Predicting("qwen3_next", tmp_path)
        adapter = write_adapter(tmp_path / "adapter", source.load(), ALL | {"target_modules": ["q_proj", "out_proj"]})
    else:
        adapter = adapters["all"]
        config["model"] = str(write_checkpoint(tmp_path, "Qwen3", num_hidden_layers=1))
    folder = getattr(source, "folder", source)
    engine = inprocess.start(folder, speculative_config=config, **LORA | SMALL | EXACT)
    layers, without = (
        [layer.modules for layer in each.runner.plan.layers if isinstance(layer, Lora)]
        for each in (engine, inprocess.start(folder, **LORA | SMALL | EXACT))
    )
    assert layers == without
    judges = {"one": Adapted(source, adapter).load(), None: Adapted(source, None).load()}
    runs = run(engine, keys_of(engine, {"one": adapter}), list(judges), random_prompts(5, 9), 8)
    assert_each_exact(judges, list(judges), runs)
    assert engine.scheduler.stats.draft_tokens
