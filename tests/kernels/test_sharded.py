"""Decode context parallelism. Every rank's kernel runs on its shard, and the oracle has the whole context."""

import pytest
import torch

from engine.model.ops.attention import PagedAttentionOp
from engine.model.ops.context_parallel import run_ranks
from engine.model.ops.mla import LatentAttentionOp
from engine.plugin import (
    CacheSpec,
    LatentAttentionSpec,
    MismatchError,
    Norm,
    PagedAttentionSpec,
    QueryGrowth,
    Random,
)
from engine_kernels.attention import context_parallel
from support.matrix import in_ci
from support.plugins import DEVICE, FAMILIES, ON_GPU, family, target_for

GQA, MLA = PagedAttentionOp(), LatentAttentionOp()
# The first tokens of a request find some shards empty.
MIXED = [(0, 1), (70, 1), (0, 7), (101, 2)]
VERIFIED = [(130, 3), (1, 2), (0, 1)]


def kernel_for(name, spec):
    plugin, target = family(name), target_for(name)
    return plugin.engine_attention(target, spec, plugin.engine_kv_layout(target, spec.cache))


def gqa(name, ranks, dtype=torch.float16, *, heads=2, size=24, fp8=False, **features):
    cache = CacheSpec(vectors=2, size=size, page_size=4, dtype=family(name).family.fp8 if fp8 else dtype)
    sizes = {"heads": heads, "kv_heads": 1, "head_size": size, "rotary_size": 16, "scale": size**-0.5}
    return kernel_for(name, PagedAttentionSpec(dtype=dtype, cache=cache, dcp_size=ranks, **sizes, **features))


def mla(name, ranks, dtype=torch.float16, *, heads=2, latent=48, rotary=8, fp8=False, **features):
    cache = CacheSpec(vectors=1, size=latent + rotary, page_size=4, dtype=family(name).family.fp8 if fp8 else dtype)
    sizes = {"heads": heads, "latent_size": latent, "plain_size": 24, "rotary_size": rotary, "value_size": 40}
    features |= {"interleaved": True, "offset": 32, "scale": 0.18, "norm": Norm(1e-6)}
    return kernel_for(name, LatentAttentionSpec(dtype=dtype, cache=cache, dcp_size=ranks, **sizes, **features))


def reference_of(op, kernel):
    return op.reference(kernel.spec, kernel.layout)


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_grouped_query_attention(name):
    features = {"head_norm": Norm(1e-6), "value_norm": True, "sinks": True, "output_gate": True}
    kernel = gqa(name, 3, drafts=2, mrope_section=(4, 2, 2), **features)
    for each in (kernel, reference_of(GQA, kernel)):
        GQA.compare_rows(each, MIXED, DEVICE, captured=each.captures_prefill)
        GQA.compare_rows(each, VERIFIED, DEVICE, verifying=True)


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_latent_attention(name):
    whole = mla(name, 3, drafts=2, query_growth=QueryGrowth(0.5, 8))
    kernel = type(whole)(whole.spec, whole.layout, whole._chip, chunk_bytes=20_000)  # 73 keys at a time
    for each in (kernel, reference_of(MLA, kernel)):
        MLA.compare_rows(each, MIXED, DEVICE)
        MLA.compare_rows(each, VERIFIED, DEVICE, verifying=True)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("dtype", "fp8"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)], ids=str
)
@pytest.mark.parametrize("name", ["cdna2", "cdna3"])
@pytest.mark.parametrize(("op", "make"), [(GQA, gqa), (MLA, mla)], ids=["GQA", "MLA"])
def test_dtypes_and_padding(op, make, name, dtype, fp8):
    kernel = make(name, 2, dtype, heads=3, fp8=fp8)
    for each in (kernel, reference_of(op, kernel)):
        op.compare_rows(each, [(0, 1), (97, 1)], DEVICE, padding=1)
        op.compare_rows(each, [(5, 1), (140, 9), (3, 5)], DEVICE)


@pytest.mark.matrix
def test_deepseeks_128_heads_on_eight_ranks():
    kernel = mla("cdna3", 8, torch.bfloat16, heads=16, latent=512, rotary=64)
    MLA.compare_rows(kernel, [(150, 1)], DEVICE)


@pytest.mark.matrix
def test_latent_attention_without_rope():
    MLA.compare_rows(mla("cdna3", 2, rotary=0), MIXED, DEVICE)


@pytest.mark.matrix
@pytest.mark.parametrize(("op", "make"), [(GQA, gqa), (MLA, mla)], ids=["GQA", "MLA"])
def test_the_reference_takes_a_long_prompt_in_pieces(op, make):
    op.compare_rows(reference_of(op, make("cdna3", 2, torch.float32)), [(3, 1), (9, 300), (0, 250)], DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "make"), [(GQA, gqa), (MLA, mla)], ids=["GQA", "MLA"])
def test_long_contexts(op, make):
    kernel = make("hopper", 8, torch.bfloat16, heads=16)
    for phase in ("decode", "prefill"):
        op.compare_at_scale(kernel, [phase], op.long_context, DEVICE)


def test_the_comparison_notices_results_that_reach_the_wrong_rank(monkeypatch):
    merge = context_parallel.ShardExchange.merge_shards
    monkeypatch.setattr(
        context_parallel.ShardExchange, "merge_shards", lambda self, records, *rest: merge(self, records.flip(0), *rest)
    )
    with pytest.raises(MismatchError, match="result differs"):
        GQA.compare_rows(gqa("cdna3", 2), [(9, 1)], DEVICE)


def test_a_rank_that_fails_or_skips_a_collective_leaves_no_other_waiting():
    def work(group, fails):
        if group.rank == 0:
            group.all_gather_into(torch.empty(2), torch.ones(1))
        elif fails:
            raise ValueError("the real error")
        return torch.ones(1)

    with pytest.raises(ValueError, match="the real error"):
        run_ranks(2, lambda group: work(group, fails=True), DEVICE)
    with pytest.raises(MismatchError, match="same collectives"):
        run_ranks(2, lambda group: work(group, fails=False), DEVICE)


@pytest.mark.matrix
@pytest.mark.skipif(ON_GPU, reason="another chip's GPU does not get this tile")
@pytest.mark.parametrize(("ranks", "setting"), [(2, "latent_decode.1"), (8, "sharded_latent_decode")])
def test_tune_times_the_tile_of_the_groups_heads(ranks, setting):
    kernel = mla("cdna3", ranks, heads=16)
    decode, _ = kernel.tunables()
    assert decode.name == setting
    tuned = kernel.with_tuning({decode.name: decode.choices[0]})
    assert tuned.describe() != kernel.describe()
    assert MLA.example(mla("cdna3", 2), 2, Random(DEVICE))().isfinite().all()
