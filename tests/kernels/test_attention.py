"""The reference is the oracle here; the model tests hold it to transformers."""

import dataclasses

import pytest
import torch

from engine.model.ops.attention import PagedAttentionOp
from engine.model.ops.batches import make_batch
from engine.plugin import CacheSpec, Norm, PagedAttentionSpec, PagedAttentionWeights, Random, Span
from engine_kernels.attention import split_kv
from support.matrix import in_ci
from support.offsets import far_page_equals_first
from support.plugins import DEVICE, FAMILIES, HALVES, KERNEL_FAMILIES, family, target_for

compare = PagedAttentionOp().compare_rows
MIXED = [(0, 1), (14, 1), (15, 1), (16, 1), (0, 17), (45, 2), (70, 21)]


def make(
    name,
    dtype=torch.float16,
    *,
    heads=4,
    kv_heads=2,
    size=32,
    rotary=None,
    page=16,
    norm=True,
    fp8=None,
    gate=False,
    drafts=0,
    window=None,
    sharpness=1,
    **features,
):
    cache = CacheSpec(vectors=2 * kv_heads, size=size, page_size=page, dtype=fp8 or dtype)
    spec = PagedAttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        rotary_size=size if rotary is None else rotary,
        scale=sharpness * size**-0.5,
        dtype=dtype,
        cache=cache,
        head_norm=Norm(1e-6) if norm else None,
        output_gate=gate,
        drafts=drafts,
        window=window,
        **features,
    )
    plugin, target = family(name), target_for(name)
    return plugin.engine_attention(target, spec, plugin.engine_kv_layout(target, cache))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_mixed_batch(name, dtype):
    compare(make(name, dtype, size=128), [*MIXED, (130, 70)], DEVICE)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_one_long_row_among_short_ones_and_padding(name, dtype):
    compare(make(name, dtype, heads=2, kv_heads=1), [(3, 1), (700, 1), (128, 1)], DEVICE, padding=2)


@pytest.mark.parametrize("window", [None, 40])
def test_tokens_that_are_not_read_are_cached_and_finite_but_not_computed(window):
    kernel = make("hopper", window=window)
    batch = make_batch([Span(0, 9, 1), Span(1, 20, 150), Span(2, 0, 70)], 16, DEVICE)
    call = PagedAttentionOp().bind(kernel, 221, 170, Random(DEVICE))
    cache = kernel.layout.allocate(batch.block_table.numel(), DEVICE).normal_()
    other = cache.clone()
    read = batch.positions.new_tensor([0, 150])
    whole, hinted = call(cache, batch), call(other, dataclasses.replace(batch, read_tokens=read))
    assert torch.equal(hinted[read], whole[read])
    assert torch.equal(other, cache)
    assert hinted.isfinite().all()
    assert not torch.equal(hinted[1], whole[1])
    assert not torch.equal(hinted[-1], whole[-1])


def test_rows_of_many_few_and_two_splits_are_merged_by_fewer_programs_than_tiles(monkeypatch):
    monkeypatch.setattr(split_kv, "_MERGE_PROGRAMS", 1)
    kernel = make("cdna3", heads=15, kv_heads=1, size=80)
    compare(kernel, [(560, 1), (3, 1), (170, 1), (60, 1)], DEVICE)


@pytest.mark.parametrize(
    ("name", "window", "page"), [("cdna3", 1, 16), ("cdna2", 7, 1), ("rdna2", 70, 24), ("hopper", 300, 16)]
)
def test_sliding_window(name, window, page):
    """Blocks behind the window hold NaN. It is shorter than a tile, or long enough to leave tiles without a mask."""
    kernel = make(name, heads=3, kv_heads=1, page=page, window=window, drafts=3)
    edges = [(cached, 1) for cached in (0, window - 1, window, window + 100)]
    compare(kernel, [*edges, (0, min(window + 30, 90)), (window + 77, 50), (max(window - 10, 0), 20)], DEVICE)
    compare(kernel, [(window + 100, 4), (max(window - 2, 0), 4), (window + 31, 2)], DEVICE, verifying=True)


def test_a_split_that_is_wholly_behind_a_draft_tokens_window():
    compare(make("rdna2", heads=1, kv_heads=1, window=20, drafts=17), [(50, 18)], DEVICE, verifying=True)


@pytest.mark.parametrize("norm", [False, True])
def test_layers_without_rope(norm):
    compare(make("cdna3", rotary=0, norm=norm), MIXED[3:], DEVICE)


