import dataclasses

import msgspec
import pytest
import torch
from torch.nn import functional

from engine.plugin import LinearSpec, LinearWeights, Matrix, Norm
from engine_kernels import TritonPlugin
from support.plugins import DEVICE, HALVES, KERNEL_FAMILIES, family, target_for

FORMS = {
    "qkv": {"norm": Norm(1e-5), "bias": True},
    "gated": {"norm": Norm(1e-5), "bias": True, "gated": True},
    "residual": {"residual": True},
    "residual with bias": {"residual": True, "bias": True},
    "logits": {"norm": Norm(1e-5), "output_dtype": torch.float32},
}


def make(name, inputs, outputs, dtype, **form):
    form = {"input_dtype": dtype, "output_dtype": dtype} | form
    spec = LinearSpec(in_features=inputs, out_features=outputs, dtype=dtype, **form)
    return family(name).engine_quantization(target_for(name), spec)


def check(kernel, tokens, scale=1.0):
    spec = kernel.spec
    torch.manual_seed(tokens)
    weight = (torch.randn(spec.weight_rows, spec.in_features, device=DEVICE) / spec.in_features**0.5).to(spec.dtype)
    bias = torch.randn(spec.weight_rows, device=DEVICE).to(spec.dtype) if spec.bias else None
    norm_weight = torch.rand(spec.in_features, device=DEVICE) + 0.5 if spec.norm else None
    x = (scale * torch.randn(tokens, spec.in_features, device=DEVICE).clamp(-2, 2)).to(spec.input_dtype)
    padded = torch.randn(tokens + 1, spec.out_features, device=DEVICE).to(spec.output_dtype)
    before = padded.clone()

    exact = functional.rms_norm(x.double(), x.shape[1:], norm_weight.double(), 1e-5) if spec.norm else x.double()
    exact = exact @ weight.double().T + (bias.double() if spec.bias else 0)
    if spec.gated:
        exact = functional.silu(exact[:, : spec.out_features]) * exact[:, spec.out_features :]
    if spec.residual:
        exact += before[:tokens]
    kernel(x, kernel.pack(LinearWeights(Matrix(weight), bias, norm_weight)), padded[:tokens])
    allowed = max(1.5 * torch.finfo(spec.dtype).eps, 1e-5) * exact.abs().max()
    assert (padded[:tokens] - exact).abs().max() <= allowed
    assert torch.equal(padded[tokens], before[tokens])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_every_variant(name, form, dtype):
    kernel = make(name, 200, 75, dtype, **FORMS[form])
    for tokens in kernel.variants:
        check(kernel, tokens)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("inputs", [2048, 2040])
@pytest.mark.parametrize("form", ["gated", "residual with bias"])
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_split_k(name, form, inputs, dtype):
    kernel = make(name, inputs, 40, dtype, **FORMS[form])
    assert kernel.workspace_bytes
    for tokens in (1, 3, 5):
        check(kernel, tokens)


@pytest.mark.parametrize("slices", [2, 8])
def test_other_numbers_of_slices(slices):
    plugin = family("cdna3")
    plugin = TritonPlugin(plugin.family, dataclasses.replace(plugin.tiles, slices=slices))
    kernel = plugin.engine_quantization(
        target_for("cdna3"), make("cdna3", 1024, 37, torch.float16, **FORMS["gated"]).spec
    )
    assert 16 // slices + 1 in kernel.variants
    check(kernel, 16 // slices)


@pytest.mark.parametrize("slices", [0, 3, 32, "4"])
def test_slices_that_cannot_work_are_refused(slices):
    with pytest.raises(ValueError, match=r"Tiles\.slices must be"):
        dataclasses.replace(family("cdna3").tiles, slices=slices)


@pytest.mark.parametrize("units", [20, 38, 80, 304])
def test_any_number_of_compute_units(units):
    spec = make("cdna3", 1536, 450, torch.float16).spec
    target = msgspec.structs.replace(target_for("cdna3"), compute_units=units)
    check(family("cdna3").engine_quantization(target, spec), 3)


def test_many_tiles_of_tokens():
    check(make("rdna2", 32, 300, torch.float16), 1200)


@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("name", ["rdna2", "cdna3"])
def test_a_residual_beyond_fp16(name, tokens):
    check(make(name, 64, 48, torch.float16, residual=True, output_dtype=torch.float32), tokens, scale=3e4)
    check(make(name, 64, 48, torch.float16, norm=Norm(1e-5), input_dtype=torch.float32), tokens, scale=1e6)


@pytest.mark.parametrize("tokens", [1, 3])
def test_fp32(tokens):
    check(make("hopper", 200, 75, torch.float32, **FORMS["gated"]), tokens)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_few_long_rows_get_a_program_each(name, dtype):
    kernel = make(name, 7168, 5, dtype, **FORMS["logits"])
    assert kernel._matvec.rows == 1
    check(kernel, 1)
    assert make(name, 7168, 5, dtype, **FORMS["gated"])._matvec.rows == 2
