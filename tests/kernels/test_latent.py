"""The reference is the oracle here; the model tests hold it to transformers."""

import pytest
import torch

from engine.planner.selftest.attention import compare_attention
from engine.plugin import CacheSpec, LatentAttentionSpec, LatentAttentionWeights, Norm, QueryGrowth
from support.offsets import far_page_equals_first
from support.plugins import DEVICE, HALVES, KERNEL_FAMILIES, ON_GPU, family, target_for

MIXED = [(0, 1), (15, 1), (150, 1), (0, 17), (45, 2)]


def make(name, dtype=torch.float16, *, heads=2, latent=48, plain=24, rotary=8, page=16, fp8=None, **features):
    cache = CacheSpec(vectors=1, size=latent + rotary, page_size=page, dtype=fp8 or dtype)
    sizes = {"latent_size": latent, "plain_size": plain, "rotary_size": rotary, "value_size": 40 if plain < 64 else 128}
    features = {"interleaved": True, "offset": 32, "scale": (plain + rotary) ** -0.5, "norm": Norm(1e-6)} | features
    spec = LatentAttentionSpec(heads=heads, dtype=dtype, cache=cache, **sizes, **features)
    plugin, target = family(name), target_for(name)
    return plugin.engine_attention(target, spec, plugin.engine_kv_layout(target, cache))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_the_published_sizes(name, quantized, dtype):
    kernel = make(name, dtype, latent=512, plain=128, rotary=64, fp8=family(name).family.fp8 if quantized else None)
    compare_attention(kernel, [*MIXED[1:], (20, 140 if ON_GPU else 40)], DEVICE)


@pytest.mark.parametrize("heads", [1, 6, 8, 16, 32, 64, 128])
def test_any_number_of_heads(heads):
    compare_attention(
        make("hopper" if ON_GPU else "cdna3", heads=heads, latent=256 if ON_GPU else 32), [(70, 1), (3, 3)], DEVICE
    )


@pytest.mark.parametrize("page", [1, 24, 272])
def test_page_sizes_and_padding(page):
    compare_attention(make("cdna2", page=page), [(0, 1), (14, 1), (272, 1)], DEVICE, padding=2)
    compare_attention(make("cdna2", page=page), [(268, 9)], DEVICE)


def test_growing_queries_and_plain_rope():
    compare_attention(make("cdna4", query_growth=QueryGrowth(0.5, 8), interleaved=False, offset=0), MIXED, DEVICE)


@pytest.mark.parametrize("name", ["rdna2", "hopper"])
def test_contexts_that_span_passes(name):
    whole = make(name)
    kernel = type(whole)(whole.spec, whole.layout, family(name)._chip(target_for(name)), pass_bytes=15_000)
    compare_attention(kernel, [(5, 1), (0, 3), (100, 50), (0, 90), (1, 2), (38, 2)], DEVICE)


def test_fp32():
    compare_attention(make("hopper", torch.float32), MIXED, DEVICE)


def test_offsets_past_32_bits():
    kernel = make("cdna3")
    weights = LatentAttentionWeights(
        torch.rand(16, 8, device=DEVICE), torch.ones(48, device=DEVICE), torch.randn(128, 48, device=DEVICE).half() / 7
    )
    queries, projected = torch.randn(9, 64, device=DEVICE).half(), torch.randn(9, 88, device=DEVICE).half()
    far_page_equals_first(
        kernel, lambda rows, cache, batch: kernel(queries[rows].clone(), projected[rows].clone(), weights, cache, batch)
    )


@pytest.mark.parametrize(
    ("name", "heads", "drafts"), [("hopper", 16, 3), ("rdna2", 3, 6), ("cdna4", 40 if ON_GPU else 5, 1)]
)
def test_drafts(name, heads, drafts):
    """At 127 and 128, the row's own keys lie on both sides of a tile's end, and of the last split's."""
    rows = [(40000 if ON_GPU else 127, 1 + drafts), (128, 1 + drafts), (0, 2), (63, 1)]
    compare_attention(
        make(name, heads=heads, drafts=drafts, latent=256 if ON_GPU else 48), rows, DEVICE, verifying=True
    )
