"""The reference is the oracle here; the model tests hold it to transformers."""

import msgspec
import pytest
import torch

from engine.model.ops.common import random_matrix
from engine.model.ops.moe import MoeOp
from engine.plugin import MoeSpec, MoeWeights, Norm, Random, Routing
from support.matrix import in_ci
from support.plugins import DEVICE, FORMATS, HALVES, KERNEL_FAMILIES, SLOW_ON_CPU, family, target_for

GROUPED = Routing(top_k=3, scoring="sigmoid", bias=True, groups=3, top_groups=2, scale=2.5)


def compare(kernel, tokens):
    MoeOp().compare(kernel, tokens, (), DEVICE)


def make(name, dtype=torch.float16, *, hidden=64, inner=24, experts=9, routing=GROUPED, **features):
    residual = torch.float32 if dtype == torch.float16 else dtype
    spec = MoeSpec(
        hidden_size=hidden,
        expert_size=inner,
        experts=experts,
        routing=routing,
        norm=Norm(1e-6),
        dtype=dtype,
        residual_dtype=residual,
        **features,
    )
    return family(name).engine_moe(target_for(name), spec)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_every_variant(name, dtype):
    kernel = make(name, dtype, experts=3, routing=Routing(top_k=2), shared=True, shared_gate=True)
    for tokens in kernel.variants:
        compare(kernel, tokens)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (1, Routing(top_k=1)),
        (9, GROUPED),
        (70, Routing(top_k=10, renormalize=False)),
        (6, Routing(top_k=6, scoring="sigmoid")),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_routings(experts, routing, shared):
    for tokens in (1, 5):
        compare(make("cdna3", experts=experts, routing=routing, shared=shared), tokens)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["cdna3", pytest.param("hopper", marks=SLOW_ON_CPU)])
def test_quantized_experts(name, form, dtype):
    formats = {"gate_up_format": FORMATS[form], "down_format": FORMATS[form]}
    kernel = make(name, dtype, hidden=128, inner=128, experts=3, routing=Routing(top_k=2), **formats)
    for tokens in (1, 4):
        compare(kernel, tokens)


@pytest.mark.parametrize("form", in_ci([None, "block fp8", "int4"], "int4"))
@pytest.mark.parametrize("name", in_ci(["cdna3", "hopper"], "cdna3"))
def test_queues_that_end_on_either_side_of_half_a_tile(name, form):
    formats = dict.fromkeys(("gate_up_format", "down_format"), FORMATS[form]) if form else {}
    kernel = make(name, hidden=128, inner=128, experts=1, routing=Routing(top_k=1), **formats)
    for tokens in (129, 192, 193):
        compare(kernel, tokens)


@pytest.mark.parametrize("form", [None, "block fp8", "int4"])
@pytest.mark.parametrize("name", in_ci(["cdna3", "hopper"], "cdna3"))
def test_narrow_experts_loop_over_the_rows_of_their_down_projection(name, form):
    formats = dict.fromkeys(("gate_up_format", "down_format"), FORMATS[form]) if form else {}
    kernel = make(name, hidden=384, inner=256, experts=2, routing=Routing(top_k=1), **formats)
    small_gpu = msgspec.structs.replace(target_for(name), compute_units=1)  # so that a program takes several blocks
    compare(family(name).engine_moe(small_gpu, kernel.spec), 5)


@pytest.mark.parametrize("form", [None, "block fp8", "int4"])
def test_a_few_tokens_cut_rows_into_slices(form):
    formats = {"gate_up_format": FORMATS[form]} if form else {}
    kernel = make("cdna3", hidden=1024, inner=64, experts=2, routing=Routing(top_k=1), shared=True, **formats)
    assert 5 in kernel.variants
    compare(kernel, 4)


@pytest.mark.parametrize(("hashed", "features"), [(False, {}), (True, {"shared": True}), (True, {"held": (1, 2)})])
def test_softplus_scores_and_hash_routing(hashed, features):
    routing = Routing(top_k=3, scoring="sqrtsoftplus", bias=not hashed, hashed=hashed, scale=1.5)
    for tokens in (1, 5):  # with so few experts, the table names some twice
        compare(make("cdna3", experts=4, routing=routing, **features), tokens)


@pytest.mark.parametrize("form", [None, "block fp8"])
def test_an_input_that_needs_no_norm(form):
    formats = {"gate_up_format": FORMATS[form]} if form else {}
    kernel = make("cdna3", hidden=128, inner=128, experts=3, routing=Routing(top_k=2), skip_norm=True, **formats)
    for tokens in (1, 4):
        compare(kernel, tokens)


def test_a_router_with_split_k():
    kernel = make("cdna3", hidden=1024, inner=16, experts=3, routing=Routing(top_k=2), shared=True, shared_gate=True)
    assert "split_k=2" in kernel.describe()
    compare(kernel, 5)


def test_one_token_of_long_quantized_rows():
    formats = {"gate_up_format": FORMATS["int4"], "down_format": FORMATS["int4"]}
    compare(make("hopper", hidden=1024, inner=32, experts=2, routing=Routing(top_k=1), **formats), 1)


@pytest.mark.parametrize("held", [(0, 2), (4, 5)])
def test_a_rank_with_some_of_the_experts(held):
    for tokens in (1, 6):
        compare(make("cdna2", held=held), tokens)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_of_nan_harms_no_other():
    kernel, random = make("cdna2"), Random(DEVICE)
    matrices = [
        random_matrix(random, kernel.spec.down_format, 9, *shape, dtype=torch.float16) for shape in ((48, 64), (64, 24))
    ]
    packed = kernel.pack(MoeWeights(random.norm_weight(64), random(9, 64, dtype=torch.float16), *matrices, random(9)))
    clean = random(4, 64)
    spoiled = clean.clone()
    spoiled[0] = torch.nan
    for x in (clean, spoiled):
        kernel(x, packed, x)
    assert torch.equal(clean[1:], spoiled[1:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("positions", [[-1], [0], [3, -1, 0, -1, -1]])
def test_padding_tokens_keep_their_rows(positions):
    kernel, random = make("cdna2", shared=True), Random(DEVICE)
    matrices = [
        random_matrix(random, kernel.spec.down_format, 10, *shape, dtype=torch.float16)
        for shape in ((48, 64), (64, 24))
    ]
    packed = kernel.pack(MoeWeights(random.norm_weight(64), random(9, 64, dtype=torch.float16), *matrices, random(9)))
    positions = torch.tensor(positions, dtype=torch.int32, device=DEVICE)
    x, before = random(len(positions), 64), random(len(positions), 64)
    whole, padded = before.clone(), before.clone()
    kernel(x, packed, whole)
    x[positions < 0] = torch.nan
    kernel(x, packed, padded, positions=positions)
    assert not torch.equal(whole, before)
    assert torch.equal(padded, torch.where(positions[:, None] < 0, before, whole))
