"""The Triton kernels against the reference, in the cases that the kit's do not reach."""

import pytest
import torch

from engine import testing
from engine.model.ops.lora import LoraOp
from engine.platform.machine import detect
from engine.plugin import Activation, LoraSpec, LoraWeights, Norm
from support.matrix import in_ci
from support.plugins import DEVICE, family


def kernel_for(spec):
    plugin = family("cdna3")
    card = plugin.family.cards[0]
    if DEVICE.type == "cuda":
        card = detect().gpus[0]
    return plugin.engine_kernel(card, spec)


def make_spec(dtype, **fields):
    usual = {"in_features": 40, "runs": ((24, 0),), "rank": 16, "slots": 3, "input_dtype": dtype, "output_dtype": dtype}
    return LoraSpec(dtype=dtype, **usual | fields)


_SPECS = {
    "split-K with a ragged end": make_spec(
        torch.float16, in_features=1100, slots=1, norm=Norm(1e-6), input_dtype=torch.float32
    ),
    "one module for gate and up": make_spec(
        torch.float32, runs=((24, 0), (24, 0)), gated=True, activation=Activation("gelu_tanh"), norm=Norm(1e-2)
    ),
    "A in the GEMM": make_spec(torch.bfloat16, runs=((20, 0), (20, 1)), gated=True, rank=80, shrunk=True),
    "wide ranks": make_spec(torch.bfloat16, runs=((130, 0), (7, 1), (16, 2)), rank=32),
    "more ranks than a dot takes": make_spec(torch.float32, runs=((20, 0), (20, 1)), gated=True, rank=80, slots=2),
    "more slots than a dot takes": make_spec(torch.float16, rank=48, slots=5, residual=True),
}


@pytest.mark.parametrize("name", in_ci(list(_SPECS), "split-K with a ragged end", "one module for gate and up"))
def test_one_program_for_all_of_a_tiles_slots(name, monkeypatch):
    """As in a large batch, whose grid has no room for more."""
    kernel = kernel_for(_SPECS[name])
    monkeypatch.setattr(kernel, "_compute_units", 1)
    monkeypatch.setattr("engine_kernels.lora.kernel._PROGRAMS_PER_UNIT", 1)
    monkeypatch.setattr("engine_kernels.lora.kernel._LAUNCHED_PER_UNIT", 1)
    testing.compare(kernel, DEVICE)


def call(spec, x, base, slots, lora_a, lora_b, out):
    kernel = kernel_for(spec)
    x, base, lora_a, lora_b = (each.to(DEVICE, spec.dtype) for each in (x, base, lora_a, lora_b))
    out = base if out is None else out.to(DEVICE, spec.dtype)
    kernel(
        x, base, torch.tensor(slots, dtype=torch.int32, device=DEVICE), kernel.pack(LoraWeights(lora_a, lora_b)), out
    )
    return out.float().cpu()


def test_a_token_is_untouched_by_other_tokens_and_slots():
    x, base = torch.randn(4, 40), torch.randn(4, 24)
    lora_a, lora_b = torch.randn(3, 16, 40), torch.randn(3, 24, 16)
    expected = base[0] + x[0] @ lora_a[1].T @ lora_b[1].T
    x[1:] = lora_a[2] = lora_b[2] = torch.nan
    got = call(make_spec(torch.float32), x, base.clone(), [2, 2, 0, 1], lora_a, lora_b, None)
    torch.testing.assert_close(got[0], expected, rtol=1e-4, atol=1e-3)
    assert torch.equal(got[2], base[2])


def test_sums_beyond_fp16():
    x, lora_a, lora_b = torch.full((1, 40), 2.0**14), torch.ones(3, 16, 40), torch.full((3, 24, 16), 2.0**-14)
    got = call(make_spec(torch.float16), x, torch.zeros(1, 24), [1], lora_a, lora_b, None)
    assert got.unique().tolist() == [40 * 16]


def test_a_small_update_survives_a_large_residual():
    """Each is under half of bf16's spacing at 256, and their sum is over it."""
    x, lora_a, lora_b = torch.ones(1, 40), torch.full((3, 16, 40), 1 / 64), torch.full((3, 24, 16), 1 / 16)
    spec = make_spec(torch.bfloat16, residual=True)
    got = call(spec, x, torch.full((1, 24), 0.625), [3], lora_a, lora_b, torch.full((1, 24), 256))
    assert got.unique().tolist() == [258]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 128, 700, 4096])
def test_qwen3_8b_with_eight_adapters(tokens):
    sizes = {"rank": 16, "slots": 8, "in_features": 4096}
    for fields in (
        {"runs": ((4096, 0), (1024, 1), (1024, 2)), "norm": Norm(1e-6)},
        {"runs": ((12288, 0), (12288, 1)), "norm": Norm(1e-6), "gated": True},
        {"runs": ((4096, 0),), "in_features": 12288, "residual": True},
        {"runs": ((4096, 0), (1024, 1), (1024, 2)), "shrunk": True},
        {"runs": ((12288, 0), (12288, 1)), "gated": True, "shrunk": True},
    ):
        LoraOp().compare(kernel_for(make_spec(torch.bfloat16, **sizes | fields)), tokens, (), DEVICE)
