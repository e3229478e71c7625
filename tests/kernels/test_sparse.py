"""Sparse attention's kernels. The references are the oracle here; the model tests hold them to transformers."""

import dataclasses
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from engine.model.ops import batches
from engine.plugin import CacheSpec, LatentAttentionSpec, MismatchError, Norm, PagedAttentionSpec, Refusal, Span
from engine_kernels.sparse.selector import Selector
from engine_ops.sparse import IndexerSpec, Selection, SparseAttentionSpec, SparseLatentSpec, select
from engine_ops.sparse.indexer import Indexer
from engine_ops.sparse.ops import IndexerOp, SparseAttentionOp, SparseLatentOp
from support.matrix import in_ci
from support.plugins import DEVICE, FAMILIES, SLOW_ON_CPU, family, target_for

NORM = Norm(1e-6)
TOKENS = Selection(heads=3, size=16, top_k=5, page_size=16)
SELECTIONS = {
    "tokens": TOKENS,
    "many heads, pages of 1": replace(TOKENS, heads=40, page_size=1, top_k=4),
    "runs across pages": replace(TOKENS, pool=4, page_size=6, top_k=2),
    "compressed": replace(TOKENS, pool=4, page_size=6, top_k=2, compressed=True),
    "compressed, pages under a run": replace(TOKENS, pool=8, page_size=3, top_k=3, compressed=True),
    "blocks": replace(TOKENS, block=12, top_k=3, local_blocks=2),
    "blocks, none local": replace(TOKENS, heads=1, block=20, top_k=2),
}
PUBLISHED = {
    "DeepSeek-V3.2": Selection(heads=64, size=128, top_k=2048, page_size=16),
    "Flash-Next": Selection(heads=4, size=128, top_k=512, page_size=16, pool=4),
    "MiniMax-M3": Selection(heads=2, size=128, top_k=16, page_size=16, block=128, local_blocks=1),
}


def make(name, spec):
    plugin, target = family(name), target_for(name)
    return plugin.engine_kernel_for_models(target, spec, plugin.engine_kv_layout(target, spec.cache))


