"""Quantized checkpoints, as their own libraries write them."""

import copy
import importlib.util
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM
from engine.model.checkpoint.readers import FileReader, check_tensors
from engine.model.checkpoint.stored import Stored
from engine.model.quantization.settings import UNUSED, Quantization
from engine.model.quantization.source import MatrixSource
from engine.model.reference.weights import dequantize
from engine.platform.registry import Registry
from engine.spec.weights import DENSE
from engine.utils.errors import EngineError
from support import inprocess, oracle, packers
from support.checkpoints import edit_json, random_prompts
from support.matrix import in_ci

ATTENTION, MLP, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.1.mlp.experts"
METHODS = Registry.load().weight_formats()


class Checkpoint:
    def __init__(self, folder):
        self.packed, self.plain = folder / "packed", folder / "plain"
        self.config = json.loads((self.packed / "config.json").read_text())["quantization_config"]
        self.weights = load_file(self.plain / "model.safetensors")
        self.reader = FileReader([self.packed / "model.safetensors"], torch.device("cpu"), 0)

    def part(self, module, rows=None, columns=None):
        return Stored(f"{module}.weight", tuple(self.weights[f"{module}.weight"].shape), rows, columns)

    def source(self, *parts, experts=0):
        return MatrixSource(
            Quantization(self.config, self.reader.names, METHODS), parts, torch.float32, experts=experts
        )

    def assert_reads(self, *parts, experts=0):
        source = self.source(*parts, experts=experts)
        matrix = source.read(self.reader)
        each = [matrix.map(lambda tensor, e=e: tensor[e]) for e in range(experts)] or [matrix]
        expected = [self.weights[part.name][list(part.ranges[0])][:, list(part.ranges[1])] for part in parts]
        found = [dequantize(one, source.form, torch.float32) for one in each]
        torch.testing.assert_close(torch.cat(found), torch.cat(expected).float(), rtol=0, atol=0)

    def changed(self, folder, tensors, **settings):
        shutil.copytree(self.packed.parent, folder)
        save_file(load_file(self.packed / "model.safetensors") | tensors, folder / "packed/model.safetensors")
        edit_json(folder / "packed/config.json", quantization_config=self.config | settings)
        return Checkpoint(folder)


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    # Only a machine with none of them skips, so that a broken installation fails.
    if not any(map(importlib.util.find_spec, packers.LIBRARIES)) and not os.environ.get("CI"):
        pytest.skip("needs `pip install --no-deps -r tests/packers.txt`")
    folder = tmp_path_factory.mktemp("formats")
    packers.pack_all(folder)
    yield lambda variant: Checkpoint(folder / variant)
    shutil.rmtree(folder)


@pytest.fixture(params=packers.VARIANTS)
def checkpoint(load, request):
    return load(request.param)


def test_every_weight_and_nothing_else(checkpoint):
    parts = [Stored(name, tuple(weight.shape)) for name, weight in checkpoint.weights.items()]
    matrices = [part for part in parts if len(part.shape) == 2]
    wanted = [each for part in matrices for each in checkpoint.source(part).stored]
    check_tensors(checkpoint.reader.headers, [*wanted, *(part for part in parts if part not in matrices)], UNUSED)
    for part in matrices:
        checkpoint.assert_reads(part)
    assert checkpoint.source(checkpoint.part(f"{MLP}.up_proj")).form != DENSE


def test_the_config_alone_gives_each_module_its_encoding(checkpoint):
    """Plans are made before the weights are downloaded."""
    blind, informed = (Quantization(checkpoint.config, held, METHODS) for held in ((), checkpoint.reader.names))
    for part in (checkpoint.part(name.removesuffix(".weight")) for name in checkpoint.weights if "_proj" in name):
        assert blind.encoding(part) == informed.encoding(part), part.name


def test_slices_through_words_groups_and_blocks(checkpoint):
    for rows in (range(128, 256), range(96, 192), range(3, 133), range(251, 256)):
        checkpoint.assert_reads(checkpoint.part(f"{MLP}.down_proj", rows))
    for columns in (range(128, 384), range(192), range(192, 384), range(48, 144), range(6, 138), range(378, 384)):
        checkpoint.assert_reads(checkpoint.part(f"{MLP}.down_proj", None, columns))
    checkpoint.assert_reads(checkpoint.part(f"{MLP}.down_proj", range(61, 190), range(90, 262)))


