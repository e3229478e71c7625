"""A plugin's weight format, with only config rules, stored tensors and a dequantizer."""

import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError
from engine.model.reference.weights import randomize
from engine.planner.ranking import rank
from engine.platform.registry import Registry
from engine.plugin import LinearSpec, Matrix, Random, WeightFormat, dequantize
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.matrix import in_ci
from support.plugins import gated_product, install, target_for

GROUP = 16
CONFIG = {"quant_method": "two-bit", "group_size": GROUP, "ignore": ["lm_head", "mlp.gate"]}
TWO_BIT = """
    import torch
    from engine.plugin import *

    api_version = 1

    class TwoBit(WeightKind):
        name = "int2"
        columns_per_value = 4
        scales_dtype = torch.float8_e4m3fn
        extras = {"global_scale": 1, "levels": 4}

        def dequantize(self, matrix, form):
            codes = torch.stack([matrix.values >> shift & 3 for shift in (0, 2, 4, 6)], dim=-1).flatten(1)
            levels = matrix.extras["levels"].gather(1, codes.long())
            return levels * matrix.expand(matrix.scales, form) * matrix.extras["global_scale"]

    def rules(config):
        encoding = RowMajor(WeightFormat("int2", config["group_size"]), values="codes")
        return [*ignore_rules(config, "ignore"), (every_module, encoding)]

    @hookimpl
    def engine_weight_formats():
        return [QuantizationMethod("two-bit", rules, kinds=[TwoBit()], examples=[WeightFormat("int2", 16)])]
"""


@pytest.fixture
def add_plugin(tmp_path, monkeypatch):
    def add(source=TWO_BIT, name="twobit"):
        monkeypatch.setenv("PYTHONPATH", install(tmp_path, name, source)["PYTHONPATH"])
        monkeypatch.syspath_prepend(tmp_path)

    return add


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A checkpoint with a dense MLP and experts in that format, and transformers on the same weights."""
    folder = tmp_path_factory.mktemp("two-bit")
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [0]}
    write_checkpoint(folder, "Qwen3Moe", **sizes)
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if not name.endswith("_proj.weight"):
            packed[name] = weight
            continue
        rows, columns = weight.shape
        codes = torch.randint(4, (rows, columns))
        scales = (0.5 + torch.rand(rows, columns // GROUP)).to(torch.float8_e4m3fn)
        levels = torch.tensor([-1.5, -0.5, 0.5, 1.5]) + 0.1 * torch.randn(4)
        global_scale = (0.5 + torch.rand(())) * columns**-0.5
        plain[name] = levels[codes] * scales.float().repeat_interleave(GROUP, 1) * global_scale
        module = name.removesuffix("weight")
        packed[module + "codes"] = (codes.unflatten(1, (-1, 4)) << torch.tensor([0, 2, 4, 6])).sum(-1).byte()
        packed |= {module + "weight_scale": scales, module + "levels": levels, module + "global_scale": global_scale}
    save_file(plain, folder / "model.safetensors")
    model = oracle.load(folder)
    save_file(packed, folder / "packed")
    (folder / "packed").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=CONFIG)
    return folder, model


# Two ranks cut the experts' 48 columns through a group of 16.
@pytest.mark.parametrize("ranks", in_ci([1, 2], 2))
def test_it_runs_dense_and_expert_weights(add_plugin, quantized, ranks):
    add_plugin()
    folder, model = quantized
    with LLM(folder, device="cpu", tensor_parallel_size=ranks, max_num_batched_tokens=32) as llm:
        oracle.assert_exact(model, oracle.greedy(llm, random_prompts(3, 40), 4))


def test_it_has_dummy_weights_of_the_usual_size(add_plugin, quantized):
    add_plugin()
    _, ((_, _, steps),) = inprocess.greedy(quantized[0], random_prompts(5), 2, device="cpu", load_format="dummy")
    assert all(-10 < value < 0 for step in steps for value in step.values())
    form, cpu = WeightFormat("int2", GROUP), torch.device("cpu")
    matrix = randomize(Matrix.empty(form, (64, 64), torch.float32, cpu), form, 0.02, Random(cpu).generator)
    assert dequantize(matrix, form, torch.float32).square().mean().sqrt() == pytest.approx(0.02, rel=0.1)


def test_kernels_that_do_not_ask_for_it_are_refused(add_plugin):
    add_plugin()
    add_plugin(gated_product("pass"), "older")
    registry, dtypes = Registry.load(), dict.fromkeys(["dtype", "input_dtype", "output_dtype"], torch.bfloat16)
    spec = LinearSpec(in_features=64, out_features=64, gated=True, weight_format=WeightFormat("int2", GROUP), **dtypes)
    operation = rank(spec, target_for("cdna3"), [registry.plugins["older"], registry.plugins["cdna3"]], registry)
    assert [candidate.label for candidate in operation.candidates] == ["reference/linear"]
    assert {refusal.name for refusal in operation.refusals} == {"older/product", "cdna3/linear"}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("kinds=[TwoBit()]", "kinds=[]", "Plugin twobit returned wrong .* kind 'int3'"),
        ("(every_module, encoding)", "encoding", "Plugin twobit returned wrong quantization rules"),
        ('config["group_size"]', 'config["group"]', "plugin twobit misreads it"),
        ("return levels *", "return levels[:1]  #", "Plugin twobit cannot dequantize"),
    ],
)
def test_a_mistake_names_the_plugin(add_plugin, quantized, right, wrong, message):
    source = textwrap.dedent(TWO_BIT).replace(right, wrong)
    add_plugin(source.replace("int2", "int3") if "kinds" in right else source)
    with pytest.raises(EngineError, match=message):
        inprocess.greedy(quantized[0], random_prompts(3), 1, device="cpu")
