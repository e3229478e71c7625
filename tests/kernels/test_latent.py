"""The reference is the oracle here; the model tests hold it to transformers."""

import dataclasses

import msgspec
import pytest
import torch

from engine.model.ops.batches import make_captured
from engine.model.ops.mla import LatentAttentionOp
from engine.plugin import CacheSpec, LatentAttentionSpec, LatentAttentionWeights, Norm, QueryGrowth, Span
from engine_kernels.mla import kernel as mla
from support.offsets import far_page_equals_first
from support.plugins import DEVICE, HALVES, KERNEL_FAMILIES, ON_GPU, family, target_for

compare = LatentAttentionOp().compare_rows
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
    compare(kernel, [*MIXED[1:], (20, 140 if ON_GPU else 40)], DEVICE)


@pytest.mark.parametrize("heads", [1, 6, 8, 16, 32, 64, 128])
def test_any_number_of_heads(heads):
    compare(make("hopper" if ON_GPU else "cdna3", heads=heads, latent=256 if ON_GPU else 32), [(70, 1), (3, 3)], DEVICE)


def test_glms_192_columns_without_rope_are_scored_in_three_parts():
    compare(make("hopper" if ON_GPU else "rdna3", plain=192), [(20, 19)], DEVICE)


@pytest.mark.parametrize("page", [1, 24, 272])
def test_page_sizes_and_padding(page):
    compare(make("cdna2", page=page), [(0, 1), (14, 1), (272, 1)], DEVICE, padding=2)
    compare(make("cdna2", page=page), [(268, 9)], DEVICE)


@pytest.mark.parametrize(("latent", "rotary", "sliced"), [(48, 8, True), (200, 36, True), (50, 6, False)])
def test_an_fp8_cache_is_loaded_as_words_if_its_sizes_allow(latent, rotary, sliced):
    kernel = make("cdna2", torch.bfloat16, latent=latent, rotary=rotary, fp8=torch.float8_e4m3fn)
    assert f"sliced={sliced}" in kernel.describe()
    compare(kernel, [(0, 1), (31, 1), (32, 1), (97, 1)], DEVICE, padding=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "heads", "quantized"), [("cdna3", 16, False), ("cdna2", 32, True)])
def test_sliced_decode_at_long_contexts(name, heads, quantized):
    fp8 = family(name).family.fp8 if quantized else None
    kernel = make(name, torch.bfloat16, heads=heads, latent=512, plain=128, rotary=64, fp8=fp8)
    compare(kernel, [(30000, 1), (0, 1), (31, 1), (5000, 1)], DEVICE, padding=1)


def test_growing_queries_and_plain_rope():
    compare(make("cdna4", query_growth=QueryGrowth(0.5, 8), interleaved=False, offset=0), MIXED, DEVICE)


@pytest.mark.parametrize("name", ["cdna3", "hopper"])
def test_without_rope(name):
    compare(make(name, rotary=0), [(40, 1), (2, 5)], DEVICE)


class Amplified(LatentAttentionOp):
    """Its queries are beyond fp16's range."""

    def bind(self, kernel, tokens, positions, random):
        def amplified(queries, *rest):
            return kernel(queries * 2.0**20, *rest)

        amplified.spec, amplified.pack = kernel.spec, kernel.pack
        return super().bind(amplified, tokens, positions, random)


@pytest.mark.parametrize("name", ["cdna2", "rdna2"])
def test_bf16_queries_of_any_size_meet_a_cache_that_is_widened_to_fp16(name):
    kernel = make(name, torch.bfloat16, fp8=torch.float8_e4m3fn, scale=2.0**-22)
    Amplified().compare_rows(kernel, [(70, 1), (3, 1)], DEVICE)


@pytest.mark.parametrize("name", ["cdna3", "rdna2"])
def test_scores_that_outgrow_the_range_of_the_softmax_weights(name):
    """With one split, a late tile holds scores far above the first tile's."""
    kernel = make(name, heads=16, scale=1.5)
    chip = dataclasses.replace(kernel._chip, target=msgspec.structs.replace(kernel._chip.target, compute_units=1))
    compare(type(kernel)(kernel.spec, kernel.layout, chip), [(400, 1), (300, 1)], DEVICE)


def with_chunks_of(keys, name):
    whole = make(name)
    return type(whole)(whole.spec, whole.layout, whole._chip, chunk_bytes=keys * (2 * (24 + 40) + 8) * 2)


@pytest.mark.parametrize("name", ["rdna2", "hopper"])
def test_contexts_that_span_chunks(name):
    compare(with_chunks_of(41, name), [(5, 1), (0, 3), (100, 50), (0, 90), (1, 2), (38, 2)], DEVICE)


def test_few_decode_rows_are_merged_in_the_launch_that_projects_them():
    compare(make("cdna3"), [(600, 1), (40, 1), (3, 1)], DEVICE, padding=1)


@pytest.mark.parametrize("rows", [[(150, 1), (0, 1), (0, 9), (70, 3)], [(0, 2)], [(15, 1)]])
def test_a_small_captured_prefill_is_all_absorbed(rows):
    compare(make("cdna3", query_growth=QueryGrowth(0.5, 8)), rows, DEVICE, captured=True)


def test_a_captured_prefill_expands_the_long_rows_that_fit_and_absorbs_the_rest(monkeypatch):
    monkeypatch.setattr(mla, "_MAX_ALL_ABSORBED", 8)
    monkeypatch.setattr(mla, "_MIN_EXPANDED_LEN", 4)
    monkeypatch.setattr(mla, "_TOKENS_PER_CHUNK", 40)
    kernel = with_chunks_of(40, "cdna3")  # two chunks
    rows = [(70, 1), (0, 20), (90, 4), (9, 3), (10, 35), (20, 4)]
    spans = [Span(index, *row) for index, row in enumerate(rows)]
    _, expanded = kernel.prepare(make_captured(spans, 16, DEVICE))
    assert expanded.cu_seqlens_k.diff().tolist()[:6] == [0, 20, 0, 0, 45, 0]
    compare(kernel, rows, DEVICE, captured=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_captured_prefill_with_long_contexts(name):
    kernel = make(name, torch.bfloat16, heads=16, latent=512, plain=128, rotary=64)
    compare(kernel, [(30000, 1), (7, 1), (0, 300), (9000, 20), (5000, 400)], DEVICE, captured=True)


def test_fp32():
    compare(make("hopper", torch.float32), MIXED, DEVICE)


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
    compare(make(name, heads=heads, drafts=drafts, latent=256 if ON_GPU else 48), rows, DEVICE, verifying=True)