def test_joined_parts(checkpoint):
    checkpoint.assert_reads(*(checkpoint.part(f"{ATTENTION}.{name}_proj") for name in "qkv"))
    spans = {"q": range(64, 128), "k": range(32, 64), "v": range(32, 64)}
    checkpoint.assert_reads(*(checkpoint.part(f"{ATTENTION}.{name}_proj", rows) for name, rows in spans.items()))
    for rows in (None, range(128, 256), range(100, 300)):
        checkpoint.assert_reads(*(checkpoint.part(f"{MLP}.{name}_proj", rows) for name in ("gate", "up")))


@pytest.mark.parametrize("own", [None, range(64, 128), range(20, 86)], ids=["whole", "half", "uneven"])
def test_experts(checkpoint, own):
    gate_up = [checkpoint.part(f"{EXPERTS}.{e}.{name}_proj", own) for e in range(3) for name in ("gate", "up")]
    checkpoint.assert_reads(*gate_up, experts=3)
    checkpoint.assert_reads(*(checkpoint.part(f"{EXPERTS}.{e}.down_proj", None, own) for e in range(3)), experts=3)


def test_only_gptq_reads_experts_one_by_one(checkpoint):
    quantization = Quantization(checkpoint.config, checkpoint.reader.names)
    parts = [checkpoint.part(f"{EXPERTS}.{e}.down_proj", None, range(64, 128)) for e in range(3)]
    MatrixSource(quantization, parts, torch.float32, experts=3).read(checkpoint.reader)
    assert {encoding.__name__ for encoding in quantization.unbatched} <= {"Gptq"}


@pytest.mark.parametrize("variant", ["awq", "gptq-desc_act", "quark-mxfp4", "ct-mixed"])
def test_matches_transformers(load, variant):
    checkpoint = load(variant)
    with LLM(checkpoint.packed, device="cpu", skip_tokenizer_init=True) as llm:
        oracle.assert_exact(oracle.load(checkpoint.plain), oracle.greedy(llm, random_prompts(1, 40), tokens=6))