@pytest.mark.parametrize("rows", [[(300, 1), (0, 1), (0, 40), (70, 21)], [(0, 2)], [(15, 1), (90, 1)]])
@pytest.mark.parametrize("features", [{"gate": True}, {"window": 33}])
def test_captured_prefill(rows, features):
    compare(make("cdna3", **features), rows, DEVICE, captured=True)


@pytest.mark.parametrize("page", [1, 24, 272, 528])
def test_page_sizes(page):
    compare(make("cdna3", heads=2, kv_heads=1, page=page), [(0, 1), (528, 1), (520, 20)], DEVICE)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (7, 1), (6, 2), (20, 1)])
def test_group_sizes(heads, kv_heads):
    compare(make("cdna2", heads=heads, kv_heads=kv_heads, norm=False), [(140, 1), *MIXED[4:]], DEVICE)


@pytest.mark.parametrize(("size", "rotary"), [(8, 8), (80, 32), (96, 96), (256, 64), (576, 64)])
def test_head_sizes(size, rotary):
    compare(make("cdna4", heads=2, kv_heads=1, size=size, rotary=rotary), [(50, 1), (30, 9)], DEVICE)


@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("name", "size"), [("rdna2", 512), ("rdna3", 256), ("rdna3", 512), ("rdna4", 320)])
def test_the_radeons_score_wide_heads_in_parts(name, size, fp8):
    compare(make(name, heads=2, kv_heads=1, size=size, rotary=64, fp8=fp8), [(50, 1), (30, 9)], DEVICE)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_an_fp8_cache_in_the_chips_flavour_and_an_output_gate(name, dtype):
    compare(make(name, dtype, fp8=family(name).family.fp8, gate=True), [(200, 1), *MIXED[3:]], DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [16, 128, 256])
def test_an_fp8_cache_with_shallow_dots_and_the_largest_tiles(size):
    compare(make("hopper", size=size, fp8=torch.float8_e4m3fn), [(200, 1), *MIXED[3:]], DEVICE)


@pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:invalid value encountered")
@pytest.mark.parametrize("sharpness", [8, 200])
def test_earlier_keys_far_above_the_fixed_maximum(sharpness):
    """At 8 the weights only grow large. At 200 they overflow, and their blocks must start again."""
    kernel = make("hopper", torch.bfloat16, heads=2, kv_heads=1, rotary=0, norm=False, sharpness=sharpness)
    assert "fixed_max=True" in kernel.describe()
    compare(kernel, [(191, 3), (130, 70)], DEVICE)


def test_fp32():
    compare(make("hopper", torch.float32), MIXED, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_long_contexts(name):
    kernel = make(name, torch.bfloat16, size=128)
    rows = [(40000, 1), *[(n, 1) for n in range(1, 900, 37)], (9000, 1500)]
    compare(kernel, rows, DEVICE)
    compare(kernel, rows, DEVICE, captured=True)
    compare(make(name, torch.bfloat16, size=128, window=1024), rows, DEVICE)


def test_offsets_past_32_bits():
    kernel = make("cdna3")
    weights = PagedAttentionWeights(torch.rand(16, 32, device=DEVICE), torch.ones(2, 32, device=DEVICE))
    qkv = torch.randn(9, kernel.spec.width, device=DEVICE).half()
    far_page_equals_first(kernel, lambda rows, cache, batch: kernel(qkv[rows].clone(), weights, cache, batch))


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("hopper", {"heads": 8, "kv_heads": 2, "drafts": 3}),
        ("cdna2", {"heads": 3, "kv_heads": 1, "size": 80, "rotary": 32, "page": 1, "norm": False, "drafts": 15}),
        ("cdna3", {"heads": 2, "kv_heads": 1, "fp8": torch.float8_e4m3fnuz, "gate": True, "drafts": 1}),
    ],
)
def test_drafts(name, features):
    whole = 1 + features["drafts"]
    rows = [(40000 if DEVICE.type == "cuda" else 200, whole), (15, whole), (0, 2), (64, 1)]
    compare(make(name, **features), rows, DEVICE, verifying=True)


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_mrope_in_every_phase(name):
    kernel = make(name, heads=2, kv_heads=1, rotary=24, drafts=2, mrope_section=(5, 4, 3))
    compare(kernel, [(15, 1), (0, 17), (45, 9)], DEVICE, captured=True)
    compare(kernel, [(40, 3), (15, 2)], DEVICE, verifying=True)


@pytest.mark.parametrize("window", [None, 9, 60])
@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_two_way_attention(name, window):
    kernel = make(name, heads=3, kv_heads=1, window=window, two_way=True)
    compare(kernel, [(30, 1), (0, 75), (120, 30)], DEVICE, captured=True)