def small_integers(*shape, seed):
    """Their scores are exact, so both sides must pick the same, and most of them tie."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.float16)


def inputs_for(selection, batch, spans):
    tokens = len(batch.positions)
    keys = small_integers(batch.block_table.numel() * selection.page_size, selection.size, seed=0)
    cache = torch.full_like(keys, torch.nan)
    for req_index, position, count in spans:
        lasts = torch.arange(position + count, device=DEVICE)[selection.pool - 1 :: selection.pool]
        slots = selection.slots(batch.block_table[req_index], lasts)
        cache[slots] = keys[slots]
    weights = None if selection.block else small_integers(tokens, selection.heads, seed=2).float()
    return small_integers(tokens, selection.heads, selection.size, seed=1), weights, cache


def assert_selects_alike(name, selection, rows, kind="plain", **options):
    spans = [Span(len(rows) - 1 - row, *each) for row, each in enumerate(rows)]
    if kind == "verify":
        batch = batches.make_verifying(spans, 3, [0] * len(spans), selection.page_size, DEVICE)
    else:
        batch = (batches.make_captured if kind == "captured" else batches.make_batch)(
            spans, selection.page_size, DEVICE
        )
    queries, weights, cache = inputs_for(selection, batch, spans)
    selector = Selector(selection, torch.float16, selection.size, family(name)._chip(target_for(name)), **options)
    passes = selector.plan(batch)
    got = selector(queries, weights, cache, batch, passes)
    assert torch.equal(got, select(selection, queries, weights, lambda slots: cache[slots], batch))
    return passes


def listed_by_definition(selection, query, weights, keys, position):
    """The positions that one token lists, in plain Python."""
    span, lists = selection.span, []
    products = (query.float() @ keys[: (position + 1) // selection.pool].float().T).cpu()
    for head in range(selection.lists):
        if selection.block:
            scores = [float(block.max()) for block in products[head].split(span)]
            for age in range(min(selection.local_blocks, len(scores))):
                scores[-1 - age] = float("inf")
        else:
            scores = (weights.cpu() @ products.relu()).tolist()
        best = sorted(sorted(range(len(scores)), key=lambda index: -scores[index])[: selection.top_k])
        if selection.compressed:
            lists.append([(index + 1) * span - 1 for index in best])
        else:
            lists.append([each for each in range(position + 1) if each // span in (*best, len(scores))])
    return lists


@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=SELECTIONS)
def test_the_reference_follows_the_definition(selection):
    spans = [Span(0, 0, 70)]
    batch = batches.make_batch(spans, selection.page_size, DEVICE)
    queries, weights, cache = inputs_for(selection, batch, spans)
    slots = selection.slots(batch.block_table[0], batch.positions)
    keys = cache[slots[selection.pool - 1 :: selection.pool]]
    got = select(selection, queries, weights, lambda slots: cache[slots], batch).tolist()
    for position, lists in enumerate(got):
        own = None if weights is None else weights[position]
        expected = [
            slots[each].tolist() for each in listed_by_definition(selection, queries[position], own, keys, position)
        ]
        assert lists == [each + [-1] * (selection.width - len(each)) for each in expected]


@pytest.mark.parametrize("selection", in_ci(SELECTIONS, "tokens", "runs across pages"))
def test_ties_go_to_the_earlier_candidate_at_every_level(selection):
    assert_selects_alike("cdna3", SELECTIONS[selection], [(0, 1), (700, 1), (3, 4), (127, 2)])


def test_a_block_of_more_keys_than_a_tile():
    assert_selects_alike("rdna2", replace(TOKENS, block=70, top_k=1), [(300, 1), (139, 3)])


@pytest.mark.parametrize("kind", in_ci(["captured", "verify"], "verify"))
@pytest.mark.parametrize("selection", in_ci(["compressed", "blocks"], "compressed"))
def test_padding(selection, kind):
    assert_selects_alike("rdna2", SELECTIONS[selection], [(90, 1), (1, 2), (61, 4), (47, 2)], kind)


def test_scores_take_a_fixed_buffer_in_several_passes():
    passes = assert_selects_alike("cdna2", TOKENS, [(150, 1), (0, 3), (60, 7)], "captured", scores_bytes=20_000)
    assert 4 * passes.capacity <= 20_000
    assert (passes.table[:, 0] < passes.table[:, 1]).sum() == 3


def test_the_host_may_not_know_a_decode_rows_accepted_drafts():
    spans = [Span(0, 83, 1), Span(1, 0, 2)]
    batch = batches.make_batch(spans, TOKENS.page_size, DEVICE)
    queries, weights, cache = inputs_for(TOKENS, batch, spans)
    selector = Selector(TOKENS, torch.float16, TOKENS.size, family("cdna3")._chip(target_for("cdna3")))
    passes = selector.plan(dataclasses.replace(batch, spans=(Span(0, 80, 1), spans[1])), drafts=3)
    assert passes.max_length == 84
    expected = select(TOKENS, queries, weights, lambda slots: cache[slots], batch)
    assert torch.equal(selector(queries, weights, cache, batch, passes), expected)


def test_a_row_of_several_items():
    assert_selects_alike("cdna2", replace(TOKENS, top_k=66), [(0, 70)])


def test_a_row_beyond_the_buffer_gets_a_pass_a_token():
    passes = assert_selects_alike("cdna2", TOKENS, [(150, 3)], scores_bytes=64)
    assert len(passes.table) == 3


@pytest.mark.parametrize("selection", in_ci(PUBLISHED, "DeepSeek-V3.2"))
def test_the_published_sizes(selection):
    assert_selects_alike("cdna4", PUBLISHED[selection], [(9000, 1), (2047, 2)])


@pytest.mark.gpu
@pytest.mark.parametrize("selection", PUBLISHED)
@pytest.mark.parametrize("name", FAMILIES)
def test_long_contexts(name, selection):
    assert_selects_alike(name, PUBLISHED[selection], [(300_000, 1), (5, 1), (0, 3000), (140_000, 700)], "captured")


@pytest.mark.parametrize("page", in_ci([3, 16], 3))
def test_gated_runs_end_in_any_step(page):
    selection = replace(TOKENS, size=24, pool=4, page_size=page)
    fields = {"layer_norm": True, "rotary_size": 0, "weighted": True, "gated": True, "drafts": 3}
    kernel = make("cdna3", IndexerSpec(selection=selection, norm=NORM, dtype=torch.bfloat16, **fields))
    IndexerOp().compare_rows(kernel, [(43, 1), (2, 1), (41, 9), (0, 4)], DEVICE)
    IndexerOp().compare_rows(kernel, [(42, 4), (31, 2)], DEVICE, verifying=True)


@pytest.mark.parametrize("mistake", ["the worst", "a twin", "a short block"])
def test_the_comparison_sees_a_wrong_list(mistake):
    class Wrong(Indexer):
        def __call__(self, queries, *rest):
            lists = super().__call__(-queries if mistake == "the worst" else queries, *rest)
            if mistake == "a twin":
                lists[..., 12:24] = lists[..., :12]
            if mistake == "a short block":
                lists[..., 26] = -1
            return lists

    selection = replace(SELECTIONS["blocks"], local_blocks=1)
    spec = IndexerSpec(selection=selection, norm=NORM, dtype=torch.bfloat16, layer_norm=False, rotary_size=8)
    with pytest.raises(MismatchError, match="result"):
        IndexerOp().compare_rows(Wrong(spec, make("cdna3", spec).layout), [(290, 1)], DEVICE)


def test_a_budget_beyond_the_select_is_refused():
    selection = replace(TOKENS, top_k=10_000)
    spec = IndexerSpec(selection=selection, norm=NORM, dtype=torch.float16, layer_norm=False, rotary_size=8)
    assert isinstance(make("cdna3", spec), Refusal)


def latent(name, top_k, stored=torch.float16):
    cache = CacheSpec(vectors=1, size=72, page_size=16, dtype=stored)
    sizes = {"heads": 3, "latent_size": 64, "plain_size": 24, "rotary_size": 8, "value_size": 40, "offset": 32}
    dense = LatentAttentionSpec(**sizes, interleaved=True, scale=0.2, norm=NORM, dtype=torch.float16, cache=cache)
    return make(name, SparseLatentSpec(dense=dense, selection=replace(TOKENS, top_k=top_k)))


@pytest.mark.parametrize("name", in_ci(FAMILIES, "cdna3"))
def test_latents_in_an_fp8_cache(name):
    kernel = latent(name, 70, family(name).family.fp8)
    SparseLatentOp().compare_rows(kernel, [(200, 1), (0, 1)], DEVICE, padding=1)
    SparseLatentOp().compare_rows(kernel, [(90, 1), (68, 4)], DEVICE, captured=True)


@pytest.mark.parametrize(
    ("top_k", "rows", "captured"),
    [(9, [(7, 2), (8, 2)], False), pytest.param(140, [(200, 1), (10, 130), (12, 129)], True, marks=SLOW_ON_CPU)],
)
def test_only_a_row_within_the_budget_attends_densely(top_k, rows, captured):
    kernel = latent("cdna3", top_k)
    with mock.patch.object(kernel._dense, "attend", wraps=kernel._dense.attend) as attend:
        SparseLatentOp().compare_rows(kernel, rows, DEVICE, captured=captured)
    assert attend.call_args.args[-1].cu_seqlens_k[-1] == top_k


@pytest.mark.parametrize(("selection", "kv_heads"), [("runs across pages", 2), ("blocks, none local", 1)])
@pytest.mark.parametrize("name", in_ci(FAMILIES, "rdna2"))
def test_groups_of_more_heads_than_a_tile(name, selection, kv_heads):
    selection = SELECTIONS[selection]
    cache = CacheSpec(vectors=2 * kv_heads, size=16, page_size=selection.page_size, dtype=torch.float16)
    sizes = {"heads": 18 * kv_heads, "kv_heads": kv_heads, "head_size": 16, "rotary_size": 12}
    dense = PagedAttentionSpec(**sizes, scale=0.3, dtype=torch.float16, cache=cache, mrope_section=(2, 2, 2))
    kernel = make(name, SparseAttentionSpec(dense=dense, selection=selection))
    SparseAttentionOp().compare_rows(kernel, [(44, 1), (0, 1)], DEVICE, padding=1)
    SparseAttentionOp().compare_rows(kernel, [(39, 4)], DEVICE)
