"""A family's own Triton functions: which kernels get them, and the released fields of `Tiles` that select them."""

import dataclasses
import importlib.util

import pytest
import torch

from engine.model.ops.linear import LinearOp
from engine.plugin import LinearSpec, WeightFormat
from engine_kernels import Functions, TritonPlugin, functions
from support.checking import run
from support.plugins import DEVICE, FAMILIES, ON_GPU, family

RELEASED = [
    ("rdna2", "pair_dot", WeightFormat("int4", 32), "engine_rdna2.triton_gemv:dot2_gemv"),
    ("cdna4", "scaled_dot", WeightFormat("mxfp4", 32), "engine_cdna4.triton_mxfp4:scaled_dot"),
]


def linear(plugin, form, card=None):
    dtypes = dict.fromkeys(("dtype", "input_dtype", "output_dtype"), torch.float16)
    spec = LinearSpec(in_features=256, out_features=40, weight_format=form, **dtypes)
    return plugin.engine_quantization(card or plugin.family.cards[0], spec)


def with_only(name, field):
    """The family as release 0.1 would have written it."""
    return TritonPlugin(
        family(name).family, dataclasses.replace(family(name).tiles, functions=Functions(), **{field: True})
    )


@pytest.mark.parametrize(("name", "field", "form", "function"), RELEASED)
def test_a_released_field_selects_the_familys_function(name, field, form, function):
    assert function in linear(family(name), form).describe()
    assert function in linear(with_only(name, field), form).describe()
    assert function not in linear(with_only(name, field), form, family("cdna2").family.cards[0]).describe()


@pytest.mark.skipif(ON_GPU, reason="the tiles are for an AMD card")
@pytest.mark.parametrize(("name", "field", "form", "function"), RELEASED)
def test_without_that_family_the_shared_function_stands_in(name, field, form, function, monkeypatch, caplog):
    monkeypatch.setattr(functions.log, "handlers", [caplog.handler])
    with monkeypatch.context() as patch:
        patch.setattr("engine_kernels.tiles.if_installed", functions.if_installed.__wrapped__)
        patch.setattr(importlib.util, "find_spec", lambda *_: None)
        kernel = linear(with_only(name, field), form)
    assert f"Tiles.{field} needs engine-{name}" in caplog.text
    assert function not in kernel.describe()
    for tokens in (1, 3):
        LinearOp().compare(kernel, tokens, (), DEVICE)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_function_with_assembly_is_declared_so(name):
    own = family(name).tiles.functions
    for field, function in dataclasses.asdict(own).items():
        if isinstance(function, str):
            source = importlib.util.find_spec(function.partition(":")[0]).loader.get_source(None)
            assert ("inline_asm" in source) == (field in own.assembly), function


@pytest.mark.parametrize("given", [{"int4_dot": "no_colon"}, {"fp8_dot": print}, {"assembly": ("gemv",)}])
def test_a_mistake_is_named(given):
    with pytest.raises(ValueError, match=f"Functions.{next(iter(given))} must"):
        Functions(**given)


KEY = """
import dataclasses, sys
sys.path.insert(0, sys.argv[1])
from engine_kernels.compiler import prepare_constants
import own

Inner, Outer = (dataclasses.make_dataclass(name, ["held"], frozen=True) for name in ("Inner", "Outer"))
print(prepare_constants(own.dot, (), {"PACKING": Outer(Inner(own.dot))}))
"""


def test_tritons_cache_misses_when_a_function_in_a_constant_changes(tmp_path):
    def key(result):
        (tmp_path / "own.py").write_text(f"import triton\n\n@triton.jit\ndef dot():\n    return {result}\n")
        done = run("-B", "-c", KEY, tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert key(1) == key(1) != key(2)