def test_modelopt_from_its_own_file_alone(load, tmp_path):
    checkpoint = load("modelopt-nvfp4").changed(tmp_path / "old", {})
    edit_json(checkpoint.packed / "config.json", quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": ["lm_head"]}
    own = {"producer": {"name": "modelopt"}, "quantization": settings}
    (checkpoint.packed / "hf_quant_config.json").write_text(json.dumps(own))
    with LLM(checkpoint.packed, device="cpu", skip_tokenizer_init=True, quantization="modelopt_fp4") as llm:
        oracle.assert_exact(oracle.load(checkpoint.plain), oracle.greedy(llm, random_prompts(1, 40), tokens=6))


@pytest.mark.parametrize("ranks", in_ci([1, 2], 2))
def test_fp8_while_loading_is_what_a_quantizer_would_have_stored(load, ranks):
    """On two ranks the MLP's 384 columns are cut through a block."""
    checkpoint = load("ct-fp8-block")
    options = {"device": "cpu", "skip_tokenizer_init": True, "quantization": "fp8", "tensor_parallel_size": ranks}
    with LLM(checkpoint.plain.parents[1] / "base", **options) as llm:
        oracle.assert_exact(oracle.load(checkpoint.plain), oracle.greedy(llm, random_prompts(1, 40), tokens=6))


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale"])
def test_calibrated_cache_scales(load, tmp_path, spelling):
    """Values far beyond FP8's range survive the cache only with their scale."""
    base, extra, prompts = load("ct-fp8-channel"), {}, random_prompts(30)
    stored = load_file(base.packed / "model.safetensors")
    for name in (f"model.layers.{layer}.self_attn" for layer in range(2)):
        # Powers of two that cancel, so the model stays what it was.
        factors = {"v_proj.weight_scale": 2**14, "o_proj.weight_scale": 2**-14}
        factors |= {"k_norm.weight": 2**-14, "q_norm.weight": 2**14}
        extra |= {f"{name}.{key}": stored[f"{name}.{key}"] * factor for key, factor in factors.items()}
    scales = {
        f"model.layers.{layer}.self_attn.{spelling.format(part)}": torch.tensor(scale).reshape([1] * layer)
        for layer in range(2)
        for part, scale in (("k", 0.03 * 2**-14), ("v", 0.03 * 2**14), ("q", 1.0))
        if part != "q" or spelling != "{0}_proj.{0}_scale"
    }
    scales[f"{ATTENTION}.k_zero_point"] = torch.zeros(1)
    scales[f"{ATTENTION}.prob_output_scale"] = torch.ones(1)
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    calibrated = base.changed(tmp_path / "with", extra | scales, kv_cache_scheme=scheme)
    model = oracle.load(base.plain)

    def run(checkpoint, **options):
        return inprocess.greedy(checkpoint.packed, prompts, 4, device="cpu", kv_cache_memory_bytes=2**21, **options)[1]

    oracle.assert_exact(model, run(calibrated))
    assert 1e-3 < oracle.errors(model, run(calibrated, kv_cache_dtype="fp8")).median() < 0.1
    assert oracle.errors(model, run(base.changed(tmp_path / "without", extra), kv_cache_dtype="fp8")).median() > 0.3


def test_gptq_biases_must_be_zero_where_the_model_has_none(load, tmp_path):
    biases = {f"{MLP}.up_proj.bias": torch.zeros(384), f"{MLP}.gate_proj.bias": torch.ones(384)}
    checkpoint = load("gptq").changed(tmp_path / "biased", biases)
    checkpoint.assert_reads(checkpoint.part(f"{MLP}.up_proj"))
    with pytest.raises(EngineError, match="bias is not zero"):
        checkpoint.assert_reads(checkpoint.part(f"{MLP}.gate_proj"))


def test_column_orders_that_cannot_be_right(load, tmp_path):
    base = load("gptq-desc_act")
    up, down = base.part(f"{MLP}.up_proj"), base.part(f"{MLP}.down_proj")
    with pytest.raises(EngineError, match="Set desc_act"):
        base.changed(tmp_path / "denied", {}, desc_act=False).assert_reads(up)
    with pytest.raises(EngineError, match="orders its columns unlike"):
        base.assert_reads(up, base.part(f"{ATTENTION}.q_proj"))
    unset = {f"{MLP}.down_proj.g_idx": torch.full((384,), -1, dtype=torch.int32)}
    with pytest.raises(EngineError, match="names a group that it lacks"):
        base.changed(tmp_path / "unset", unset).assert_reads(down)


def test_parts_that_cannot_be_one_matrix(load):
    mixed = load("quark-mixed")
    with pytest.raises(EngineError, match="not quantized alike"):
        mixed.source(mixed.part(f"{ATTENTION}.q_proj"), mixed.part(f"{MLP}.up_proj"))
    with pytest.raises(EngineError, match="in runs of 2"):
        mixed.source(mixed.part(f"{MLP}.down_proj", None, range(3, 35)))


def edited(config, path, value):
    config = inner = copy.deepcopy(config)
    *parents, last = path.split("/")
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return config


def transforms(*places):
    steps = [{"targets": ["Linear"], "location": place} for place in places]
    return {"config_groups": {"R": {"type": "hadamard", "apply": steps}}}


GROUP, QUARK = "config_groups/group_0", "global_quant_config"


@pytest.mark.parametrize(
    ("variant", "path", "value", "cause"),
    [
        ("awq", "quant_method", "bitsandbytes", "quant_method"),
        ("awq", "bits", 8, "bits=8"),
        ("awq", "version", "gemv", "version"),
        ("awq", "format", "llm-awq", "format"),
        ("awq", "zero_point", False, "zero_point"),
        ("awq", "pack_method", "order", "pack_method"),
        ("awq", "rotation", "random", "rotates"),
        ("gptq", "bits", 3, "bits=3"),
        ("gptq", "checkpoint_format", "marlin", "marlin"),
        ("gptq", "is_marlin_format", True, "marlin"),
        ("gptq", "pack_dtype", "int16", "pack_dtype"),
        ("gptq", "rotation", "hadamard", "rotates"),
        ("gptq", "dynamic", {"+:.*down_proj": {"bits": 2}}, "bits=2"),
        ("ct-int4", f"{GROUP}/weights/num_bits", 2, "int2"),
        ("ct-int4", f"{GROUP}/weights/strategy", "tensor", "strategy"),
        ("ct-int4", f"{GROUP}/format", "marlin-24", "marlin-24"),
        ("ct-int4", "transform_config", transforms("weight_input", "input"), "rotates"),
        ("ct-int4", "transform_config", transforms("q_attn", "k_cache"), "rotates"),
        ("ct-int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        ("ct-int4", "quantization_status", "calibration", "calibration"),
        ("ct-int4", "kv_cache_scheme", {"type": "float", "num_bits": 8, "strategy": "attn_head"}, "attn_head"),
        ("ct-fp8-channel", f"{GROUP}/weights/symmetric", False, "symmetric"),
        ("ct-fp8-channel", f"{GROUP}/format", "mxfp8-quantized", "group_size"),
        ("ct-mxfp4", f"{GROUP}/format", "nvfp4-pack-quantized", "group_size"),
        ("ct-w8a8", f"{GROUP}/weights/symmetric", False, "symmetric"),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ", "NVFP4_AWQ"),
        ("modelopt-mixed", "quantized_layers", {"lm_head": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ("auto-round", "bits", 2, "bits=2"),
        ("auto-round", "data_type", "mx_fp", "mx_fp"),
        ("auto-round", "packing_format", "auto_round:mlx", "mlx"),
        ("auto-round", "rotation_config", {"hadamard_type": "hadamard"}, "rotates"),
        ("mxfp8", "weight_block_size", [32, 32], "weight_block_size"),
        ("quark-mxfp4", f"{QUARK}/weight/dtype", "fp6_e2m3", "fp6"),
        ("quark-mxfp4", f"{QUARK}/weight/group_size", 16, "group_size"),
        ("quark-mxfp4", f"{QUARK}/weight/scale_format", "float32", "scale_format"),
        ("quark-mxfp4", f"{QUARK}/weight/ch_axis", 0, "ch_axis"),
        ("quark-mxfp4", f"{QUARK}/weight", [{"dtype": "fp8_e4m3"}, {"dtype": "int4"}], "then int4"),
        ("quark-mxfp4", f"{QUARK}/bias", {"dtype": "int8"}, "bias"),
        ("quark-mxfp4", "export/weight_format", "fake_quantized", "fake_quantized"),
        ("quark-mxfp4", "algo_config", [{"name": "rotation", "online_r1_rotation": True}], "rotates"),
        ("quark-mxfp4", "algo_config", [{"name": "rotation", "r3": True}], "rotates"),
        ("quark-mxfp4", "algo_config", {"name": "quarot", "r4": True}, "rotates"),
        ("quark-fp8-channel", f"{QUARK}/weight/ch_axis", 1, "ch_axis"),
        ("quark-fp8-channel", f"{QUARK}/weight/qscheme", "per_group", "per_group"),
    ],
)
def test_refusals_give_cause_and_fix(load, variant, path, value, cause):
    with pytest.raises(EngineError, match=rf"{cause}.*not supported.*Use a"):
        Quantization(edited(load(variant).config, path, value))


def test_fp8_scales_that_divide_are_refused():
    with pytest.raises(EngineError, match="weight_scale_semantics"):
        Quantization({"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"})


@pytest.mark.parametrize(
    ("variant", "path", "value"),
    [
        ("awq", "group_size", "128"),
        ("awq", "group_size", 0),
        ("awq", "modules_to_not_convert", "lm_head"),
        ("gptq", "format", "gptq_v2"),
        ("gptq", "dynamic", {"-:(": {}}),
        ("ct-int4", "ignore", ["re:["]),
        ("ct-int4", "ignore", [3]),
        ("ct-int4", "config_groups", ["Linear"]),
        ("ct-int4", f"{GROUP}/weights", {"num_bits": 4}),
        ("ct-fp8-block", f"{GROUP}/weights/block_structure", [128]),
        ("ct-fp8-block", f"{GROUP}/weights/block_structure", [128, 0.5]),
        ("quark-mxfp4", QUARK, None),
        ("quark-fp8-block", f"{QUARK}/weight/block_size", None),
    ],
)
def test_malformed_configs(load, variant, path, value):
    with pytest.raises(EngineError, match="malformed"):
        Quantization(edited(load(variant).config, path, value))


@pytest.mark.parametrize(
    ("variant", "path", "value"),
    [
        ("ct-int4", "transform_config", transforms("weight_input", "weight_output")),
        ("quark-mxfp4", "algo_config", [{"name": "rotation", "r1": True, "r2": True, "r3": False, "r4": False}]),
        ("ct-int4", "ignore", ["mlp"]),
        ("gptq-v2", "checkpoint_format", None),
        # Unlike an exception, a rule does not reach the children of what it names.
        ("quark-mxfp4", "layer_quant_config", {MLP: {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}}),
    ],
)
def test_settings_that_leave_the_weights_as_they_are(load, variant, path, value):
    checkpoint = load(variant)
    checkpoint.config = edited(checkpoint.config, path, value)
    checkpoint.assert_reads(checkpoint.part(f"{MLP}.up_proj"))
