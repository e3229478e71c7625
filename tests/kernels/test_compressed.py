"""The reference is the oracle here; the model tests hold it to transformers."""

import pytest
import torch

from engine.plugin import CacheSpec, Norm
from engine_ops.compressed import OPS, CompressedAttentionSpec, CompressorSpec, Entries
from engine_ops.sparse import Selection
from support.matrix import in_ci
from support.plugins import DEVICE, FAMILIES, family, target_for

COMPRESSOR, ATTENTION = OPS
MIXED = [(0, 1), (23, 1), (0, 9), (70, 5)]


def make(name, spec):
    plugin, target = family(name), target_for(name)
    return plugin.engine_kernel_for_models(target, spec, plugin.engine_kv_layout(target, spec.cache))


def compare_every_kind_of_batch(op, kernel):
    op.compare_rows(kernel, MIXED, DEVICE)
    op.compare_rows(kernel, MIXED[1:3], DEVICE, captured=True)
    op.compare_rows(kernel, [(71, 1), (3, 1), (40, 1)], DEVICE, padding=1)
    op.compare_rows(kernel, [(70, 3), (22, 2), (1, 1)], DEVICE, verifying=True)


def compressor(name, ratio, page_size, *, indexed, dtype=torch.float16, fp8=False, size=48, top_k=5):
    entries = Entries(ratio=ratio, size=size, page_size=page_size, dtype=family(name).family.fp8 if fp8 else dtype)
    selection = Selection(heads=3, size=32, top_k=top_k, page_size=page_size, pool=ratio, compressed=True)
    features = {"overlap": indexed, "selection": selection if indexed else None, "query_offset": 16, "drafts": 2}
    return make(name, CompressorSpec(entries=entries, rotary_size=16, norm=Norm(1e-6), dtype=dtype, **features))


def attention(name, ratio, top_k, *, dtype=torch.float16, fp8=False, size=48, heads=2, page_size=7):
    cache = CacheSpec(vectors=1, size=size, page_size=page_size, dtype=family(name).family.fp8 if fp8 else dtype)
    entries = Entries(ratio=ratio, size=size, page_size=page_size, dtype=cache.dtype) if ratio else None
    sizes = {"heads": heads, "groups": 2, "rotary_size": 16, "window": 21, "offset": 8, "query_width": heads * size + 8}
    features = {"entries": entries, "top_k": top_k, "drafts": 2}
    return make(name, CompressedAttentionSpec(**sizes, norm=Norm(1e-6), dtype=dtype, cache=cache, **features))


@pytest.mark.parametrize(
    ("ratio", "page_size", "indexed", "fp8"),
    in_ci(
        [(24, 7, False, True), (4, 7, True, False), (4, 1, True, True), (3, 16, True, False), (24, 64, False, False)],
        (24, 7, False, True),
    ),
)
def test_the_compressor(ratio, page_size, indexed, fp8):
    compare_every_kind_of_batch(COMPRESSOR, compressor("cdna3", ratio, page_size, indexed=indexed, fp8=fp8))


@pytest.mark.parametrize(("ratio", "top_k"), in_ci([(0, 0), (4, 5), (2, 0), (24, 0)], (4, 5)))
@pytest.mark.parametrize("name", in_ci(FAMILIES, "hopper"))
def test_attention(name, ratio, top_k):
    compare_every_kind_of_batch(ATTENTION, attention(name, ratio, top_k))


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_attention_on_an_fp8_cache_in_more_splits_than_a_merge_takes_at_once(name):
    kernel = attention(name, 2, 0, dtype=torch.bfloat16, fp8=True, heads=18, page_size=16)
    ATTENTION.compare_rows(kernel, [(700, 1)], DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("ratio", "top_k"), [(4, 512), (128, 0)])
@pytest.mark.parametrize("name", FAMILIES)
def test_published_sizes_at_a_long_context(name, ratio, top_k, fp8):
    sizes = {"size": 512, "fp8": fp8, "dtype": torch.bfloat16}
    for op, kernel in [
        (COMPRESSOR, compressor(name, ratio, 16, indexed=bool(top_k), top_k=top_k, **sizes)),
        (ATTENTION, attention(name, ratio, top_k, heads=8, page_size=16, **sizes)),
    ]:
        op.compare_rows(kernel, [(131_071, 1), (1000, 300)], DEVICE)
        op.compare_at_scale(kernel, ["decode"], op.long_context, DEVICE)
